"""PyTorch's own operators that attention needs round its kernels, or in their place. torch.compile traces it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .calls import any_distributed


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    """DTensor would gather the batch or the heads to merge them for a product."""
    return not any_distributed(tensors)


def viewable(tensor: Tensor) -> Tensor:
    return tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    return result


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return torch.matmul(a, b.mT if transpose_b else b)
