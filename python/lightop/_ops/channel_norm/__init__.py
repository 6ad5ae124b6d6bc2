"""Group norm and batch norm: docs/operators.md#group-norm-and-batch-norm"""
