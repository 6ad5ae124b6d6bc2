"""The kit of `lightop._fuse.blocks`: what OneFlow's layers are, and their options. In nn.Graph a part is a proxy."""

import math
from collections.abc import Sequence
from typing import Any

import oneflow as flow
import oneflow.nn.functional as F
from oneflow.nn.graph import GraphModule
from oneflow.nn.graph.proxy import ProxyModule

from lightop._core.break_evens import ALWAYS, break_evens
from lightop._fuse.blocks.steps import FUSIONS
from lightop._fuse.swap import HAS_CUDA_KERNELS
from lightop.oneflow import functional as functional
from lightop.oneflow import nn
from lightop.oneflow._backend.calls import FLOAT32 as FLOAT32
from lightop.oneflow._backend.calls import FLOATS, Tensor, is_tensor
from lightop.oneflow._backend.calls import cast as cast
from lightop.oneflow._backend.layer_bases import BatchNorm2dBase, GroupNormBase

Sequential = flow.nn.Sequential
group_norm_options = GroupNormBase.norm_arguments
begin_batch_norm = BatchNorm2dBase.begin_step

_LAYERS = {
    **dict.fromkeys([flow.nn.BatchNorm1d, flow.nn.BatchNorm2d, flow.nn.BatchNorm3d], "batch_norm"),
    **dict.fromkeys([flow.nn.GroupNorm, nn.GroupNorm], "group_norm"),
    **dict.fromkeys([flow.nn.LayerNorm, nn.LayerNorm], "layer_norm"),
    **dict.fromkeys([flow.nn.RMSNorm, nn.RMSNorm], "rms_norm"),
    **dict.fromkeys([flow.nn.Conv1d, flow.nn.Conv2d, flow.nn.Conv3d], "conv"),
    flow.nn.Linear: "linear",
    flow.nn.Dropout: "dropout",
    flow.nn.ReLU: "relu",
    flow.nn.ReLU6: "relu6",
    flow.nn.LeakyReLU: "leaky_relu",
    flow.nn.SiLU: "silu",
    flow.nn.Hardswish: "hardswish",
    flow.nn.GELU: "gelu",
    flow.nn.CELU: "celu",
}
_FUNCTIONS = {id(getattr(owner, name)): name for owner in (flow, F) for name in ("relu", "silu", "gelu")}
# Only of the fusions that do not pay everywhere, so that the others cost a layer nothing.
_SMALLEST = {op: sizes for op in FUSIONS if max(map(max, sizes := break_evens(op, "oneflow"))) != ALWAYS}


def family(part: Any) -> str | None:
    """The kind of a layer's class or of a base of it, or of a function."""
    return next((_LAYERS[base] for base in type(part).__mro__ if base in _LAYERS), _FUNCTIONS.get(id(part)))


def kind(part: Any) -> str | None:
    """None unless calling the part would do just what its kind says."""
    layer = _origin(part)
    name = _LAYERS.get(type(layer))
    if name is None:
        return _FUNCTIONS.get(id(part))
    if not is_plain(part) or (name in ("dropout", "celu") and layer.inplace):
        return None
    return {"none": "gelu", "tanh": "gelu_tanh"}.get(layer.approximate) if name == "gelu" else name


def is_plain(part: Any) -> bool:
    layer = _origin(part)
    if not isinstance(layer, flow.nn.Module):
        return True
    if layer is not part:
        settings = part.to(GraphModule)
        if settings.activation_checkpointing or settings.stage_id is not None:
            return False
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    return not hooks and "forward" not in layer.__dict__


def _origin(part: Any) -> Any:
    return part.to(flow.nn.Module) if isinstance(part, ProxyModule) else part


def has_kernels(x: Any) -> bool:
    return is_tensor(x) and x.dtype in FLOATS and (HAS_CUDA_KERNELS or not x.is_cuda)


def pays(op: str, layer: Any, x: Tensor, shape: Sequence[int] | None = None) -> bool:
    if op == "batch_norm" and x.is_global and x.placement.ranks.size > 1:
        return False  # the stock layer leaves the batch split, and lightop's would gather it
    smallest = _SMALLEST[op][layer.training][x.is_cuda] if op in _SMALLEST else ALWAYS
    return smallest == ALWAYS or bool((x.numel() if shape is None else math.prod(shape)) >= smallest)


def run(layer: Any, x: Any) -> Any:
    return layer(x)


def parameter(activation: Any) -> float:
    return float(activation.alpha if kind(activation) == "celu" else activation.negative_slope)


def row_norm_options(norm: Any) -> tuple[Sequence[int], float]:
    return norm.normalized_shape, norm.eps


def without_bias(linear: Any, x: Tensor) -> Tensor:
    return flow._C.matmul(x, linear.weight, transpose_b=True)
