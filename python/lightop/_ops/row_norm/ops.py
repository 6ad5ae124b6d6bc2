"""Layer norm and RMS norm over the last axis, with their fused forms: nine ops on one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Backward, Check, Input, Op, Output
from lightop._core.formula import Example, Formula, normals
from lightop._core.stock import Stock
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE, ROWS, TOKEN_ROWS, WIDTH, WINDOW_ROWS, scaled_and_shifted
from lightop._ops.dropout import (
    FIXED_SEED,
    P_IS_A_PROBABILITY,
    SCALE_BY_KEEP,
    SEED,
    P,
    dropped,
    dropped_samples,
    mask_arguments,
)

__all__ = [
    "layernorm",
    "ln_add_dropout",
    "ln_add_dropout_bias",
    "ln_dropout",
    "ln_droppath",
    "rmsnorm",
    "rn_add_dropout",
    "rn_add_dropout_bias",
    "rn_dropout",
]


X = Input("x", (ROWS, WIDTH), differentiable=True)
RESIDUAL = Input("residual", (ROWS, WIDTH), differentiable=True)
INPUT_BIAS = Input("input_bias", (WIDTH,), differentiable=True)
WEIGHT = Input("weight", (WIDTH,), optional=True, differentiable=True)
BIAS = Input("bias", (WIDTH,), optional=True, differentiable=True)

RETURN_SUM = Attr("return_sum", "bool", False)

Y = Output("y", (ROWS, WIDTH), (OUT_DTYPE, X), differentiable=True)
SUM = Output("sum", (ROWS, WIDTH), (RESIDUAL,), produced_if=RETURN_SUM | FOR_BACKWARD, differentiable=RETURN_SUM)
# Each row's mean, zero for RMS norms, and the reciprocal of its deviation.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

X_HAS_SAMPLES = Check(X.rank >= 2, "x", "have at least 2 axes, the first for samples", X.rank)


def _row_norm(
    name: str, *, centered: bool, dropout: bool = False, droppath: bool = False, adds: tuple[Input, ...] = ()
) -> Op:
    random = dropout or droppath
    seed = (SEED,) if random else ()
    mask_attrs = ((P, FIXED_SEED) if random else ()) + ((SCALE_BY_KEEP,) if droppath else ())
    return Op(
        name=name,
        kernel="row_norm",
        inputs=(X, *adds, WEIGHT, *((BIAS,) if centered else ()), *seed),
        outputs=(Y, SUM, STATS) if adds else (Y, STATS),
        attrs=(*mask_attrs, EPS, OUT_DTYPE, *((RETURN_SUM,) if adds else ()), FOR_BACKWARD),
        checks=(
            EPS_IS_USABLE,
            *((P_IS_A_PROBABILITY,) if random else ()),
            *((X_HAS_SAMPLES,) if droppath else ()),
        ),
        switches={"centered": centered, "droppath": droppath},
        shardable=(ROWS,),
        # One activation is kept: the sum, or else x, from which backward makes dropout(x) again.
        backward=Backward(saves=(SUM if adds else X, STATS, WEIGHT, *seed), attrs=mask_attrs),
    )


OPS = (
    _row_norm("layernorm", centered=True),
    _row_norm("ln_dropout", centered=True, dropout=True),
    _row_norm("ln_add_dropout", centered=True, dropout=True, adds=(RESIDUAL,)),
    _row_norm("ln_add_dropout_bias", centered=True, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
    _row_norm("ln_droppath", centered=True, droppath=True),
    _row_norm("rmsnorm", centered=False),
    _row_norm("rn_dropout", centered=False, dropout=True),
    _row_norm("rn_add_dropout", centered=False, dropout=True, adds=(RESIDUAL,)),
    _row_norm("rn_add_dropout_bias", centered=False, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
)


def layernorm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    The result has `out_dtype`, else the dtype that autocast gives the framework's own norm, else x's.
    """
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    return backend.call("layernorm", x, weight, bias, eps, out_dtype)[0]


