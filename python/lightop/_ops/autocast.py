"""Autocast for the functions that stand in for matmuls."""

from collections.abc import Sequence

from lightop._core.backend import Tensor, backend_of


def as_matmul_operands(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    backend = backend_of(operands[0])
    narrow = backend.autocast_operand_dtype("matmul", operands[0])
    if narrow is None:
        return operands
    return [backend.cast(operand, narrow) if operand.dtype in backend.FLOATS else operand for operand in operands]
