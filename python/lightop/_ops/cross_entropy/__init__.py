"""Cross-entropy: docs/cross-entropy.md"""
