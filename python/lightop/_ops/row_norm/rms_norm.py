"""RMS norm, with its fused forms."""

from __future__ import annotations

import functools
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.formula import Formula, normals
from lightop._core.stock import Stock
from lightop._ops.common import scaled_and_shifted
from lightop._ops.dropout import mask_arguments

from .common import INPUT_BIAS, RESIDUAL, WITH_SUM, add_and_normalise, after_dropout, declared, example

__all__ = ["rmsnorm", "rn_add_dropout", "rn_add_dropout_bias", "rn_dropout"]


OPS = (
    declared("rmsnorm", centered=False),
    declared("rn_dropout", centered=False, dropout=True),
    declared("rn_add_dropout", centered=False, dropout=True, adds=(RESIDUAL,)),
    declared("rn_add_dropout_bias", centered=False, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
)


def rmsnorm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + weight_offset)`, over the last axis.

    The offset is added in float32, and only if there is a weight. Gemma's is 1. Dtypes are as for `layernorm`.
    """
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    return backend.call("rmsnorm", x, weight, eps, out_dtype, weight_offset)[0]


def rn_dropout(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`rmsnorm(dropout(x))`. See `ln_dropout`."""
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("rn_dropout", x, p, training, seed)
    return backend.call("rn_dropout", x, weight, *mask, eps, out_dtype, weight_offset)[0]


def rn_add_dropout(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rmsnorm(dropout(x) + residual)`. See `ln_add_dropout`."""
    mask = mask_arguments("rn_add_dropout", x, p, training, seed)
    return add_and_normalise(
        "rn_add_dropout", "rms_norm", (x, residual), (weight, *mask, eps), out_dtype, return_sum, weight_offset
    )


def rn_add_dropout_bias(
    x: Tensor,
    residual: Tensor,
    input_bias: Tensor,
    weight: Tensor | None = None,
    *,
    p: float,
    training: bool = True,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    return_sum: bool = False,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rmsnorm(dropout(x + input_bias) + residual)`. See `ln_add_dropout`."""
    mask = mask_arguments("rn_add_dropout_bias", x, p, training, seed)
    return add_and_normalise(
        "rn_add_dropout_bias",
        "rms_norm",
        (x, residual, input_bias),
        (weight, *mask, eps),
        out_dtype,
        return_sum,
        weight_offset,
    )


def rms_norm_formula(stock: Stock, x: Any, weight: Any, eps: float, weight_offset: float = 0.0) -> Any:
    if weight is not None and weight_offset != 0:  # 16 bits would round a small weight away
        y = rms_norm_formula(stock, stock.widened(x), stock.widened(weight) + weight_offset, eps)
        return stock.cast(y, x.dtype)
    if stock.offers("rms_norm", x):
        return stock.rms_norm(x, weight, eps)
    return scaled_and_shifted(x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt(), weight, None)


_rn = after_dropout(rms_norm_formula)
_rn_example = functools.partial(example, often_composed=("rms_norm",))
FORMULAS = (
    Formula(rmsnorm, rms_norm_formula, _rn_example(normals("x", "weight"))),
    Formula(rn_dropout, _rn, _rn_example(normals("x", "weight"))),
    Formula(rn_add_dropout, _rn, _rn_example(normals("x residual", "weight")), results=WITH_SUM),
    Formula(rn_add_dropout_bias, _rn, _rn_example(normals("x residual", "input_bias weight")), results=WITH_SUM),
)
