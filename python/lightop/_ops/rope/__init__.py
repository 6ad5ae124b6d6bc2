"""Rotary embedding: docs/operators.md#rotary-embedding"""
