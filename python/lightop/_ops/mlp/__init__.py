"""Feed-forward blocks: docs/feed-forward.md"""
