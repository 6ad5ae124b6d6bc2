"""A copy with the axes in another order."""

from __future__ import annotations

from collections.abc import Sequence

from ..._argument_types import type_error
from ..._axis_order import packed_order
from .._backend import Tensor, call, is_tensor


def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A new dense tensor whose axis `i` is axis `dims[i]` of `x`. A negative axis counts from the end."""
    if not is_tensor(x):
        raise type_error("permute", "x", "a tensor", x)
    return call("permute", x, packed_order(dims, len(x.shape)))[0]
