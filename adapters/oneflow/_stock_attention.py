"""OneFlow's own operators that attention needs round its kernels, or in their place."""

from collections.abc import Sequence
from typing import Any

import oneflow as flow

from ._backend import Tensor
from ._views import viewable as viewable
from ._views import with_viewable_gradient as with_viewable_gradient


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


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return flow._C.matmul(a, b, transpose_b=transpose_b)
