"""Elementwise: docs/operators.md#shared-keywords"""
