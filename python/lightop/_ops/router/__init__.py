"""Routing: docs/operators.md#routing"""
