"""Convolution: docs/operators.md#convolution"""