def ln_dropout(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`layernorm(dropout(x))`.

    `p` is the drop probability. An integer `seed` gives one mask on every framework and device; without
    it the mask follows the framework's generator.
    """
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("ln_dropout", x, p, training, seed)
    return backend.call("ln_dropout", x, weight, bias, *mask, eps, out_dtype)[0]


def ln_add_dropout(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layernorm(dropout(x) + residual)`.

    With `return_sum` the result is `(normalised, sum)`. The sum has the residual's dtype.
    """
    mask = mask_arguments("ln_add_dropout", x, p, training, seed)
    return _add_norm("ln_add_dropout", "layer_norm", (x, residual), (weight, bias, *mask, eps), out_dtype, return_sum)


def ln_add_dropout_bias(
    x: Tensor,
    residual: Tensor,
    input_bias: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layernorm(dropout(x + input_bias) + residual)`. See `ln_add_dropout`."""
    mask = mask_arguments("ln_add_dropout_bias", x, p, training, seed)
    return _add_norm(
        "ln_add_dropout_bias",
        "layer_norm",
        (x, residual, input_bias),
        (weight, bias, *mask, eps),
        out_dtype,
        return_sum,
    )


def ln_droppath(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    scale_by_keep: bool = True,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`droppath(layernorm(x))`, which zeroes whole samples along axis 0 with probability `p`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("ln_droppath", x, p, training, seed)
    return backend.call("ln_droppath", x, weight, bias, *mask, scale_by_keep, eps, out_dtype)[0]


def rmsnorm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis. Dtypes are as for `layernorm`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    return backend.call("rmsnorm", x, weight, eps, out_dtype)[0]


def rn_dropout(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`rmsnorm(dropout(x))`. See `ln_dropout`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("rn_dropout", x, p, training, seed)
    return backend.call("rn_dropout", x, weight, *mask, eps, out_dtype)[0]


def rn_add_dropout(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rmsnorm(dropout(x) + residual)`. See `ln_add_dropout`."""
    mask = mask_arguments("rn_add_dropout", x, p, training, seed)
    return _add_norm("rn_add_dropout", "rms_norm", (x, residual), (weight, *mask, eps), out_dtype, return_sum)


def rn_add_dropout_bias(
    x: Tensor,
    residual: Tensor,
    input_bias: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rmsnorm(dropout(x + input_bias) + residual)`. See `ln_add_dropout`."""
    mask = mask_arguments("rn_add_dropout_bias", x, p, training, seed)
    return _add_norm(
        "rn_add_dropout_bias", "rms_norm", (x, residual, input_bias), (weight, *mask, eps), out_dtype, return_sum
    )


def _add_norm(
    op: str,
    norm: str,
    addends: tuple[Tensor, ...],
    other_arguments: tuple[object, ...],
    out_dtype: Dtype | None,
    return_sum: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    backend = backend_of(addends[0])
    sum_dtype = backend.autocast_dtype("add", *addends)
    if sum_dtype is not None:
        x, residual, *input_bias = addends
        addends = (x, backend.cast(residual, sum_dtype), *input_bias)
        out_dtype = backend.autocast_dtype(norm, addends[1]) if out_dtype is None else out_dtype
    y, total, _ = backend.call(op, *addends, *other_arguments, out_dtype, return_sum)
    return (y, total) if return_sum else y


def rms_norm_formula(stock: Stock, x: Any, weight: Any, eps: float) -> Any:
    if stock.offers("rms_norm", x):
        return stock.rms_norm(x, weight, eps)
    return scaled_and_shifted(x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt(), weight, None)


def layer_norm_formula(stock: Stock, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    if stock.offers("layer_norm", x) and eps <= stock.largest_layer_norm_eps:
        return stock.layer_norm(x, weight, bias, eps)
    return scaled_and_shifted(rms_norm_formula(stock.composed, x - x.mean(-1, keepdim=True), None, eps), weight, bias)


def _after_dropout(norm: Callable[..., Any]) -> Callable[..., Any]:
    def formula(
        stock: Stock,
        x: Any,
        p: float,
        training: bool,
        seed: int | None,
        residual: Any = None,
        input_bias: Any = None,
        return_sum: bool = False,
        **others: Any,
    ) -> Any:
        total = dropped(stock, x if input_bias is None else x + input_bias, p, training, seed)
        total = total if residual is None else total + residual
        y = norm(stock, total, **others)
        return (y, total) if return_sum else y

    return formula


def _ln_droppath_formula(stock: Stock, x: Any, weight: Any, bias: Any, eps: float, **mask: Any) -> Any:
    return dropped_samples(stock, layer_norm_formula(stock, x, weight, bias, eps), **mask)


_ln, _rn, _WITH_SUM = _after_dropout(layer_norm_formula), _after_dropout(rms_norm_formula), ("x", "residual")
_ln_example = functools.partial(Example, checked=(24, 3, 776), timed=TOKEN_ROWS)
_rn_example = functools.partial(_ln_example, often_composed=("rms_norm",))
FORMULAS = (
    Formula(layernorm, layer_norm_formula, _ln_example(normals("x", "weight bias"))),
    Formula(ln_dropout, _ln, _ln_example(normals("x", "weight bias"))),
    Formula(ln_add_dropout, _ln, _ln_example(normals("x residual", "weight bias")), results=_WITH_SUM),
    Formula(ln_add_dropout_bias, _ln, _ln_example(normals("x residual", "input_bias weight bias")), results=_WITH_SUM),
    Formula(ln_droppath, _ln_droppath_formula, _ln_example(normals("x", "weight bias"), timed=WINDOW_ROWS)),
    Formula(rmsnorm, rms_norm_formula, _rn_example(normals("x", "weight"))),
    Formula(rn_dropout, _rn, _rn_example(normals("x", "weight"))),
    Formula(rn_add_dropout, _rn, _rn_example(normals("x residual", "weight")), results=_WITH_SUM),
    Formula(rn_add_dropout_bias, _rn, _rn_example(normals("x residual", "input_bias weight")), results=_WITH_SUM),
)
