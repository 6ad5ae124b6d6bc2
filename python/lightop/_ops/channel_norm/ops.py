"""Group norm and batch norm, with an activation before or after: seven ops on one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM, ACTIVATIONS, activation_arguments
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE, channel_axis, scaled_and_shifted
from lightop._ops.row_norm.ops import layer_norm_formula

__all__ = ["bn_act", "bn_relu", "celu_gn", "gn_silu", "groupnorm"]


CHANNEL_AXIS = Attr("channel_axis", "int", 1)
CHANNELS_LAST = Attr("channels_last", "bool", False)
NUM_GROUPS = Attr("num_groups", "int")
ALPHA = Attr("alpha", "float", 1.0)
MOMENTUM = Attr("momentum", "float", 0.1)
UNBIASED = Attr("unbiased_running_var", "bool", True)

SAMPLES = Axes("samples")
X = Input("x", (SAMPLES, Axes("features", variadic=True)), differentiable=True)
CHANNELS = Axes("channels", derived=X.extent(CHANNEL_AXIS))
GROUPS = Axes("groups", derived=NUM_GROUPS)

RESIDUAL = Input("residual", X.shape, optional=True, differentiable=True)
WEIGHT = Input("weight", (CHANNELS,), optional=True, differentiable=True)
BIAS = Input("bias", (CHANNELS,), optional=True, differentiable=True)
RUNNING_MEAN, RUNNING_VAR = Input("running_mean", (CHANNELS,)), Input("running_var", (CHANNELS,))

Y = Output("y", X.shape, (OUT_DTYPE, X), differentiable=True, channels_last=CHANNELS_LAST)
# The mean, and the reciprocal of the deviation. A batch norm always makes them, because torch.compile cannot
# take an optional output from an op that updates an input.
GROUP_STATS = Output("stats", (SAMPLES, GROUPS, 2), ("float32",), produced_if=FOR_BACKWARD)
BATCH_STATS = Output("stats", (CHANNELS, 2), ("float32",))

LAYOUT = (CHANNEL_AXIS, CHANNELS_LAST)
LAYOUT_CHECKS = (
    Check(CHANNEL_AXIS.equals(1) | CHANNEL_AXIS.equals(-1), "channel_axis", "be 1 or -1", CHANNEL_AXIS),
    Check(CHANNEL_AXIS.equals(1) | CHANNELS_LAST.equals(False), "channel_axis", "be 1 for channels_last", CHANNEL_AXIS),
)
COMMON_CHECKS = (
    Check(X.rank >= 2, "x", "have at least 2 axes, for samples and channels", X.rank),
    *LAYOUT_CHECKS,
    EPS_IS_USABLE,
)
GROUP_CHECKS = (
    Check(NUM_GROUPS >= 1, "num_groups", "be at least 1", NUM_GROUPS),
    Check(
        (CHANNELS.extent % NUM_GROUPS).equals(0),
        "num_groups",
        ("divide the ", CHANNELS.extent, " channels"),
        NUM_GROUPS,
    ),
)
ALPHA_IS_USABLE = Check(ALPHA.is_finite() & ALPHA.differs_from(0), "alpha", "be finite and not zero", ALPHA)
TRAINING_CHECKS = (
    Check((MOMENTUM >= 0) & (MOMENTUM <= 1), "momentum", "be between 0 and 1", MOMENTUM),
    Check(
        X.elements.differs_from(CHANNELS.extent)
        | X.elements.equals(0)
        | UNBIASED.equals(False)
        | RUNNING_VAR.is_absent,
        "x",
        "have more than 1 value in each channel to give an unbiased variance",
        1,
    ),
)


def _group_norm(name: str, *, act: str = "identity", celu: bool = False) -> Op:
    attrs = (NUM_GROUPS, *((ALPHA,) if celu else ()), *LAYOUT)
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, WEIGHT, BIAS),
        outputs=(Y, GROUP_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, FOR_BACKWARD),
        checks=(*COMMON_CHECKS, *GROUP_CHECKS, *((ALPHA_IS_USABLE,) if celu else ())),
        switches={"act": ACTIVATIONS.index(act), "celu": celu},
        shardable=(SAMPLES,),
        backward=Backward(saves=(X, GROUP_STATS, WEIGHT, BIAS), attrs=attrs),
    )


def _batch_norm(name: str, *, training: bool, act: str | None) -> Op:
    attrs = (*(() if act else (ACT, ACT_PARAM)), *LAYOUT)
    running = [replace(tensor, optional=training, mutable=training) for tensor in (RUNNING_MEAN, RUNNING_VAR)]
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, *running, WEIGHT, BIAS, RESIDUAL),
        outputs=(replace(Y, dtype=(OUT_DTYPE, RESIDUAL, X)), BATCH_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, *((MOMENTUM, UNBIASED) if training else ())),
        checks=(*COMMON_CHECKS, *(() if act else ACT_CHECKS), *(TRAINING_CHECKS if training else ())),
        switches={"across_batch": True, "frozen": not training} | ({"act": ACTIVATIONS.index(act)} if act else {}),
        backward=Backward(saves=(X, BATCH_STATS, WEIGHT, BIAS, RESIDUAL), attrs=attrs),
    )


def _batch_norms(name: str, act: str | None = None) -> tuple[Op, Op]:
    """Evaluation is an op of its own, so that frameworks can see that it updates nothing."""
    evaluation = _batch_norm(f"{name}_eval", training=False, act=act)
    return replace(_batch_norm(name, training=True, act=act), evaluation=evaluation), evaluation


OPS = (
    _group_norm("groupnorm"),
    _group_norm("gn_silu", act="silu"),
    _group_norm("celu_gn", celu=True),
    *_batch_norms("bn_act"),
    *_batch_norms("bn_relu", "relu"),
)


def groupnorm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """Normalises each sample's groups of channels, then applies each channel's weight and bias.

    `data_format` is "NCHW" or "NHWC", with any number of spatial axes. A PyTorch `channels_last` tensor is
    "NCHW", and its result stays `channels_last`.
    """
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return backend.call(
        "groupnorm", x, weight, bias, num_groups, *_layout("groupnorm", x, data_format), eps, out_dtype
    )[0]


def gn_silu(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`silu(groupnorm(x))`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return backend.call("gn_silu", x, weight, bias, num_groups, *_layout("gn_silu", x, data_format), eps, out_dtype)[0]


def celu_gn(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    alpha: float = 1.0,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`groupnorm(celu(x, alpha))`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    return backend.call(
        "celu_gn", x, weight, bias, num_groups, alpha, *_layout("celu_gn", x, data_format), eps, out_dtype
    )[0]


def bn_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    act: str,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    act_param: float | None = None,
    unbiased_running_var: bool = True,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`act(batchnorm(x) + residual)`, in the residual's dtype if there is one.

    Training uses the batch's statistics and, unless they are None, updates the running ones in place;
    `momentum` weighs the new batch. `data_format` is as for `groupnorm`.
    """
    options = (*activation_arguments("bn_act", act, act_param), *_layout("bn_act", x, data_format), eps)
    out_dtype = backend_of(x).autocast_dtype(act, x, residual) if out_dtype is None else out_dtype
    tensors = x, running_mean, running_var, weight, bias, residual
    return _call_batch_norm(
        "bn_act", tensors, (*options, out_dtype), (momentum, unbiased_running_var) if training else None
    )


