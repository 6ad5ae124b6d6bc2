"""A dense copy with the axes in another order."""

from __future__ import annotations

from collections.abc import Sequence

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import DTYPES, Attr, Axes, Backward, Input, Op, Output, Reordering
from lightop._ops.common import ALL

from .axis_order import packed_order

__all__ = ["permute"]


PERMUTED = Axes("permuted", variadic=True)
ORDER = Attr("order", "int")
X = Input("x", (ALL,), DTYPES[1:-1], differentiable=True)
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
