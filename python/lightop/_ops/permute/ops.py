"""A dense copy with the axes in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import ANY_DTYPE, Attr, Axes, Backward, Input, Op, Output, Reordering
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker, moves
from lightop._core.stock import Stock
from lightop._ops.common import ALL

from .axis_order import packed_order, unpacked_order

__all__ = ["permute"]


PERMUTED = Axes("permuted", variadic=True)
ORDER = Attr("order", "int", spelling=lambda op: {"dims": unpacked_order(op["order"], op["x"].ndim)})
X = Input("x", (ALL,), ANY_DTYPE, differentiable=True)
Y = Output("y", (PERMUTED,), (X,), differentiable=True)

OPS = (
    Op(
        name="permute",
        kernel="permute",
        inputs=(X,),
        outputs=(Y,),
        attrs=(ORDER,),
        reordering=Reordering(ORDER, ALL, PERMUTED),
        backward=Backward(saves=(), attrs=(ORDER,)),
    ),
)


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A new dense tensor whose axis `i` is axis `dims[i]` of `x`. A negative axis counts from the end."""
    backend = backend_of(x)
    if not backend.is_tensor(x):
        raise type_error("permute", "x", "a tensor", x)
    return backend.call("permute", x, packed_order(dims, len(x.shape)))[0]


def _formula(stock: Stock, x: Any, dims: Sequence[int]) -> Any:
    y = stock.permuted(stock.viewable(x), [axis % x.ndim for axis in dims])
    return y.clone() if y.is_contiguous() else y.contiguous()


def _last_axis_first(make: Maker, shape: Extents) -> Arguments:
    return {"x": make.normal(shape), "dims": (-1, *range(len(shape) - 1))}


FORMULAS = (
    Formula(permute, _formula, Example(_last_axis_first, (5, 37, 72), (8, 64, 64, 320), floor=moves(4)), results=()),
)
