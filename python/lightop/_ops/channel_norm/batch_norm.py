"""Batch norm, with a residual and an activation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Backward, Check, Input, Op, Output
from lightop._core.expr import Known
from lightop._core.formula import Arguments, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM, Act, activation_arguments
from lightop._ops.common import EPS, OUT_DTYPE, scaled_and_shifted

from .common import (
    BIAS,
    CHANNELS,
    COMMON_CHECKS,
    LAYOUT,
    WEIGHT,
    X,
    Y,
    example,
    layout_arguments,
    per_channel,
    require_frozen,
    with_channels_first,
)

__all__ = ["bn_act", "bn_add_relu", "bn_relu"]

MOMENTUM = Attr("momentum", "float", 0.1)
UNBIASED = Attr("unbiased_running_var", "bool", True)

RESIDUAL = Input("residual", X.shape, optional=True, differentiable=True)
RUNNING_MEAN, RUNNING_VAR = Input("running_mean", (CHANNELS,)), Input("running_var", (CHANNELS,))
# The mean, and the reciprocal of the deviation. They are always made, because torch.compile cannot take an optional
# output from an op that updates an input.
BATCH_STATS = Output("stats", (CHANNELS, 2), ("float32",))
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


def running_statistics(saved: Known) -> Known:
    """Those that evaluation used, which training may have changed since."""
    mean, inverse_deviation = saved["stats"].unbind(1)
    return {"running_mean": mean, "running_var": inverse_deviation**-2, "eps": 0.0}


def _with_slopes_of_y(training: bool, saved: Known) -> Known:
    """A residual that puts every sum on the side of the ReLU's kink where it was."""
    return {**({} if training else running_statistics(saved)), "residual": (saved["y"].sign() - 0.5) * 1e30}


def _batch_norm(name: str, *, training: bool, act: str | None, keeps_y: bool) -> Op:
    attrs = (*(() if act else (ACT, ACT_PARAM)), *LAYOUT)
    running = [replace(tensor, optional=training, mutable=training) for tensor in (RUNNING_MEAN, RUNNING_VAR)]
    residual = replace(RESIDUAL, optional=not keeps_y)
    y = replace(Y, dtype=(OUT_DTYPE, residual, X))
    if keeps_y:
        backward = Backward((X, BATCH_STATS, WEIGHT, y), attrs, restores=functools.partial(_with_slopes_of_y, training))
    else:
        restores = None if training else running_statistics
        backward = Backward((X, BATCH_STATS, WEIGHT, BIAS, residual), attrs, restores=restores)
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, *running, WEIGHT, BIAS, residual),
        outputs=(y, BATCH_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, *((MOMENTUM, UNBIASED) if training else ())),
        checks=(*COMMON_CHECKS, *(() if act else ACT_CHECKS), *(TRAINING_CHECKS if training else ())),
        switches={"across_batch": True, "frozen": not training} | ({"act": Act[act]} if act else {}),
        backward=backward,
    )


def _batch_norms(name: str, act: str | None = None, keeps_y: bool = False) -> tuple[Op, Op]:
    """Evaluation is an op of its own, so that frameworks can see that it updates nothing."""
    evaluation = _batch_norm(f"{name}_eval", training=False, act=act, keeps_y=keeps_y)
    return replace(_batch_norm(name, training=True, act=act, keeps_y=keeps_y), evaluation=evaluation), evaluation


OPS = (*_batch_norms("bn_act"), *_batch_norms("bn_relu", "relu"), *_batch_norms("bn_add_relu", "relu", keeps_y=True))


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
    options = (*activation_arguments("bn_act", act, act_param), *layout_arguments("bn_act", x, data_format), eps)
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
    tensors, options = (
        (x, running_mean, running_var, weight, bias, residual),
        layout_arguments("bn_relu", x, data_format),
    )
    return _call_batch_norm(
        "bn_relu", tensors, (*options, eps, out_dtype), (momentum, unbiased_running_var) if training else None
    )


def bn_add_relu(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    unbiased_running_var: bool = True,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """As `bn_relu`, but backward keeps the result, as the framework's ReLU does, where that keeps the residual."""
    out_dtype = backend_of(x).autocast_dtype("relu", x, residual) if out_dtype is None else out_dtype
    tensors = x, running_mean, running_var, weight, bias, residual
    options = *layout_arguments("bn_add_relu", x, data_format), eps, out_dtype
    return _call_batch_norm("bn_add_relu", tensors, options, (momentum, unbiased_running_var) if training else None)


def _call_batch_norm(
    op: str, tensors: tuple[Tensor | None, ...], options: tuple[object, ...], update: tuple[float, bool] | None
) -> Tensor:
    backend = backend_of(tensors[0])
    require_frozen(op, tensors[0], running_mean=tensors[1], running_var=tensors[2])
    return (
        backend.call(f"{op}_eval", *tensors, *options)[0]
        if update is None
        else backend.call(op, *tensors, *options, *update)[0]
    )


def batch_norm_formula(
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
    correction = count / (count - 1) if training and count > 1 else 1.0
    is_usual = all(vector is not None and vector.dtype == weight.dtype for vector in (weight, *vectors))
    if is_usual and (not training or count > 1) and stock.offers("batch_norm", x):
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
        variance = (x - per_channel(mean, x)).square().mean(axes)
        new_variance = variance * correction if unbiased_running_var else variance
        for running, new in ((running_mean, mean), (running_var, new_variance)):
            if running is not None and count:
                stock.assign(running, stock.widened(running) * (1 - momentum) + stock.widened(new) * momentum)
    else:
        mean, variance = stock.cast(running_mean, x.dtype), stock.cast(running_var, x.dtype)
    y = (x - per_channel(mean, x)) * per_channel((variance + eps).rsqrt(), x)
    return scaled_and_shifted(y, per_channel(weight, x), per_channel(bias, x))


def _bn_act_formula(
    stock: Stock, x: Any, residual: Any, data_format: str, act: str = "relu", act_param: Any = None, **others: Any
) -> Any:
    vectors = [others.pop(name) for name in ("running_mean", "running_var", "weight", "bias")]
    y = with_channels_first(stock, lambda x: batch_norm_formula(stock, x, vectors, **others), x, data_format)
    _, parameter = activation_arguments("bn_act", act, act_param)
    return stock.activations[act](y if residual is None else y + residual, parameter)


def _batch(make: Maker, shape: Extents, **options: Any) -> Arguments:
    vectors = {name: make.normal(shape[1:2], "float32") for name in ("weight", "bias")}
    mean, deviation = make.constant(shape[1:2], "float32"), make.constant(shape[1:2], "float32")
    running = {"running_mean": mean, "running_var": deviation.square() + 0.5}
    return {"x": make.normal(shape), **running, **vectors, "training": True, **options}


_bn_formula = functools.partial(Formula, results=("residual x",), updates=("running_mean", "running_var"))
FORMULAS = (
    _bn_formula(bn_act, _bn_act_formula, example(functools.partial(_batch, act="silu"), timed=(4, 10, 128, 128))),
    _bn_formula(bn_relu, _bn_act_formula, example(_batch, timed=(4, 10, 128, 128))),
    _bn_formula(
        bn_add_relu,
        _bn_act_formula,
        example(lambda make, shape: _batch(make, shape, residual=make.normal(shape)), timed=(4, 10, 128, 128)),
    ),
)
OP_FORMULAS = {
    each.name + suffix: functools.partial(each.of_op, training=training)
    for each in FORMULAS
    for suffix, training in (("", True), ("_eval", False))
}
