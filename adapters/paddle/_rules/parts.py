"""The kit of `lightop._fuse.blocks`: what Paddle's layers are, and their options."""

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle.base.dygraph.base import in_to_static_mode

from lightop.paddle import functional as functional
from lightop.paddle import nn
from lightop.paddle._backend.calls import FLOAT32 as FLOAT32
from lightop.paddle._backend.calls import Tensor
from lightop.paddle._backend.calls import cast as cast
from lightop.paddle._backend.layer_bases import BatchNorm2dBase, GroupNormBase

from . import norms
from .payoff import has_kernels as has_kernels
from .payoff import pays as pays

Sequential = paddle.nn.Sequential
group_norm_options = GroupNormBase.norm_arguments
begin_batch_norm = BatchNorm2dBase.begin_step

_LAYERS = {
    **dict.fromkeys([paddle.nn.BatchNorm1D, paddle.nn.BatchNorm2D, paddle.nn.BatchNorm3D], "batch_norm"),
    **dict.fromkeys([paddle.nn.GroupNorm, nn.GroupNorm, norms.GroupNorm], "group_norm"),
    **dict.fromkeys([paddle.nn.LayerNorm, nn.LayerNorm], "layer_norm"),
    **dict.fromkeys([paddle.nn.Conv1D, paddle.nn.Conv2D, paddle.nn.Conv3D], "conv"),
    **dict.fromkeys([paddle.nn.Silu, paddle.nn.Swish], "silu"),
    paddle.nn.Linear: "linear",
    paddle.nn.Dropout: "dropout",
    paddle.nn.ReLU: "relu",
    paddle.nn.ReLU6: "relu6",
    paddle.nn.LeakyReLU: "leaky_relu",
    paddle.nn.Hardswish: "hardswish",
    paddle.nn.GELU: "gelu",
    paddle.nn.CELU: "celu",
}
_FUNCTIONS = (F.relu, "relu"), (F.relu6, "relu6"), (F.silu, "silu"), (F.hardswish, "hardswish"), (F.gelu, "gelu")


def family(part: Any) -> str | None:
    """The kind of a layer's class or of a base of it, or of a function."""
    return next((_LAYERS[base] for base in type(part).__mro__ if base in _LAYERS), None) or kind(part)


def kind(part: Any) -> str | None:
    """None unless calling the part would do just what its kind says."""
    if not isinstance(part, paddle.nn.Layer):
        for function, function_name in _FUNCTIONS:
            if part is function:
                return function_name
        return None
    name = _LAYERS.get(type(part))
    if name is None or not is_plain(part):
        return None
    if name == "dropout" and (part.inplace or part.axis is not None or part.mode != "upscale_in_train"):
        return None
    if name == "gelu" and part._approximate not in (False, "none"):
        return "gelu_tanh"
    return name


def is_plain(layer: Any) -> bool:
    if not isinstance(layer, paddle.nn.Layer):
        return True
    return not layer._forward_pre_hooks and not layer._forward_post_hooks and "forward" not in layer.__dict__


def run(layer: Any, x: Any) -> Any:
    """to_static converts the control flow of a Sequential's layers, but does not look for them in lightop's code."""
    is_converting = not paddle.in_dynamic_mode() and in_to_static_mode()
    return (paddle.jit.dy2static.Call(layer) if is_converting else layer)(x)


def parameter(activation: Any) -> float:
    return float(activation._alpha if kind(activation) == "celu" else activation._negative_slope)


def row_norm_options(norm: Any) -> tuple[Sequence[int], float]:
    return norm._normalized_shape, norm._epsilon


def without_bias(linear: Any, x: Tensor) -> Tensor:
    return paddle.matmul(x, linear.weight)
