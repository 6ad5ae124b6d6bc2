"""The header in a quantised layer's state, which says what the other tensors mean.

In every version it is 16 int32 values, of which the first is the version. Paddle would skip one of another length.
"""

import math
from collections.abc import Sequence
from typing import Any

from lightop._core.backend import Array
from lightop._core.declaration import DTYPES

_LENGTH = 16


def header(form: Sequence[int]) -> Array:
    import numpy as np  # the build imports this file, and does without NumPy

    return np.array([*form, *[0] * (_LENGTH - len(form))], np.int32)


def flat_shape(shape: Sequence[int]) -> list[int]:
    """For storing int8 codes, so that no float layer of this shape takes them for its weights.

    It keeps the rank where it can, because Paddle skips a tensor of another.
    """
    ones, size = [1] * (len(shape) - 1), math.prod(shape)
    return next(flat for flat in ([*ones, size], [size, *ones], [*ones, 1, size]) if flat != list(shape))


def stored_shapes(shape: Sequence[int]) -> list[list[int]]:
    """Those that a state may give the same bytes. Paddle's linear layers have the reversed one."""
    return [list(shape), flat_shape(shape), list(reversed(shape))]


def require_version(caller: str, version: int, own: int) -> None:
    if version != own:
        advice = " (a later one needs a newer lightop)" if version > own else ""
        raise ValueError(f"lightop.{caller}: the state must be of version {own}{advice}, got {version}")


def require_form(caller: str, form: Any, stored: Any) -> None:
    """`form` is a named tuple that begins with its version, and `stored` a tensor or an array."""
    if tuple(stored.shape) != (_LENGTH,):
        raise ValueError(f"lightop.{caller}: the state's format must have shape [{_LENGTH}], got {list(stored.shape)}")
    numbers = [int(number) for number in stored.tolist()]
    require_version(caller, numbers[0], form.version)
    differences = [field for field in zip(form._fields, form, numbers, strict=False) if field[1] != field[2]]
    if differences:
        wanted, given = (", ".join(field_text(field[0], field[side]) for field in differences) for side in (1, 2))
        raise ValueError(f"lightop.{caller}: the state must have this layer's {wanted}, got {given}")


def field_text(name: str, number: int) -> str:
    if name.endswith("dtype") and number in range(len(DTYPES)):
        return f"{name}={DTYPES[number]}"
    if name == "group_size":
        return f"{name}={number or None}"
    return f"{name}={bool(number) if name.startswith(('has_', 'fp8')) else number}"
