"""PyTorch's own operators that attention needs round its kernels, or in their place. torch.compile traces it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ._backend import any_distributed


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device), as constants. A symbolic extent is None."""
    return tuple([None if t is None else (tuple(map(_if_constant, t.shape)), t.dtype, t.device) for t in tensors])


def _if_constant(extent: int) -> int | None:
    if not is_dynamo_compiling() and isinstance(extent, int):
        return extent
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    return int(guard_scalar(extent)) if has_static_value(extent) else None


def constant(number: Any) -> Any:
    """Pins a compiled graph to the value."""
    if not is_dynamo_compiling() and isinstance(number, (int, float)):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def can_compose(tensors: Sequence[Tensor | None]) -> bool:
    """DTensor would gather the batch or the heads to merge them for a product."""
    return not any_distributed(tensors)


def device(tensor: Tensor) -> Any:
    return tensor.device


def extents(tensor: Tensor) -> list[Any]:
    return list(tensor.shape)


def viewable(tensor: Tensor) -> Tensor:
    return tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    return result


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor.permute(*order)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
    return torch.matmul(a, b.mT if transpose_b else b)
