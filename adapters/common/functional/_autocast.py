"""Autocast for the functions that stand in for matmuls."""

from collections.abc import Sequence

from .._backend import FLOATS, Tensor, autocast_operand_dtype, cast


def as_matmul_operands(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    narrow = autocast_operand_dtype("matmul", operands[0])
    if narrow is None:
        return operands
    return [cast(operand, narrow) if operand.dtype in FLOATS else operand for operand in operands]
