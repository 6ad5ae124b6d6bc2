"""PyTorch's side of the shared functions. torch.compile traces all of it."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from .._adapter_build import AdapterBuild
from .._argument_types import check_argument_types
from .._ops import OPS
from . import _fake

__all__ = ["Dtype", "Tensor", "autocast_norm_dtype", "autocast_sum_dtype", "call", "cast", "draw_seed", "is_tensor"]

Dtype = torch.dtype

_native = AdapterBuild("torch").import_module()
_fake.register()

_OP_INDICES = {name: index for index, name in enumerate(OPS)}
_OVERLOADS = {name: getattr(torch.ops.lightop, name).default for name in OPS}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Which norms autocast runs in float32 differs by device and by release, so ask the dispatcher.
_AUTOCAST_TO_FLOAT32 = {
    (norm, device): torch._C._dispatch_has_kernel_for_dispatch_key(native, f"Autocast{device.upper()}")
    for norm, native in (("layernorm", "aten::layer_norm"), ("rmsnorm", "aten::rms_norm"))
    for device in ("cpu", "cuda")
}


def call(op: str, *arguments: object) -> Any:
    if not is_dynamo_compiling() and (outputs := _native.try_call(_OP_INDICES[op], arguments)) is not None:
        return outputs
    try:
        return _OVERLOADS[op](*arguments)
    except RuntimeError:
        check_argument_types(op, arguments, Tensor, Dtype)
        raise


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor.to(dtype)


def draw_seed(x: Tensor) -> Tensor:
    seed: Tensor | None = None if is_dynamo_compiling() else _native.try_draw_seed(x)
    return seed if seed is not None else torch.randint(1 << 31, (2,), device=x.device)


def _autocast_device(x: object) -> str | None:
    if not _is_any_autocast_enabled() or not isinstance(x, Tensor):
        return None
    device = x.device.type
    return device if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) else None


def autocast_norm_dtype(norm: str, x: Tensor) -> Dtype | None:
    """The dtype of PyTorch's own norm of x under autocast, or None outside it."""
    device = _autocast_device(x)
    if device is None or x.dtype not in _FLOATS:
        return None
    return torch.float32 if _AUTOCAST_TO_FLOAT32[norm, device] else x.dtype


def autocast_sum_dtype(x: Tensor, *others: Tensor) -> Dtype | None:
    """The dtype of the tensors' sum under autocast, or None outside it."""
    if _autocast_device(x) is None or not all(is_tensor(t) and t.dtype in _FLOATS for t in (x, *others)):
        return None
    return x.dtype if all(t.dtype == x.dtype for t in others) else torch.float32
