"""Softmax on any axis, and over attention scores."""

from __future__ import annotations

from .._backend import Dtype, Tensor, autocast_dtype, call
from ._dropout import mask_arguments


def softmax(x: Tensor, dim: int = -1, *, out_dtype: Dtype | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`.

    The result has `out_dtype`, else the dtype that autocast gives the framework's own softmax, else x's.
    """
    return call("softmax", x, dim, autocast_dtype("softmax", x) if out_dtype is None else out_dtype)[0]


def log_softmax(x: Tensor, dim: int = -1, *, out_dtype: Dtype | None = None) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`. Dtypes are as for `softmax`."""
    return call("log_softmax", x, dim, autocast_dtype("log_softmax", x) if out_dtype is None else out_dtype)[0]


def scale_mask_softmax_dropout(
    x: Tensor,
    masked_out: Tensor | None = None,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    causal: bool = False,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`dropout(softmax(x * scale + bias))` over the kept keys, which lie along the last axis.

    `masked_out` is boolean, and True hides a key. It and `bias` broadcast to x's shape. `causal` lines the
    last query up with the last key. A row with no kept key is zeros.
    """
    out_dtype = autocast_dtype("softmax", x, bias) if out_dtype is None else out_dtype
    mask = mask_arguments("scale_mask_softmax_dropout", x, p, training, seed)
    return softmax_of_scores(x, masked_out, bias, mask, scale, causal, out_dtype)


def softmax_of_scores(
    x: Tensor,
    masked_out: Tensor | None,
    bias: Tensor | None,
    mask: tuple[Tensor | None, float, int],
    scale: float,
    causal: bool,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`mask` is as `mask_arguments` gives it. Without dropout, another op keeps less for backward."""
    _, p, _ = mask
    if p == 0:
        return call("scale_mask_softmax_dropout_eval", x, masked_out, bias, scale, causal, out_dtype)[0]
    return call("scale_mask_softmax_dropout", x, masked_out, bias, *mask, scale, causal, out_dtype)[0]