def bn_relu(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    residual: Tensor | None = None,
    unbiased_running_var: bool = True,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`relu(batchnorm(x) + residual)`. See `bn_act`."""
    out_dtype = backend_of(x).autocast_dtype("relu", x, residual) if out_dtype is None else out_dtype
    tensors, options = (x, running_mean, running_var, weight, bias, residual), _layout("bn_relu", x, data_format)
    return _call_batch_norm(
        "bn_relu", tensors, (*options, eps, out_dtype), (momentum, unbiased_running_var) if training else None
    )


def _layout(op: str, x: Tensor, data_format: str) -> tuple[int, bool]:
    axis = channel_axis(op, data_format)
    return axis, axis == 1 and backend_of(x).is_channels_last(x)


def _call_batch_norm(
    op: str, tensors: tuple[Tensor | None, ...], options: tuple[object, ...], update: tuple[float, bool] | None
) -> Tensor:
    backend = backend_of(tensors[0])
    for name, running in (("running_mean", tensors[1]), ("running_var", tensors[2])):
        if backend.wants_gradient(running):
            raise ValueError(f"lightop.{op}: {name} must not require a gradient, since it gets none")
    return (
        backend.call(f"{op}_eval", *tensors, *options)[0]
        if update is None
        else backend.call(op, *tensors, *options, *update)[0]
    )


def _with_channels_first(stock: Stock, norm: Callable[[Any], Any], x: Any, data_format: str) -> Any:
    if data_format == "NCHW":
        return norm(x)
    spatial = range(1, x.ndim - 1)
    y = norm(stock.permuted(stock.viewable(x), [0, x.ndim - 1, *spatial]))
    return stock.permuted(y, [0, *(axis + 1 for axis in spatial), 1]).contiguous()


def _per_channel(vector: Any, x: Any) -> Any:
    return None if vector is None else vector.reshape([-1, *[1] * (x.ndim - 2)])


def _group_norm_formula(
    stock: Stock, x: Any, num_groups: int, weight: Any, bias: Any, eps: float, data_format: str
) -> Any:
    def norm(x: Any) -> Any:
        if weight is not None and bias is not None and stock.offers("group_norm", x):
            return stock.group_norm(x, num_groups, weight, bias, eps)
        shape = backend_of(x).tracing.extents(x)
        groups = stock.viewable(x).reshape([shape[0], num_groups, math.prod(shape[1:]) // num_groups])
        y = layer_norm_formula(stock.composed, groups, None, None, eps).reshape(shape)
        return scaled_and_shifted(y, _per_channel(weight, x), _per_channel(bias, x))

    return _with_channels_first(stock, norm, x, data_format)


def _gn_silu_formula(stock: Stock, **arguments: Any) -> Any:
    return stock.functional.silu(_group_norm_formula(stock, **arguments))


def _celu_gn_formula(stock: Stock, x: Any, alpha: float, **others: Any) -> Any:
    return _group_norm_formula(stock, stock.functional.celu(x, alpha=alpha), **others)


def _batch_norm_formula(
    stock: Stock,
    x: Any,
    vectors: Sequence[Any],
    training: bool,
    momentum: float,
    eps: float,
    unbiased_running_var: bool,
) -> Any:
    running_mean, running_var, weight, bias = vectors
    count = math.prod([x.shape[0], *x.shape[2:]])
    correction = count / (count - 1) if count > 1 else 1.0
    is_usual = all(vector is not None and vector.dtype == weight.dtype for vector in (weight, *vectors))
    if is_usual and count > 1 and stock.offers("batch_norm", x):
        if not training or unbiased_running_var == stock.has_unbiased_running_var:
            return stock.batch_norm(x, vectors, training, momentum, eps)
        # Scaling the old variance down, and the new one up, scales only the batch's share of it.
        factor = correction if unbiased_running_var else 1 / correction
        variance = running_var / factor
        y = stock.batch_norm(x, (running_mean, variance, weight, bias), training, momentum, eps)
        stock.assign(running_var, variance * factor)
        return y

    if training:
        axes = [0, *range(2, x.ndim)]
        mean = x.mean(axes)
        variance = (x - _per_channel(mean, x)).square().mean(axes)
        new_variance = variance * correction if unbiased_running_var else variance
        for running, new in ((running_mean, mean), (running_var, new_variance)):
            if running is not None and count:
                stock.assign(running, stock.widened(running) * (1 - momentum) + stock.widened(new) * momentum)
    else:
        mean, variance = stock.cast(running_mean, x.dtype), stock.cast(running_var, x.dtype)
    y = (x - _per_channel(mean, x)) * _per_channel((variance + eps).rsqrt(), x)
    return scaled_and_shifted(y, _per_channel(weight, x), _per_channel(bias, x))


def _bn_act_formula(
    stock: Stock, x: Any, residual: Any, data_format: str, act: str = "relu", act_param: Any = None, **others: Any
) -> Any:
    vectors = [others.pop(name) for name in ("running_mean", "running_var", "weight", "bias")]
    y = _with_channels_first(stock, lambda x: _batch_norm_formula(stock, x, vectors, **others), x, data_format)
    _, parameter = activation_arguments("bn_act", act, act_param)
    return stock.activations[act](y if residual is None else y + residual, parameter)


def _groups(make: Maker, shape: Extents) -> Arguments:
    vectors = {name: make.normal(shape[1:2]) for name in ("weight", "bias")}
    return {"x": make.normal(shape), "num_groups": math.gcd(32, shape[1]), **vectors}


def _batch(make: Maker, shape: Extents, **options: Any) -> Arguments:
    vectors = {name: make.normal(shape[1:2], "float32") for name in ("weight", "bias")}
    mean, deviation = make.constant(shape[1:2], "float32"), make.constant(shape[1:2], "float32")
    running = {"running_mean": mean, "running_var": deviation.square() + 0.5}
    return {"x": make.normal(shape), **running, **vectors, "training": True, **options}


_example = functools.partial(Example, checked=(3, 64, 9, 8), ranks=(2, math.inf))
_GROUPS = _example(_groups, timed=(2, 640, 8, 8))
_bn_formula = functools.partial(Formula, results=("residual x",), updates=("running_mean", "running_var"))
FORMULAS = (
    Formula(groupnorm, _group_norm_formula, _GROUPS),
    Formula(gn_silu, _gn_silu_formula, _GROUPS),
    Formula(celu_gn, _celu_gn_formula, _GROUPS),
    _bn_formula(bn_act, _bn_act_formula, _example(functools.partial(_batch, act="silu"), timed=(4, 10, 128, 128))),
    _bn_formula(bn_relu, _bn_act_formula, _example(_batch, timed=(4, 10, 128, 128))),
)
