"""Making, moving and reading Paddle's tensors.

They ask `is_cuda`, because to_static's bytecode translator fails on the methods of a tensor's place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from lightop._core.backend import Array

from .calls import FLOAT32, FLOATS, Tensor, cast
from .tracing import extents


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return paddle.zeros(shape, dtype)


def scalar(value: float, beside: Tensor) -> Tensor:
    return paddle.full([], value, FLOAT32, device=beside.place if paddle.in_dynamic_mode() else None)


def from_numpy(array: Array, beside: Tensor) -> Tensor:
    return paddle.to_tensor(array, place=beside.place)


def from_integers(values: Sequence[Any], beside: Tensor) -> Tensor:
    if not paddle.in_dynamic_mode():
        return paddle.assign(np.array(values, np.int64))
    return sent_from_host(paddle.to_tensor(values, paddle.int64, paddle.CPUPlace()), beside)


def sent_from_host(tensor: Tensor, beside: Tensor) -> Tensor:
    """A host tensor's copy on the GPU of `beside`, which the host does not wait for. A program makes its own copies."""
    is_apart = paddle.in_dynamic_mode() and beside.is_cuda and not tensor.is_cuda
    return tensor.to(beside.place, blocking=False) if is_apart else tensor


def to_numpy(tensor: Tensor) -> Array:
    array: Array = (cast(tensor, FLOAT32) if tensor.dtype in FLOATS else tensor).numpy()
    return array


to_array = to_numpy  # whole weights are packed on the host


def values_at_hand(tensor: Tensor) -> Array | None:
    """Those of an eager CPU tensor. Others would have to be waited for, or do not exist yet."""
    return tensor.numpy() if paddle.in_dynamic_mode() and not tensor.is_cuda else None


def can_be_read(tensor: Tensor) -> bool:
    """Whether the host can have a tensor's values, if it waits for them."""
    return paddle.in_dynamic_mode() and not (tensor.is_cuda and paddle.base.core.is_cuda_graph_capturing())


def device_of(tensor: Tensor) -> Any:
    return tensor.place


def moved(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to(device)


def transpose_to_spare_a_copy(matrix: Tensor) -> Tensor | None:
    """The tensor that `matrix` is the transpose of, if any. A custom op's inputs are made dense."""
    if isinstance(matrix, paddle.pir.Value):
        source = matrix.get_defining_op()
        is_transpose = source is not None and source.name() == "pd_op.transpose" and source.attrs()["perm"] == [1, 0]
        return source.operand_source(0) if is_transpose else None
    is_view = isinstance(matrix, paddle.Tensor) and matrix.ndim == 2 and not matrix.is_contiguous()
    return matrix.T if is_view and matrix.strides[0] < matrix.strides[1] else None


def as_rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)


def reshaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """A matrix, with the leading axes of `x` in place of its first."""
    return rows.reshape([*extents(x)[:-1], rows.shape[-1]])
