"""OneFlow's own operators that attention needs round its kernels, or in their place."""

from collections.abc import Sequence
from typing import Any

import oneflow as flow

from ._backend import Tensor


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device)."""
    return tuple([None if t is None else (tuple(t.shape), t.dtype, device(t)) for t in tensors])


def constant(number: Any) -> Any:
    return number


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    return True


def device(tensor: Tensor) -> Any:
    return str(tensor.placement.type if tensor.is_global else tensor.device)


def extents(tensor: Tensor) -> list[Any]:
    return list(tensor.shape)


def viewable(tensor: Tensor) -> Tensor:
    """A detached slice forgets its offset, so its views read other memory. Nothing tells it from any other leaf."""
    return tensor.clone() if _has_views(tensor) and tensor.is_leaf else tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    """For the result of a view, whose backward takes a view of the incoming gradient."""
    if _has_views(result) and result.requires_grad:
        result.register_hook(viewable)
    return result


def _has_views(tensor: Tensor) -> bool:
    return tensor.is_local and not flow._oneflow_internal.lazy_mode.is_enabled()


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return flow._C.matmul(a, b, transpose_b=transpose_b)
