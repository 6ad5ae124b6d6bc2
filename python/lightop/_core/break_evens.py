"""The sizes from which a model's rewrites pay. Each is in its family's teller.cpp, with its unit and its reason.

Asking takes microseconds and cannot be traced, so a rewriter asks when it is imported and keeps the numbers.
"""

import ctypes
import math

from . import abi
from .declaration import DTYPES

ALWAYS, NEVER = 0, math.inf
_NEVER_IN_C = 2**63 - 1


def break_even(
    name: str, framework: str, device: str, *, dtype: str = "float32", training: bool = False, recorded: bool = False
) -> float:
    """`recorded` is for a program that is being built, instead of an eager call."""
    ask = abi.library().lightop_private_break_even
    ask.restype = ctypes.c_int64
    size: int = ask(name.encode(), framework.encode(), abi.device_code(device), DTYPES.index(dtype), training, recorded)
    if size < 0:
        raise KeyError(f"no family's teller has a break-even named {name!r}")
    return NEVER if size == _NEVER_IN_C else size


def break_evens(
    name: str, framework: str, *, dtype: str = "float32", recorded: bool = False
) -> tuple[tuple[float, ...], ...]:
    """To be indexed by whether a layer is training, and then by whether its tensors are on a GPU."""
    return tuple(
        tuple(break_even(name, framework, on, dtype=dtype, training=training, recorded=recorded) for on in abi.DEVICES)
        for training in (False, True)
    )
