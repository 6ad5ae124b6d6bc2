"""The little that NumPy's arrays and PyTorch's tensors spell differently.

Code that handles whole weights takes either, so that PyTorch's are rounded, packed and unpacked on their own device.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightop._core.backend import Array


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def cast(array: Array, dtype: str) -> Array:
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    return array.to(getattr(library_of(array), dtype))


def dense(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array)
    # A tensor counts as contiguous whatever the stride of a last axis of one element, but `view` minds that.
    return (
        array.contiguous().flatten().view(array.shape)
        if array.numel() > 1
        else array.new_empty(array.shape).copy_(array)
    )


def reinterpreted(array: Array, dtype: str) -> Array:
    """The same bytes, which changes the last extent if the dtypes' sizes differ."""
    return dense(array).view(getattr(library_of(array), dtype))


def permuted(array: Array, *order: int) -> Array:
    return array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)


def zeros(shape: Sequence[int], dtype: str, like: Array) -> Array:
    if isinstance(like, np.ndarray):
        return np.zeros(shape, dtype)
    return like.new_zeros(shape, dtype=getattr(library_of(like), dtype))


def padded(array: Array, row_multiple: int, column_multiple: int) -> Array:
    """With zeros, along its last two axes."""
    *leading, rows, columns = array.shape
    shape = *leading, rows + -rows % row_multiple, columns + -columns % column_multiple
    if shape == tuple(array.shape):
        return array
    whole = zeros(shape, str(array.dtype).removeprefix("torch."), array)
    whole[..., :rows, :columns] = array
    return whole


def beside(values: Array, like: Array) -> Array:
    """A NumPy array as one of the other's kind."""
    return values if isinstance(like, np.ndarray) else library_of(like).as_tensor(values, device=like.device)
