"""What follows a convolution and needs no statistics of the batch: its bias, or a frozen batch norm."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Axes, Backward, Check, Input, Op, Output
from lightop._core.expr import Known, Term
from lightop._core.formula import Arguments, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM, Act, activation_arguments
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE, scaled_and_shifted

from .batch_norm import RESIDUAL
from .common import FEATURES, LAYOUT, LAYOUT_CHECKS, SAMPLES, X, Y, example, layout_arguments, require_frozen

__all__ = ["channel_affine_relu", "channel_bias_act"]

# Not from x, which a ReLU's gradient op lacks.
_CHANNEL_COUNT = Term(
    "(features.count < 1 ? LIGHTOP_UNKNOWN : features.extents[channel_axis == 1 ? 0 : features.count - 1])",
    ("features", "channel_axis"),
    lambda known: known["features"][0 if known["channel_axis"] == 1 else -1],
)
CHANNELS = Axes("channels", derived=_CHANNEL_COUNT)
BIAS = Input("bias", (CHANNELS,), optional=True, differentiable=True)
MEAN, VARIANCE, WEIGHT = (Input(name, (CHANNELS,), optional=True) for name in ("running_mean", "running_var", "weight"))
RECTIFIED = replace(Y, dtype=(OUT_DTYPE, RESIDUAL, X))
STATS = Output("stats", (CHANNELS, 2), ("float32",), produced_if=FOR_BACKWARD)

_HAS_CHANNELS = Check(FEATURES.count >= 1, "x", "have at least 2 axes, for samples and channels", FEATURES.count + 1)
_FROZEN = {"across_batch": True, "frozen": True}


def _from_result(saved: Known) -> Known:
    return {"running_var": saved["stats"][:, 1] ** -2, "eps": 0.0, "residual": saved["y"]}


OPS = (
    Op(
        name="channel_bias_act",
        kernel="channel_norm",
        inputs=(X, BIAS),
        outputs=(Y,),
        attrs=(ACT, ACT_PARAM, *LAYOUT, OUT_DTYPE),
        checks=(_HAS_CHANNELS, *LAYOUT_CHECKS, *ACT_CHECKS),
        switches=_FROZEN,
        shardable=(SAMPLES,),
        backward=Backward(saves=(X, BIAS), attrs=(ACT, ACT_PARAM, *LAYOUT)),
    ),
    Op(
        name="channel_affine_relu",
        kernel="channel_norm",
        inputs=(X, BIAS, RESIDUAL, WEIGHT, MEAN, VARIANCE),
        outputs=(RECTIFIED, STATS),
        attrs=(*LAYOUT, EPS, OUT_DTYPE, FOR_BACKWARD),
        checks=(_HAS_CHANNELS, *LAYOUT_CHECKS, EPS_IS_USABLE),
        switches=_FROZEN | {"act": Act.relu},
        backward=Backward(saves=(RECTIFIED, STATS, WEIGHT), attrs=LAYOUT, restores=_from_result),
    ),
)


def channel_bias_act(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    act: str,
    act_param: float | None = None,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`act(x + bias)`, with a bias for each channel. `act` and `data_format` are as for `bn_act`."""
    backend, name = backend_of(x), "channel_bias_act"
    out_dtype = backend.autocast_dtype(act, x, bias) if out_dtype is None else out_dtype
    options = *activation_arguments(name, act, act_param), *layout_arguments(name, x, data_format)
    return backend.call(name, x, bias, *options, out_dtype)[0]


def channel_affine_relu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`relu((x - running_mean) / sqrt(running_var + eps) * weight + bias + residual)`, less whatever is None.

    That is a convolution's bias, or a frozen batch norm: the weight and the statistics get no gradient. Backward keeps
    only the result, as the framework's ReLU does. It has the residual's dtype if there is one.
    """
    backend, name = backend_of(x), "channel_affine_relu"
    require_frozen(name, x, weight=weight, running_mean=running_mean, running_var=running_var)
    tensors = x, bias, residual, weight, running_mean, running_var
    out_dtype = backend.autocast_dtype("relu", *tensors) if out_dtype is None else out_dtype
    return backend.call(name, *tensors, *layout_arguments(name, x, data_format), eps, out_dtype)[0]


def _formula(
    stock: Stock,
    x: Any,
    bias: Any,
    data_format: str,
    act: str = "relu",
    act_param: float | None = None,
    residual: Any = None,
    weight: Any = None,
    running_mean: Any = None,
    running_var: Any = None,
    eps: float = 0.0,
) -> Any:
    def along_channels(vector: Any) -> Any:
        return vector if vector is None or data_format == "NHWC" else vector.reshape([-1, *[1] * (x.ndim - 2)])

    y = x if running_mean is None else x - along_channels(running_mean)
    y = y if running_var is None else y * along_channels((running_var + eps).rsqrt())
    y = scaled_and_shifted(y, along_channels(weight), along_channels(bias))
    _, parameter = activation_arguments("channel_bias_act", act, act_param)
    return stock.activations[act](y if residual is None else y + residual, parameter)


def _biased(make: Maker, shape: Extents, **options: Any) -> Arguments:
    return {"x": make.normal(shape), "bias": make.normal(shape[1:2]), **options}


def _frozen(make: Maker, shape: Extents) -> Arguments:
    vectors = {name: make.constant(shape[1:2]) for name in ("weight", "running_mean")}
    variance = make.stock.cast(make.constant(shape[1:2], "float32").square() + 0.5, make.dtype)
    return _biased(make, shape, residual=make.normal(shape), running_var=variance, **vectors)


_TIMED = (16, 128, 56, 56)
FORMULAS = (
    Formula(channel_bias_act, _formula, example(lambda *given: _biased(*given, act="gelu"), timed=_TIMED)),
    Formula(channel_affine_relu, _formula, example(_frozen, timed=_TIMED), results=("residual x",)),
)
