"""einsum. `lightop._einsum` plans it, and the adapter's `_einsum_steps` runs the plan."""

from collections.abc import Sequence

from ..._argument_types import type_error
from .. import _einsum_steps
from .._backend import Tensor, is_tensor
from ._autocast import as_matmul_operands


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums products of the operands' elements over the axes that `equation` leaves out of the result.

    The notation is NumPy's, and an ellipsis that the result lacks is summed. The result may be a view of an operand,
    and on PyTorch it may be strided.
    """
    if not isinstance(equation, str):
        raise type_error("einsum", "equation", "a string", equation)
    if not operands:
        raise ValueError("lightop.einsum: there must be at least one operand")
    for index, operand in enumerate(operands):
        if not is_tensor(operand):
            raise type_error("einsum", f"operand {index}", "a tensor", operand)
    return _einsum_steps.evaluate(equation, _of_one_dtype(operands) if len(operands) > 1 else operands)


def _of_one_dtype(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    # Casting first halves the copies, and gives one dtype whichever steps the plan has.
    operands = as_matmul_operands(operands)
    dtype = operands[0].dtype
    for index, operand in enumerate(operands):
        if operand.dtype != dtype:
            raise ValueError(f"lightop.einsum: operand 0 is {dtype} and operand {index} is {operand.dtype}; cast one")
    return operands
