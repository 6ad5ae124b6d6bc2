"""Finds q, k and v to be the thirds of one projection, whose gradient attention can then write whole."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lightop.torch import functional

# These only move a gradient's elements. A user's Function may return a view too, and do anything in backward.
_VIEWS = frozenset(
    f"{name}Backward0" for name in ("View", "ReshapeAlias", "Transpose", "Permute", "Unbind", "Split", "SplitWithSizes")
) | {"SelectBackward0", "SliceBackward0"}


def joined_projection(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    """As [B, S, 3 * H * D], from [B, H, S, D]. None unless backward would have had to join their gradients."""
    if not torch.is_grad_enabled():
        return None
    if not is_compiling():
        return _shared_base(q, k, v)
    return _traced_join(q, k, v) if q.requires_grad and _lie_like_thirds(q, k, v) else None


def _lie_like_thirds(q: Tensor, k: Tensor, v: Tensor) -> bool:
    _, heads, length, depth = q.shape
    width = heads * depth
    strides = (3 * width * length, depth, 3 * width, 1)
    return all([x.shape == q.shape and x.dtype == q.dtype and x.stride() == strides for x in (q, k, v)])


def _shared_base(q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
    base = q._base
    if base is None or k._base is not base or v._base is not base or base.grad_fn is None:
        return None
    batch, heads, length, depth = q.shape
    width = heads * depth
    if base.numel() != 3 * q.numel() or base.dtype != q.dtype or not base.is_contiguous():
        return None
    if not _lie_like_thirds(q, k, v):
        return None
    for part, x in enumerate((q, k, v)):
        if x.storage_offset() != base.storage_offset() + part * width:
            return None
        if not _is_only_a_view(x.grad_fn, base.grad_fn) or x._backward_hooks or x.retains_grad:
            return None
    return base.view(batch, length, 3 * width)


def _join(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    base = _shared_base(q, k, v)
    return torch.cat([x.transpose(1, 2).flatten(2) for x in (q, k, v)], 2) if base is None else base


# Dynamo sees strides but no history, so it records an operator that the next stage of compilation expands.
_library = torch.library.Library("lightop", "FRAGMENT")
_library.define("_join(Tensor q, Tensor k, Tensor v) -> Tensor")
_library.impl("_join", _join, "CompositeImplicitAutograd")
_traced_join = torch.ops.lightop._join.default


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """From [B, H, S, D] to [B, S, H, D], by way of their joined projection if they have one."""
    if (joined := joined_projection(q, k, v)) is None:
        return functional.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), layout="BSHD", **options)
    y = functional.fused_self_attention(joined, q.shape[1], layout="BSHD", by_head=False, **options)
    return y.view(q.shape[0], q.shape[2], q.shape[1], q.shape[3])


def _is_only_a_view(node: Any, origin: Any) -> bool:
    while node is not origin:
        if type(node).__name__ not in _VIEWS:
            return False
        node = node.next_functions[0][0]
    return True
