"""Calls an op on PyTorch's tensors. torch.compile traces all of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling

from lightop._ops import OPS

from .native import OP_INDICES, dispatch, try_call, try_draw_seed
from .pixel_rows import dispatch_traced
from .tracing import is_exporting

Dtype = torch.dtype
VALUE_TYPES = (Tensor, torch.fx.Proxy)
FLOAT32 = torch.float32
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


_MAY_AUTOCAST_TO_FLOAT32 = {
    **{name: f"aten::{name}" for name in ("layer_norm", "rms_norm", "group_norm")},
    **{name: f"aten::{name}.int" for name in ("softmax", "log_softmax")},
    "cross_entropy": "aten::nll_loss",
    "softrelu": "aten::softplus",
    "power": "aten::pow.Tensor_Scalar",
    "sum": "aten::sum.dim_IntList",
    "norm": "aten::linalg_vector_norm",
}
# Which of them do differs by device and by release, so ask the dispatcher.
_AUTOCAST_TO_FLOAT32 = frozenset(
    (operator, device)
    for operator, native in _MAY_AUTOCAST_TO_FLOAT32.items()
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key(native, f"Autocast{device.upper()}")
)


def call(op: str, *arguments: object) -> Any:
    if not is_dynamo_compiling() and (outputs := try_call(OP_INDICES[op], arguments)) is not None:
        return outputs
    if any_distributed(arguments):
        from . import dtensor

        return dtensor.call(op, arguments)
    if is_dynamo_compiling():
        return dispatch_traced(op, arguments)
    # Autograd's kernel sends a call to its formula for ONNX, but inference mode skips that kernel.
    if torch.is_inference_mode_enabled() and is_exporting():
        from . import formulas

        if formulas.replaces_kernel(op, has_tangent=False, on_shard=False):
            return formulas.outputs(op, *OPS[op].split(arguments))
    return dispatch(op, arguments)


def any_distributed(values: Sequence[object]) -> bool:
    """Whether one is a DTensor. Importing that class is slow, and fails in some builds."""
    for value in values:  # noqa: SIM110  # a generator would slow einsum's plain calls
        if isinstance(value, Tensor) and type(value).__name__ == "DTensor":
            return True
    return False


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor if isinstance(tensor, Tensor) and tensor.dtype == dtype else tensor.to(dtype)


def draw_seed(x: Tensor) -> Tensor:
    seed: Tensor | None = None if is_dynamo_compiling() else try_draw_seed(x)
    return seed if seed is not None else torch.randint(1 << 31, (2,), device=x.device)


def is_channels_last(x: Tensor) -> bool:
    """Whether a 4-D or 5-D tensor keeps axis 1 innermost, so that results should too."""
    return isinstance(x, Tensor) and x.dim() in (4, 5) and bool(x.stride(1) == 1) and not x.is_contiguous()


def wants_gradient(tensor: Tensor | None) -> bool:
    return isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled()


def autocast_dtype(operator: str, x: Tensor, *others: Tensor | None) -> Dtype | None:
    """Under autocast, the dtype that PyTorch's own `operator` would give the sum of the tensors. None outside it."""
    if not _is_any_autocast_enabled():
        return None
    tensors = [x, *(tensor for tensor in others if tensor is not None)]
    if not all(isinstance(tensor, Tensor) and tensor.dtype in FLOATS for tensor in tensors):
        return None
    if x.device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(x.device.type):
        return None
    mixed = any(tensor.dtype != x.dtype for tensor in tensors)
    return torch.float32 if mixed or (operator, x.device.type) in _AUTOCAST_TO_FLOAT32 else x.dtype


def autocast_operand_dtype(operator: str, x: Tensor) -> Dtype | None:
    """What autocast would cast the operands of a "conv2d" or a "matmul" to. None outside it."""
    if _is_any_autocast_enabled() and x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None
