"""What attention's functions check and spell alike."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

from lightop._core.arguments import positive_integer, type_error
from lightop._core.backend import backend_of


def require_tensors(name: str, **tensors: object) -> None:
    for argument, tensor in tensors.items():
        if not backend_of(tensor).is_tensor(tensor):
            raise type_error(name, argument, "a tensor", tensor)


def require_tensors_or_none(name: str, first: object, **tensors: object) -> None:
    for argument, tensor in tensors.items():
        if tensor is not None and not backend_of(first).is_tensor(tensor):
            raise type_error(name, argument, "a tensor", tensor)


def scale_attributes(name: str, scale: float | None) -> tuple[float, bool]:
    if scale is not None and not isinstance(scale, (float, Real)):
        raise type_error(name, "scale", "a number or None", scale)
    return 1.0 if scale is None else scale, scale is not None


def window_and_softcap(name: str, window: int | None, softcap: float | None) -> tuple[Any, float]:
    """The ops take zero for none, so a caller's zero must not reach them."""
    if softcap is not None and not isinstance(softcap, (float, Real)):
        raise type_error(name, "softcap", "a number or None", softcap)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"lightop.{name}: softcap must be positive and finite, got {softcap}")
    return 0 if window is None else positive_integer(name, "window", window), 0.0 if softcap is None else softcap
