"""What the row norms share. They are ops on one kernel, over the last axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Backward, Check, Input, Op, Output
from lightop._core.formula import Example
from lightop._core.stock import Stock
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE, ROWS, TOKEN_ROWS, WIDTH
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SCALE_BY_KEEP, SEED, P, dropped

X = Input("x", (ROWS, WIDTH), differentiable=True)
RESIDUAL = Input("residual", (ROWS, WIDTH), differentiable=True)
INPUT_BIAS = Input("input_bias", (WIDTH,), differentiable=True)
WEIGHT = Input("weight", (WIDTH,), optional=True, differentiable=True)
BIAS = Input("bias", (WIDTH,), optional=True, differentiable=True)

RETURN_SUM = Attr("return_sum", "bool", False)
WEIGHT_OFFSET = Attr("weight_offset", "float", 0.0, since=2)

Y = Output("y", (ROWS, WIDTH), (OUT_DTYPE, X), differentiable=True)
SUM = Output("sum", (ROWS, WIDTH), (RESIDUAL,), produced_if=RETURN_SUM | FOR_BACKWARD, differentiable=RETURN_SUM)
# Each row's mean, zero for RMS norms, and the reciprocal of its deviation.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

X_HAS_SAMPLES = Check(X.rank >= 2, "x", "have at least 2 axes, the first for samples", X.rank)


def declared(
    name: str, *, centered: bool, dropout: bool = False, droppath: bool = False, adds: tuple[Input, ...] = ()
) -> Op:
    random = dropout or droppath
    seed = (SEED,) if random else ()
    mask_attrs = ((P, FIXED_SEED) if random else ()) + ((SCALE_BY_KEEP,) if droppath else ())
    offset = () if centered else (WEIGHT_OFFSET,)
    return Op(
        name=name,
        kernel="row_norm",
        inputs=(X, *adds, WEIGHT, *((BIAS,) if centered else ()), *seed),
        outputs=(Y, SUM, STATS) if adds else (Y, STATS),
        attrs=(*mask_attrs, EPS, OUT_DTYPE, *((RETURN_SUM,) if adds else ()), FOR_BACKWARD, *offset),
        checks=(
            EPS_IS_USABLE,
            *(Check(each.is_finite(), each.name, "be finite", each) for each in offset),
            *((P_IS_A_PROBABILITY,) if random else ()),
            *((X_HAS_SAMPLES,) if droppath else ()),
        ),
        switches={"centered": centered, "droppath": droppath},
        shardable=(ROWS,),
        # One activation is kept: the sum, or else x, from which backward makes dropout(x) again.
        backward=Backward(
            saves=(SUM if adds else X, STATS, WEIGHT, *seed),
            attrs=(*mask_attrs, *offset),
            restores=(lambda saved: {"residual": saved["sum"]}) if adds else None,
            only_through=dict.fromkeys((WEIGHT, BIAS) if centered else (WEIGHT,), Y),
        ),
    )


def add_and_normalise(
    op: str,
    norm: str,
    addends: tuple[Tensor, ...],
    other_arguments: tuple[object, ...],
    out_dtype: Dtype | None,
    return_sum: bool,
    *later_arguments: object,
) -> Tensor | tuple[Tensor, Tensor]:
    backend = backend_of(addends[0])
    sum_dtype = backend.autocast_dtype("add", *addends)
    if sum_dtype is not None:
        x, residual, *input_bias = addends
        addends = (x, backend.cast(residual, sum_dtype), *input_bias)
        out_dtype = backend.autocast_dtype(norm, addends[1]) if out_dtype is None else out_dtype
    y, total, _ = backend.call(op, *addends, *other_arguments, out_dtype, return_sum, *later_arguments)
    return (y, total) if return_sum else y


def after_dropout(norm: Callable[..., Any]) -> Callable[..., Any]:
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


WITH_SUM = ("x", "residual")  # whose dtypes the two results have
example = functools.partial(Example, checked=(24, 3, 776), timed=TOKEN_ROWS)
