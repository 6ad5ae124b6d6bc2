"""einsum. `planner` plans it, and the backend's `einsum_steps` runs the plan."""

from collections.abc import Sequence
from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.autocast import as_matmul_operands

__all__ = ["einsum"]


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Sums products of the operands' elements over the axes that `equation` leaves out of the result.

    The notation is NumPy's, and an ellipsis that the result lacks is summed. The result may be a view of an operand,
    and on PyTorch it may be strided.
    """
    if not isinstance(equation, str):
        raise type_error("einsum", "equation", "a string", equation)
    if not operands:
        raise ValueError("lightop.einsum: there must be at least one operand")
    backend = backend_of(operands[0])
    for index, operand in enumerate(operands):
        if not backend.is_tensor(operand):
            raise type_error("einsum", f"operand {index}", "a tensor", operand)
    return backend.einsum_steps.evaluate(equation, _of_one_dtype(operands) if len(operands) > 1 else operands)


def _of_one_dtype(operands: Sequence[Tensor]) -> Sequence[Tensor]:
    # Casting first halves the copies, and gives one dtype whichever steps the plan has.
    operands = as_matmul_operands(operands)
    dtype = operands[0].dtype
    for index, operand in enumerate(operands):
        if operand.dtype != dtype:
            raise ValueError(f"lightop.einsum: operand 0 is {dtype} and operand {index} is {operand.dtype}; cast one")
    return operands


def _formula(stock: Stock, equation: str, operands: Sequence[Any]) -> Any:
    return stock.library.einsum(equation, *map(stock.viewable, operands))


def _triangle_update(make: Maker, shape: Extents) -> Arguments:
    """AlphaFold's."""
    return {"equation": "bikc,bjkc->bijc", "operands": (make.normal(shape), make.normal(shape))}


_EXAMPLE = Example(
    _triangle_update,
    (2, 24, 16, 8),
    timed=(1, 96, 96, 128),
    ranks=(4, 4),
    dtypes=ON_TENSOR_CORES,
    needs_stock_arithmetic=True,
)
FORMULAS = (Formula(einsum, _formula, _EXAMPLE, results=()),)
