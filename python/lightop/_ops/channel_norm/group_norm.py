"""Group norm, with an activation before or after."""

from __future__ import annotations

import math
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Op, Output
from lightop._core.formula import Arguments, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM, Act, activation_arguments
from lightop._ops.common import EPS, OUT_DTYPE, scaled_and_shifted
from lightop._ops.row_norm.layer_norm import layer_norm_formula

from .common import (
    BIAS,
    CHANNELS,
    COMMON_CHECKS,
    LAYOUT,
    SAMPLES,
    WEIGHT,
    X,
    Y,
    example,
    layout_arguments,
    per_channel,
    with_channels_first,
)

__all__ = ["celu_gn", "gn_act", "gn_silu", "groupnorm"]

NUM_GROUPS = Attr("num_groups", "int")
ALPHA = Attr("alpha", "float", 1.0)
GROUPS = Axes("groups", derived=NUM_GROUPS)
# The mean, and the reciprocal of the deviation.
GROUP_STATS = Output("stats", (SAMPLES, GROUPS, 2), ("float32",), produced_if=FOR_BACKWARD)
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


def _group_norm(name: str, *, act: str | None = "identity", celu: bool = False) -> Op:
    """Without `act`, the call chooses it."""
    attrs = (NUM_GROUPS, *((ALPHA,) if celu else ()), *(() if act else (ACT, ACT_PARAM)), *LAYOUT)
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, WEIGHT, BIAS),
        outputs=(Y, GROUP_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, FOR_BACKWARD),
        checks=(*COMMON_CHECKS, *GROUP_CHECKS, *((ALPHA_IS_USABLE,) if celu else ()), *(() if act else ACT_CHECKS)),
        switches=({"act": Act[act]} if act else {}) | {"celu": celu},
        shardable=(SAMPLES,),
        backward=Backward(saves=(X, GROUP_STATS, WEIGHT, BIAS), attrs=attrs),
    )


OPS = (
    _group_norm("groupnorm"),
    _group_norm("gn_silu", act="silu"),
    _group_norm("celu_gn", celu=True),
    _group_norm("gn_act", act=None),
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
        "groupnorm", x, weight, bias, num_groups, *layout_arguments("groupnorm", x, data_format), eps, out_dtype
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
    return backend.call(
        "gn_silu", x, weight, bias, num_groups, *layout_arguments("gn_silu", x, data_format), eps, out_dtype
    )[0]


def gn_act(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    act: str,
    act_param: float | None = None,
    eps: float = 1e-5,
    data_format: str = "NCHW",
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`act(groupnorm(x))`. `act` is as for `bn_act`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("group_norm", x) if out_dtype is None else out_dtype
    options = *activation_arguments("gn_act", act, act_param), *layout_arguments("gn_act", x, data_format)
    return backend.call("gn_act", x, weight, bias, num_groups, *options, eps, out_dtype)[0]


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
        "celu_gn", x, weight, bias, num_groups, alpha, *layout_arguments("celu_gn", x, data_format), eps, out_dtype
    )[0]


def _group_norm_formula(
    stock: Stock, x: Any, num_groups: int, weight: Any, bias: Any, eps: float, data_format: str
) -> Any:
    def norm(x: Any) -> Any:
        if weight is not None and bias is not None and stock.offers("group_norm", x):
            return stock.group_norm(x, num_groups, weight, bias, eps)
        shape = backend_of(x).tracing.extents(x)
        groups = stock.viewable(x).reshape([shape[0], num_groups, math.prod(shape[1:]) // num_groups])
        y = layer_norm_formula(stock.composed, groups, None, None, eps).reshape(shape)
        return scaled_and_shifted(y, per_channel(weight, x), per_channel(bias, x))

    return with_channels_first(stock, norm, x, data_format)


def _gn_silu_formula(stock: Stock, **arguments: Any) -> Any:
    return stock.functional.silu(_group_norm_formula(stock, **arguments))


def _gn_act_formula(stock: Stock, act: str, act_param: float | None, **others: Any) -> Any:
    _, parameter = activation_arguments("gn_act", act, act_param)
    return stock.activations[act](_group_norm_formula(stock, **others), parameter)


def _celu_gn_formula(stock: Stock, x: Any, alpha: float, **others: Any) -> Any:
    return _group_norm_formula(stock, stock.functional.celu(x, alpha=alpha), **others)


def _groups(make: Maker, shape: Extents) -> Arguments:
    vectors = {name: make.normal(shape[1:2]) for name in ("weight", "bias")}
    return {"x": make.normal(shape), "num_groups": math.gcd(32, shape[1]), **vectors}


_GROUPS = example(_groups, timed=(2, 640, 8, 8))
FORMULAS = (
    Formula(groupnorm, _group_norm_formula, _GROUPS),
    Formula(gn_silu, _gn_silu_formula, _GROUPS),
    Formula(gn_act, _gn_act_formula, example(lambda *given: _groups(*given) | {"act": "gelu"}, timed=_GROUPS.timed)),
    Formula(celu_gn, _celu_gn_formula, _GROUPS),
)
