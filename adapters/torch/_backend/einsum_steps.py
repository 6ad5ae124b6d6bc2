"""Runs an einsum's plan on PyTorch, whose operators read views in place."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from lightop._ops.einsum.layout import ABILITIES, is_matrix_batch
from lightop._ops.einsum.planner import make_plan
from lightop._ops.permute.axis_order import packed_order

from .calls import any_distributed, call

_KIT = sys.modules[__name__]
_ABILITIES = ABILITIES["torch"]
_packed_order = functools.lru_cache(maxsize=1024)(packed_order)  # its checks cost as much as a small copy

reshape, view, diagonal, multiply = torch.reshape, torch.permute, torch.diagonal, torch.mul


def evaluate(equation: str, operands: Sequence[Tensor]) -> Tensor:
    if any_distributed(operands):
        from . import dtensor

        return dtensor.einsum(equation, operands, evaluate)
    if torch.jit.is_tracing():  # a plan holds for one shape, and a trace for all
        return torch.einsum(equation, *operands)
    result: Tensor = _traced(equation, list(operands)) if is_dynamo_compiling() else _plan_and_run(equation, operands)
    return result


def _plan_and_run(equation: str, operands: Sequence[Tensor]) -> Any:
    shapes, strides = tuple([x.shape for x in operands]), tuple([x.stride() for x in operands])
    try:
        plan = make_plan(equation, shapes, strides, _ABILITIES)
    except TypeError:  # a symbolic extent has no hash
        examples = tuple(None if None in (example := _examples(each)) else example for each in strides)
        plan = make_plan(equation, tuple(map(_examples, shapes)), examples, _ABILITIES)
        plan = plan.resized(shapes, _unify, _unify)  # an extent of 1 is never a symbol
    return plan.run(_KIT, operands)


# Dynamo cannot trace the planner, so it sees one operator, which the next stage of compilation expands into the steps.
_library = torch.library.Library("lightop", "FRAGMENT")
_library.define("_einsum(str equation, Tensor[] operands) -> Tensor")
_library.impl("_einsum", _plan_and_run, "CompositeImplicitAutograd")
_traced = torch.ops.lightop._einsum.default


def _examples(values: Sequence[Any]) -> tuple[Any, ...]:
    """What symbols were when the trace began, read without a guard. None for one that depends on data."""
    return tuple(value.node.hint if isinstance(value, torch.SymInt) else value for value in values)


def _unify(extent: Any, other: Any) -> Any:
    torch._check(extent == other, lambda: "lightop.einsum: two axes with one label differ in extent")
    return extent


def permute(x: Tensor, dims: tuple[int, ...]) -> Any:
    return call("permute", x, _packed_order(dims, len(dims)))[0]


def sum_over(x: Tensor, dims: tuple[int, ...]) -> Tensor:
    return x.sum(dims, dtype=x.dtype)  # or autocast would widen it, as PyTorch does integers


def matmul(left: Tensor, right: Tensor, transpose_left: bool, transpose_right: bool) -> Tensor:
    left, right = left.mT if transpose_left else left, right.mT if transpose_right else right
    left_rank, right_rank = left.ndim, right.ndim
    if left_rank == right_rank:
        return torch.mm(left, right) if left_rank == 2 else torch.bmm(left, right)
    # torch.matmul would fold the batch into the rows, by a copy.
    if left_rank == 2:
        return torch.bmm(left.expand(right.shape[0], -1, -1), right)
    return torch.bmm(left, right.expand(left.shape[0], -1, -1))


def guard_gradient(product: Tensor, batch_rank: int, row_rank: int) -> Tensor:
    # A hook, because the result of an autograd function that returns its input cannot be updated in place.
    if product.requires_grad and product.ndim > 2:
        product.register_hook(functools.partial(_readable_by_matmul, batch_rank, row_rank))
    return product


def _readable_by_matmul(batch_rank: int, row_rank: int, gradient: Tensor | None) -> Any:
    if gradient is None or is_dynamo_compiling():  # compiled autograd chooses layouts itself
        return gradient
    shape, strides = _examples(gradient.shape), _examples(gradient.stride())
    if None in shape + strides or is_matrix_batch(shape, strides, batch_rank, row_rank):
        return gradient
    return permute(gradient, tuple(range(gradient.ndim)))


def zeros_from(operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    nothing = torch.cat([x.unsqueeze(0)[:0].flatten() for x in operands])
    return nothing.sum(dtype=nothing.dtype).expand(shape).contiguous()
