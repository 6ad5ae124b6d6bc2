"""Casts of several tensors in one launch, as mixed precision needs for a block's weights and for their gradients."""

from __future__ import annotations

from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Input, Op, Output
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock

__all__ = ["cast_together"]

MOST_TENSORS = 16  # in a launch. common_kernels/cast/problem.h names each
DTYPE = Attr("dtype", "dtype")
_INPUTS = tuple(
    Input(f"x{at}", (Axes(f"axes{at}", variadic=True),), optional=at > 0, differentiable=True)
    for at in range(MOST_TENSORS)
)
OPS = (
    Op(
        name="cast_together",
        kernel="cast",
        inputs=_INPUTS,
        outputs=tuple(
            Output(f"y{at}", x.shape, (DTYPE, x), differentiable=True, own_inputs=(x,)) for at, x in enumerate(_INPUTS)
        ),
        attrs=(DTYPE,),
        backward=Backward(saves=()),
    ),
)


def cast_together(*tensors: Tensor, dtype: Dtype) -> tuple[Tensor, ...]:
    """A dense copy of each in `dtype`. Every 16 take one launch and one node of autograd's graph."""
    results: list[Tensor] = []
    for tensor in tensors:
        if not backend_of(tensor).is_tensor(tensor):
            raise type_error("cast_together", "each of tensors", "a tensor", tensor)
    for first in range(0, len(tensors), MOST_TENSORS):
        some, backend = tensors[first : first + MOST_TENSORS], backend_of(tensors[0])
        if backend.stock.can_merge_axes(some):
            results += backend.call("cast_together", *some, *[None] * (MOST_TENSORS - len(some)), dtype)[: len(some)]
        else:  # each may be split in a way of its own
            results += _formula(backend.stock, some, dtype)
    return tuple(results)


def _formula(stock: Stock, tensors: tuple[Any, ...], dtype: Dtype) -> Any:
    return tuple([stock.cast(tensor, dtype) for tensor in tensors])


def _arguments(make: Maker, shape: Extents) -> Arguments:
    """Six float32 weights of the shape, with their biases."""
    shapes = [shape, shape[:1]] * 6
    return {"tensors": tuple(make.normal(each, "float32") for each in shapes), "dtype": make.dtype}


def _floor(shape: Extents, float_bytes: int) -> float:
    return 2 * 6 * shape[0] * (shape[1] + 1) * (4 + float_bytes)


_EXAMPLE = Example(_arguments, checked=(24, 136), timed=(1024, 2048), ranks=(2, 2), floor=_floor)
FORMULAS = (Formula(cast_together, _formula, _EXAMPLE, results=()),)
# The caller rounds each result. A copy, since the results must not be the inputs themselves.
OP_FORMULAS = {
    "cast_together": lambda stock, dtype, **inputs: tuple(None if x is None else x.clone() for x in inputs.values())
}
