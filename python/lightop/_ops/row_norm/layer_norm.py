"""Layer norm, with its fused forms."""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.formula import Formula, normals
from lightop._core.stock import Stock
from lightop._ops.common import WINDOW_ROWS, scaled_and_shifted
from lightop._ops.dropout import dropped_samples, mask_arguments

from .common import INPUT_BIAS, RESIDUAL, WITH_SUM, add_and_normalise, after_dropout, declared, example
from .rms_norm import rms_norm_formula

__all__ = ["layernorm", "ln_add_dropout", "ln_add_dropout_bias", "ln_dropout", "ln_droppath"]


OPS = (
    declared("layernorm", centered=True),
    declared("ln_dropout", centered=True, dropout=True),
    declared("ln_add_dropout", centered=True, dropout=True, adds=(RESIDUAL,)),
    declared("ln_add_dropout_bias", centered=True, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
    declared("ln_droppath", centered=True, droppath=True),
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
    return add_and_normalise(
        "ln_add_dropout", "layer_norm", (x, residual), (weight, bias, *mask, eps), out_dtype, return_sum
    )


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
    return add_and_normalise(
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


def layer_norm_formula(stock: Stock, x: Any, weight: Any, bias: Any, eps: float) -> Any:
    if stock.offers("layer_norm", x) and eps <= stock.largest_layer_norm_eps:
        return stock.layer_norm(x, weight, bias, eps)
    return scaled_and_shifted(rms_norm_formula(stock.composed, x - x.mean(-1, keepdim=True), None, eps), weight, bias)


def _ln_droppath_formula(stock: Stock, x: Any, weight: Any, bias: Any, eps: float, **mask: Any) -> Any:
    return dropped_samples(stock, layer_norm_formula(stock, x, weight, bias, eps), **mask)


_ln = after_dropout(layer_norm_formula)
FORMULAS = (
    Formula(layernorm, layer_norm_formula, example(normals("x", "weight bias"))),
    Formula(ln_dropout, _ln, example(normals("x", "weight bias"))),
    Formula(ln_add_dropout, _ln, example(normals("x residual", "weight bias")), results=WITH_SUM),
    Formula(ln_add_dropout_bias, _ln, example(normals("x residual", "input_bias weight bias")), results=WITH_SUM),
    Formula(ln_droppath, _ln_droppath_formula, example(normals("x", "weight bias"), timed=WINDOW_ROWS)),
)
