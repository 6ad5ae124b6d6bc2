"""What can be known of a call, in dygraph or while a static program is built."""

from collections.abc import Sequence
from typing import Any

import paddle

from .calls import Tensor


def constant(number: Any) -> Any:
    return number


def device(tensor: Tensor) -> Any:
    return str(tensor.place if paddle.in_dynamic_mode() else paddle.get_device())


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device)."""
    return tuple([None if t is None else (tuple(t.shape), t.dtype, device(t)) for t in tensors])


def describe_convolution(tensors: Sequence[Tensor | None], attrs: tuple[Any, ...]) -> tuple[Any, ...]:
    return describe(tensors), attrs


def extents(tensor: Tensor) -> list[Any]:
    """Those that a program does not know yet are tensors."""
    return [extent if extent >= 0 else paddle.shape(tensor)[axis] for axis, extent in enumerate(tensor.shape)]
