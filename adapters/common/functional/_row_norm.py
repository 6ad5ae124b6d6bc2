"""Layer norm and RMS norm over the last axis, with their fused forms."""

from __future__ import annotations

from .._backend import Dtype, Tensor, autocast_dtype, call, cast
from ._dropout import mask_arguments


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
    out_dtype = autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    return call("layernorm", x, weight, bias, eps, out_dtype)[0]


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
    out_dtype = autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("ln_dropout", x, p, training, seed)
    return call("ln_dropout", x, weight, bias, *mask, eps, out_dtype)[0]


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
    out_dtype = autocast_dtype("layer_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("ln_droppath", x, p, training, seed)
    return call("ln_droppath", x, weight, bias, *mask, scale_by_keep, eps, out_dtype)[0]


def rmsnorm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axis. Dtypes are as for `layernorm`."""
    out_dtype = autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    return call("rmsnorm", x, weight, eps, out_dtype)[0]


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
    out_dtype = autocast_dtype("rms_norm", x) if out_dtype is None else out_dtype
    mask = mask_arguments("rn_dropout", x, p, training, seed)
    return call("rn_dropout", x, weight, *mask, eps, out_dtype)[0]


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
    sum_dtype = autocast_dtype("add", *addends)
    if sum_dtype is not None:
        x, residual, *input_bias = addends
        addends = (x, cast(residual, sum_dtype), *input_bias)
        out_dtype = autocast_dtype(norm, addends[1]) if out_dtype is None else out_dtype
    y, total, _ = call(op, *addends, *other_arguments, out_dtype, return_sum)
    return (y, total) if return_sum else y
