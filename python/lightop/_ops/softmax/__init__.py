"""Softmax: docs/operators.md#softmax"""
