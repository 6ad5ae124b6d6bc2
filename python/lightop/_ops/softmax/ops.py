"""Softmax on any axis, and over attention scores with a scale, a mask, a bias and dropout."""

from __future__ import annotations

import math
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker, normals
from lightop._core.stock import Stock
from lightop._ops.common import ALL, OUT_DTYPE, ROWS, WIDTH
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P, dropped, mask_arguments

__all__ = ["log_softmax", "scale_mask_softmax_dropout", "softmax"]


DIM = Attr("dim", "int", -1)
SCALE = Attr("scale", "float", 1.0)
CAUSAL = Attr("causal", "bool", False)

SCORES = Input("x", (ROWS, WIDTH), differentiable=True)
MASKED_OUT = Input("masked_out", (Axes("mask_axes", True),), ("bool",), optional=True, broadcasts_to=SCORES.shape)
BIAS = Input("bias", (Axes("bias_axes", True),), optional=True, differentiable=True, broadcasts_to=SCORES.shape)
PROBABILITIES = Output("y", SCORES.shape, (OUT_DTYPE, SCORES), differentiable=True)
# Each row's largest logit, and the reciprocal of the sum of its exponentials about that.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

SCALE_IS_FINITE = Check(SCALE.is_finite(), "scale", "be finite", SCALE)
CAUSAL_HAS_QUERIES = Check(
    CAUSAL.equals(False) | (SCORES.rank >= 2), "x", "have at least 2 axes, queries and keys, when causal", SCORES.rank
)


def _plain(name: str, *, logarithm: bool) -> Op:
    x = Input("x", (ALL,), differentiable=True)
    y = Output("y", x.shape, (OUT_DTYPE, x), differentiable=True)
    # As in the frameworks, a scalar counts as having one axis.
    in_range = ((ALL.count * -1 <= DIM) & (ALL.count > DIM)) | ((DIM >= -1) & (DIM <= 0))
    return Op(
        name=name,
        kernel="softmax",
        inputs=(x,),
        outputs=(y,),
        attrs=(DIM, OUT_DTYPE),
        checks=(Check(in_range, "dim", ("name one of the ", ALL.count, " axes of x"), DIM),),
        switches={"logarithm": logarithm},
        shardable=(ALL,),
        whole_axis=DIM,
        backward=Backward(
            saves=(y,), attrs=(DIM,), restores=lambda saved: {"x": saved["y"] if logarithm else saved["y"].log()}
        ),
    )


def _attention(name: str, *, dropout: bool) -> Op:
    """Dropout destroys the probabilities, so backward works them out again from x. Without it, y is enough."""
    seed, mask_attrs = ((SEED,), (P, FIXED_SEED)) if dropout else ((), ())
    return Op(
        name=name,
        kernel="softmax",
        inputs=(SCORES, MASKED_OUT, BIAS, *seed),
        outputs=(PROBABILITIES, STATS) if dropout else (PROBABILITIES,),
        attrs=(*mask_attrs, SCALE, CAUSAL, OUT_DTYPE, *((FOR_BACKWARD,) if dropout else ())),
        checks=(SCALE_IS_FINITE, CAUSAL_HAS_QUERIES, *((P_IS_A_PROBABILITY,) if dropout else ())),
        switches={"attention": True},
        shardable=(ROWS,),
        backward=Backward(saves=(SCORES, STATS, MASKED_OUT, BIAS, SEED), attrs=(*mask_attrs, SCALE, CAUSAL))
        if dropout
        else Backward(saves=(PROBABILITIES, BIAS), attrs=(SCALE,), restores=lambda saved: {"bias": saved["y"].log()}),
    )


OPS = (
    _plain("softmax", logarithm=False),
    _plain("log_softmax", logarithm=True),
    _attention("scale_mask_softmax_dropout", dropout=True),
    _attention("scale_mask_softmax_dropout_eval", dropout=False),
)


def softmax(x: Tensor, dim: int = -1, *, out_dtype: Dtype | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`.

    The result has `out_dtype`, else the dtype that autocast gives the framework's own softmax, else x's.
    """
    backend = backend_of(x)
    return backend.call("softmax", x, dim, backend.autocast_dtype("softmax", x) if out_dtype is None else out_dtype)[0]


def log_softmax(x: Tensor, dim: int = -1, *, out_dtype: Dtype | None = None) -> Tensor:
    """`x - log(sum(exp(x)))` along `dim`. Dtypes are as for `softmax`."""
    backend = backend_of(x)
    return backend.call(
        "log_softmax", x, dim, backend.autocast_dtype("log_softmax", x) if out_dtype is None else out_dtype
    )[0]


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
    out_dtype = backend_of(x).autocast_dtype("softmax", x, bias) if out_dtype is None else out_dtype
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
    backend = backend_of(x)
    _, p, _ = mask
    if p == 0:
        return backend.call("scale_mask_softmax_dropout_eval", x, masked_out, bias, scale, causal, out_dtype)[0]
    return backend.call("scale_mask_softmax_dropout", x, masked_out, bias, *mask, scale, causal, out_dtype)[0]


def masked_softmax(
    stock: Stock, x: Any, masked_out: Any, scale: float, bias: Any, causal: bool, guards_rows: bool = True, **mask: Any
) -> Any:
    """Without `guards_rows`, which takes three more passes, a row with no kept key is NaN."""
    x = x if scale == 1 else x * scale
    x = x if bias is None else x + bias
    if causal:
        *_, queries, keys = backend_of(x).tracing.extents(x)
        masked_out = with_later_keys(stock, masked_out, queries, keys, x)
    x = x if masked_out is None else x.masked_fill(masked_out, -math.inf)
    if not guards_rows:
        return dropped(stock, stock.functional.softmax(x, -1), **mask)
    is_empty = (x == -math.inf).all(-1, keepdim=True)
    return dropped(stock, stock.functional.softmax(x.masked_fill(is_empty, 0.0), -1).masked_fill(is_empty, 0.0), **mask)


def with_later_keys(stock: Stock, masked_out: Any, queries: Any, keys: Any, beside: Any) -> Any:
    """Also hides the keys that come after each query."""
    is_later = stock.arange(queries, beside).unsqueeze(1) + (keys - queries) < stock.arange(keys, beside)
    return is_later if masked_out is None else stock.library.logical_or(masked_out, is_later)


def without_row_guard(stock: Stock, arguments: Arguments) -> Arguments:
    """For the peers of an example in which every row keeps a key."""
    return {"guards_rows": False}


def _scores(make: Maker, shape: Extents) -> Arguments:
    """The heads share a mask, which hides a fifth of the keys but never the first."""
    x, noise = make.normal(shape), make.constant((shape[0], 1, *shape[2:]) if len(shape) > 2 else shape, "float32")
    masked_out = make.stock.library.logical_and(noise > 0.84, make.stock.arange(shape[-1], x) > 0)
    return {"x": x, "masked_out": masked_out, "scale": 0.125}


_CHECKED = (2, 3, 17, 136)
_PLAIN = Example(normals("x"), _CHECKED, timed=(512, 4096))
FORMULAS = (
    Formula(softmax, lambda stock, x, dim: stock.functional.softmax(x, dim), _PLAIN),
    Formula(log_softmax, lambda stock, x, dim: stock.functional.log_softmax(x, dim), _PLAIN),
    Formula(
        scale_mask_softmax_dropout,
        masked_softmax,
        Example(_scores, _CHECKED, timed=(2, 16, 128, 128), for_peers=without_row_guard),
    ),
)
OP_FORMULAS = {"scale_mask_softmax_dropout_eval": FORMULAS[-1].of_op}
