"""Paddle's own operators that attention needs round its kernels, or in their place."""

from collections.abc import Sequence

import paddle

from .calls import Tensor


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    return True


def viewable(tensor: Tensor) -> Tensor:
    return tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    return result


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.transpose(list(order))


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return paddle.matmul(a, b, transpose_y=transpose_b)
