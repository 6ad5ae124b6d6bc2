"""Making, moving and reading PyTorch's tensors, for the quantised ops and the losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from lightop._core.backend import Array

from .quantized_weight import QuantizedWeight


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return torch.zeros(shape, dtype=getattr(torch, dtype))


def scalar(value: float, beside: Tensor) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=beside.device)


def from_numpy(array: Array, beside: Tensor) -> Tensor:
    return torch.as_tensor(array, device=beside.device)


def from_integers(values: Sequence[Any], beside: Tensor) -> Tensor:
    return sent_from_host(torch.tensor(values, dtype=torch.int64, device="cpu"), beside)


def sent_from_host(tensor: Tensor, beside: Tensor) -> Tensor:
    """A CPU tensor's copy on the device of `beside`, which the host does not wait for. Any other stays as it is."""
    return tensor.to(beside.device, non_blocking=True) if tensor.is_cpu and not beside.is_cpu else tensor


def to_numpy(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def to_array(tensor: Tensor) -> Array:
    """For the code that packs whole weights, which takes PyTorch's on their own device."""
    return tensor.detach().view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor.detach()


def values_at_hand(tensor: Tensor) -> Array | None:
    """Those of an eager CPU tensor. Others would have to be waited for, or do not exist yet."""
    return tensor.numpy(force=True) if can_be_read(tensor) and tensor.is_cpu else None


def can_be_read(tensor: Tensor) -> bool:
    """Whether the host can have a tensor's values, if it waits for them."""
    is_eager = not (is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
    if not is_eager or type(tensor) is not Tensor:
        return False
    return tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())


def device_of(tensor: Tensor) -> Any:
    return tensor.device


def moved(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to(device)


def transpose_to_spare_a_copy(matrix: Tensor | QuantizedWeight) -> Tensor | None:
    """The codes of a layer's `weight.T`. Of a tensor there is no need, since an op's inputs keep their strides."""
    return matrix.codes if isinstance(matrix, QuantizedWeight) and matrix.is_transposed else None


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def reshaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """A matrix, with the leading axes of `x` in place of its first."""
    return rows.reshape(*x.shape[:-1], rows.shape[-1])
