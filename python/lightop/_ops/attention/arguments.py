"""What attention's functions check and spell alike."""

from __future__ import annotations

import itertools
import math
from numbers import Integral, Real
from typing import Any

from lightop._core.abi import dtype_name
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


# These say what the CPU kernel would, beforehand, for a framework that does not survive its errors.


def refuse_bad_lengths(name: str, key_lengths: Any, keys: int) -> None:
    for sample, length in enumerate(_int32s_at_hand(key_lengths)):
        if not 0 <= length <= keys:
            raise ValueError(
                f"lightop.{name}: key_lengths must be between 0 and {keys}, got {length} for sample {sample}"
            )


def refuse_bad_starts(name: str, side: str, starts: Any, longest: object, x: Any) -> None:
    """`side` is "q" or "k", and `x` that tensor."""
    if len(x.shape) != 3 or not isinstance(longest, Integral) or int(longest) < 0:
        return  # the op says so
    for sample, (first, end) in enumerate(itertools.pairwise(_int32s_at_hand(starts))):
        if not 0 <= first <= end <= x.shape[0]:
            fault = f"{side}_starts must be in order and between 0 and {x.shape[0]}, got {first} and then {end}"
        elif end - first > int(longest):
            fault = f"max_{side} must be at least {end - first}, the length of sample {sample}, got {longest}"
        else:
            continue
        raise ValueError(f"lightop.{name}: {fault}")


def _int32s_at_hand(vector: Any) -> list[int]:
    is_int32s = len(vector.shape) == 1 and dtype_name(vector.dtype) == "int32"
    values = backend_of(vector).tensors.values_at_hand(vector) if is_int32s else None
    return [] if values is None else list(values.tolist())
