"""Runs an einsum's plan on Paddle, whose operators want dense tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops
from paddle.static.nn.control_flow import Assert

from .._einsum.layout import ABILITIES
from .._einsum.planner import make_plan
from ._backend import Tensor
from ._tensors import extents
from .functional import _permute

_KIT = sys.modules[__name__]
_ABILITIES = ABILITIES["paddle"]
_SMALL_COPY = 1 << 15  # elements that Paddle transposes in the time it takes to start a custom op eagerly

view, diagonal, multiply, matmul = _C_ops.transpose, _C_ops.diagonal, _C_ops.multiply, _C_ops.matmul


# The bytecode translator then takes it for one operator. It would be slow on the planner, and gets it wrong.
@paddle.jit.marker.unified
def evaluate(equation: str, operands: Sequence[Tensor]) -> Tensor:
    if paddle.in_dynamic_mode():
        strides = tuple([None if x.is_contiguous() else tuple(x.strides) for x in operands])
        return make_plan(equation, tuple([tuple(x.shape) for x in operands]), strides, _ABILITIES).run(_KIT, operands)
    shapes = tuple(tuple(None if extent < 0 else extent for extent in x.shape) for x in operands)
    plan = make_plan(equation, shapes, (None,) * len(shapes), _ABILITIES)
    return plan.resized([extents(x) for x in operands], _unify, _broadcast).run(_KIT, operands)


def _unify(extent: Any, other: Any) -> Any:
    """Merged axes could hide a clash, so the program checks what is unknown until it runs."""
    unknown = [each for each in (extent, other) if not isinstance(each, int)]
    if unknown:
        Assert(extent == other, unknown)
    return other if isinstance(other, int) else extent


def _broadcast(extent: Any, other: Any) -> Any:
    known = [each for each in (extent, other) if isinstance(each, int)]  # which is not 1
    return known[0] if known else paddle.where(extent == 1, other, extent)


def reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return _C_ops.reshape(x, shape) if paddle.in_dynamic_mode() else paddle.reshape(x, list(shape))


def permute(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    if paddle.in_dynamic_mode() and x.size < _SMALL_COPY:
        return view(x, dims).contiguous()
    return _permute.permute(x, dims)


def sum_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    total = paddle.sum(x, dims)
    return total if total.dtype == x.dtype else total.astype(x.dtype)  # AMP widens a sum, as Paddle does integers


def zeros_from(operands: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
    first, *others = (sum_over(x.flatten()[:0], (0,)) for x in operands)
    return paddle.zeros(list(shape), first.dtype) + sum(others, first)
