"""OneFlow's own operators that attention needs round its kernels, or in their place."""

from collections.abc import Sequence

import oneflow as flow

from .calls import Tensor
from .views import viewable as viewable
from .views import with_viewable_gradient as with_viewable_gradient


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    return True


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return flow._C.matmul(a, b, transpose_b=transpose_b)
