"""einsum. `lightop._einsum` plans it, and the adapter's `_einsum_steps` runs the plan."""

from collections.abc import Sequence

from .. import _einsum_steps
from .._backend import FLOATS, Tensor, autocast_operand_dtype, cast, is_tensor


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums products of the operands' elements over the axes that `equation` leaves out of the result.

    The notation is NumPy's, and an ellipsis that the result lacks is summed. The result may be a view of an operand,
    and on PyTorch it may be strided.
    """
    if not isinstance(equation, str):
        raise TypeError(f"lightop.einsum: equation must be a string, got {type(equation).__name__}")
    if not operands:
        raise ValueError("lightop.einsum: there must be at least one operand")
    for index, operand in enumerate(operands):
        if not is_tensor(operand):
            raise TypeError(f"lightop.einsum: operand {index} must be a tensor, got {type(operand).__name__}")
    return _einsum_steps.evaluate(equation, _of_one_dtype(operands) if len(operands) > 1 else operands)


def _of_one_dtype(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    # Casting first halves the copies, and gives one dtype whichever steps the plan has.
    narrow = autocast_operand_dtype("matmul", operands[0])
    if narrow is not None:
        operands = [cast(operand, narrow) if operand.dtype in FLOATS else operand for operand in operands]
    dtype = operands[0].dtype
    for index, operand in enumerate(operands):
        if operand.dtype != dtype:
            raise ValueError(f"lightop.einsum: operand 0 is {dtype} and operand {index} is {operand.dtype}; cast one")
    return operands
