"""What can be known of a call, eagerly or in nn.Graph."""

from collections.abc import Sequence
from typing import Any

from .calls import Tensor


def constant(number: Any) -> Any:
    return number


def device(tensor: Tensor) -> Any:
    return str(tensor.placement.type if tensor.is_global else tensor.device)


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device)."""
    return tuple([None if t is None else (tuple(t.shape), t.dtype, device(t)) for t in tensors])


def describe_convolution(tensors: Sequence[Tensor | None], attrs: tuple[Any, ...]) -> tuple[Any, ...]:
    return describe(tensors), attrs


def extents(tensor: Tensor) -> list[Any]:
    return list(tensor.shape)
