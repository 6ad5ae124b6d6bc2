"""Quantised GEMM: docs/quantisation.md"""
