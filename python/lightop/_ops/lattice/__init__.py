"""Losses: docs/losses.md"""
