"""Attention: docs/attention.md"""
