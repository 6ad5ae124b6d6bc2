"""Making, moving and reading OneFlow's tensors, for the quantised ops and the losses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import oneflow as flow

from lightop._core.backend import Array

from .calls import FLOAT32, Tensor, is_tensor, placed_like
from .views import viewable


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return flow.zeros(shape, dtype=getattr(flow, dtype))


def scalar(value: float, beside: Tensor) -> Tensor:
    constant = flow._C.global_constant if beside.is_global else flow._C.constant  # flow.full warns in a graph
    return constant((1,), value, dtype=FLOAT32, **placed_like(beside))


def from_numpy(array: Array, beside: Tensor) -> Tensor:
    return flow.tensor(array, **placed_like(beside))


def from_integers(values: Sequence[Any], beside: Tensor) -> Tensor:
    return from_numpy(np.array(values, np.int64), beside)


def sent_from_host(tensor: Tensor, beside: Tensor) -> Tensor:
    """A CPU tensor's copy on the GPU of `beside`. Any other stays as it is."""
    if tensor.is_cuda or not beside.is_cuda:
        return tensor
    return tensor.to(beside.device if beside.is_local else "cuda")


def to_numpy(tensor: Tensor) -> Array:
    array: Array = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    return array


to_array = to_numpy  # whole weights are packed on the host


def values_at_hand(tensor: Tensor) -> Array | None:
    """Those of a local eager CPU tensor. Others would have to be waited for, or do not exist yet."""
    return tensor.numpy() if can_be_read(tensor) and not tensor.is_cuda else None


def can_be_read(tensor: Tensor) -> bool:
    """Whether the host can have a tensor's values, if it waits for them."""
    return not flow._oneflow_internal.lazy_mode.is_enabled() and tensor.is_local


def device_of(tensor: Tensor) -> Any:
    return tensor.placement if tensor.is_global else tensor.device


def moved(tensor: Tensor, device: Any) -> Tensor:
    if isinstance(device, flow.placement):
        return tensor.to_global(device, [flow.sbp.broadcast] * device.ranks.ndim)
    return tensor.to(device)


def transpose_to_spare_a_copy(matrix: Tensor) -> Tensor | None:
    """The tensor that `matrix` is the transpose of, if any. A user op's inputs are made dense."""
    is_view = is_tensor(matrix) and matrix.ndim == 2 and not matrix.is_contiguous()
    return viewable(matrix).T if is_view and matrix.stride()[0] < matrix.stride()[1] else None


def as_rows(x: Tensor) -> Tensor:
    return viewable(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def reshaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """A matrix, with the leading axes of `x` in place of its first."""
    return rows.reshape(*x.shape[:-1], rows.shape[-1])
