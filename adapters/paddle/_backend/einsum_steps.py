"""Runs an einsum's plan on Paddle, whose operators want dense tensors."""

import functools
import math
import string
import sys
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops
from paddle.static.nn.control_flow import Assert

from lightop._core.break_evens import break_even
from lightop._ops.einsum.layout import ABILITIES
from lightop._ops.einsum.plain import plain_product
from lightop._ops.einsum.planner import Plan, Strides, make_plan
from lightop._ops.einsum.steps import Copy, shape_of
from lightop._ops.permute import ops as permute_ops

from .calls import Tensor, autocast_operand_dtype
from .tracing import extents

_KIT = sys.modules[__name__]
_ABILITIES = ABILITIES["paddle"]
_SMALL_COPY = break_even("permute", "paddle", "cuda", dtype="float16")
_SMALL_CPU_COPY = break_even("permute", "paddle", "cpu")
_SMALL_CPU_COPY_OF_ROWS = break_even("permute_of_long_rows", "paddle", "cpu")
_LONG_ROW = break_even("permute_long_row", "paddle", "cpu")
_WORTH_STEPS = break_even("einsum_steps", "paddle", "cpu")
_CPU_EINSUM_DTYPES = (paddle.float32, paddle.float64)

view, diagonal, multiply, matmul = _C_ops.transpose, _C_ops.diagonal, _C_ops.multiply, _C_ops.matmul


# The bytecode translator then takes it for one operator. It would be slow on the planner, and gets it wrong.
@paddle.jit.marker.unified
def evaluate(equation: str, operands: Sequence[Tensor]) -> Tensor:
    if paddle.in_dynamic_mode():
        return _run_eagerly(equation, operands)
    shapes = tuple(tuple(None if extent < 0 else extent for extent in x.shape) for x in operands)
    plan = make_plan(equation, shapes, (None,) * len(shapes), _ABILITIES)
    return plan.resized([extents(x) for x in operands], _unify, _broadcast).run(_KIT, operands)


def _run_eagerly(equation: str, operands: Sequence[Tensor]) -> Tensor:
    shapes = tuple([tuple(x.shape) for x in operands])
    strides = tuple([None if x.is_contiguous() else tuple(x.strides) for x in operands])
    plan, whole = _plan_and_equation(equation, shapes, strides)
    if whole and _suits_paddles_kernel(operands[0]):
        return _C_ops.einsum(list(operands), whole)[0]
    return plan.run(_KIT, operands)


@functools.lru_cache(maxsize=1024)
def _plan_and_equation(
    equation: str, shapes: tuple[tuple[int, ...], ...], strides: tuple[Strides, ...]
) -> tuple[Plan, str | None]:
    """The equation is for Paddle's own kernel, where starting the steps would take longer than any copy they save."""
    plan = make_plan(equation, shapes, strides, _ABILITIES)
    copies = [(shape_of(step.axes, plan.extents), step.dims) for step in plan.steps if isinstance(step, Copy)]
    # A plan without copies is kept, because it has a double backward.
    product = plain_product(equation, shapes) if copies and strides == (None, None) else None
    if product is None:
        return plan, None
    saved = product.copied - sum(math.prod(shape) for shape, _ in copies)
    pays = saved >= _WORTH_STEPS or not all(
        _is_small_on_cpu(math.prod(shape), shape[-1], dims) for shape, dims in copies
    )
    return plan, None if pays else product.equation


def _is_small_on_cpu(size: int, last_extent: int, dims: tuple[int, ...]) -> bool:
    moves_rows = dims[-1] == len(dims) - 1 and last_extent >= _LONG_ROW
    return size < (_SMALL_CPU_COPY_OF_ROWS if moves_rows else _SMALL_CPU_COPY)


def _suits_paddles_kernel(x: Tensor) -> bool:
    """That of einsum, whose operands AMP would cast."""
    return x.dtype in _CPU_EINSUM_DTYPES and x.place.is_cpu_place() and autocast_operand_dtype("matmul", x) is None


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
    if paddle.in_dynamic_mode():
        shape = x.shape
        size = math.prod(shape)  # x.size goes through NumPy, and takes as long as a small copy
        if _suits_paddles_kernel(x):
            if _is_small_on_cpu(size, shape[-1], dims):
                # This reaches Paddle's dense transpose, which is up to 40 times faster than contiguous() on a view.
                return _C_ops.einsum([x], _reordering(dims))[0]
        elif size < _SMALL_COPY:
            return view(x, dims).contiguous()
    return permute_ops.permute(x, dims)


@functools.lru_cache(maxsize=1024)
def _reordering(dims: tuple[int, ...]) -> str:
    labels = string.ascii_lowercase[: len(dims)]
    return f"{labels}->{''.join(labels[dim] for dim in dims)}"


def sum_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    total = paddle.sum(x, dims)
    return total if total.dtype == x.dtype else total.astype(x.dtype)  # AMP widens a sum, as Paddle does integers


def zeros_from(operands: Sequence[Tensor], shape: Sequence[Any]) -> Tensor:
    first, *others = (sum_over(x.flatten()[:0], (0,)) for x in operands)
    return paddle.zeros(list(shape), first.dtype) + sum(others, first)
