"""Permutation: docs/operators.md#permute"""
