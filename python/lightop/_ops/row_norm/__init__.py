"""Row norms: docs/operators.md#row-norms"""
