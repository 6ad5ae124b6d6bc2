"""Runs an einsum's plan on OneFlow, whose operators want dense tensors."""

import sys
from collections.abc import Sequence

import oneflow as flow

from lightop._ops.einsum.layout import ABILITIES
from lightop._ops.einsum.planner import Strides, make_plan
from lightop._ops.einsum.steps import Copy, Product, Reshape, Step, View
from lightop._ops.permute.ops import permute

from .calls import Tensor, placed_like
from .views import viewable, with_viewable_gradient

_KIT = sys.modules[__name__]
_ABILITIES = ABILITIES["oneflow"]

view, multiply, matmul = flow.permute, flow.mul, flow._C.matmul


def evaluate(equation: str, operands: Sequence[Tensor]) -> Tensor:
    shapes = tuple([tuple(x.shape) for x in operands])
    plan = make_plan(equation, shapes, tuple(map(_strides, operands)), _ABILITIES)
    y = plan.run(_KIT, [viewable(x) if _is_viewed(plan.steps, slot) else x for slot, x in enumerate(operands)])
    return with_viewable_gradient(y) if plan.steps and not isinstance(plan.steps[-1], (Product, Copy)) else y


def _is_viewed(steps: Sequence[Step], slot: int) -> bool:
    """Whether the first step to read an operand takes a view of it."""
    for step in steps:
        if slot in ((step.left, step.right) if isinstance(step, Product) else (step.slot,)):
            return isinstance(step, (Reshape, View))
    return False


def _strides(x: Tensor) -> Strides:
    return None if x.is_global or x.is_lazy or x.is_contiguous() else tuple(x.stride())


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.is_local:
        return flow.reshape(x, shape)
    # Above the working rank nothing can be sharded anew, so a result is whole and a gradient comes back as x is split.
    if len(shape) > _ABILITIES.max_working_rank >= x.ndim:
        x = x.to_global(**placed_like(x))
    y = flow.reshape(x, shape)
    return y.to_global(sbp=y.sbp, grad_sbp=y.sbp) if x.ndim > _ABILITIES.max_working_rank else y


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """OneFlow's own has a wrong gradient unless the two axes are the first."""
    others = [axis for axis in range(x.ndim) if axis not in (first, second)]
    return flow.diagonal(permute(x, (first, second, *others)), offset, 0, 1).contiguous()


def sum_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return flow.sum(x, list(dims)).to(x.dtype)


def zeros_from(operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    first, *others = (sum_over(reshape(x, (x.numel(),))[:0], (0,)) for x in operands)
    return flow.zeros(shape, dtype=first.dtype, **placed_like(first)) + sum(others, first)
