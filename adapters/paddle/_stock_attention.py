"""Paddle's own operators that attention needs round its kernels, or in their place."""

from collections.abc import Sequence
from typing import Any

import paddle

from ._backend import Tensor
from ._tensors import extents as extents


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device)."""
    return tuple([None if t is None else (tuple(t.shape), t.dtype, device(t)) for t in tensors])


def constant(number: Any) -> Any:
    return number


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    return True


def device(tensor: Tensor) -> Any:
    return str(tensor.place if paddle.in_dynamic_mode() else paddle.get_device())


def viewable(tensor: Tensor) -> Tensor:
    return tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    return result


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.transpose(list(order))


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return paddle.matmul(a, b, transpose_y=transpose_b)
