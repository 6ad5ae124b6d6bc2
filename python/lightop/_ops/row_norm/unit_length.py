"""Scales rows, or columns, to unit length."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Op, Output
from lightop._core.formula import Formula, normals
from lightop._core.stock import Stock
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE, ROWS, WIDTH

from .common import STATS, X, Y, example

__all__ = ["l2_normalize"]

MIN_LENGTH = Attr("min_length", "float", 0.0)
# Kernels hold its square in float32.
SHORTEST, LONGEST = 1e-18, 1e18
_IS_USABLE = MIN_LENGTH.equals(0) | ((MIN_LENGTH >= SHORTEST) & (MIN_LENGTH <= LONGEST))

_COMMON: dict[str, Any] = {
    "checks": (EPS_IS_USABLE, Check(_IS_USABLE, "min_length", f"be 0, or from {SHORTEST} to {LONGEST}", MIN_LENGTH)),
    "switches": {"unit_length": True},
    "shardable": (ROWS,),
}
MATRICES = replace(X, shape=(ROWS, Axes("height"), WIDTH))

OPS = (
    Op(
        name="l2_normalize",
        kernel="row_norm",
        inputs=(X,),
        outputs=(Y, STATS),
        attrs=(EPS, MIN_LENGTH, OUT_DTYPE, FOR_BACKWARD),
        backward=Backward(saves=(X, STATS), attrs=(MIN_LENGTH,)),
        **_COMMON,
    ),
    Op(
        name="l2_normalize_columns",
        kernel="unit_columns",
        inputs=(MATRICES,),
        outputs=(Output("y", MATRICES.shape, (OUT_DTYPE, MATRICES), differentiable=True),),
        attrs=(EPS, MIN_LENGTH, OUT_DTYPE),
        backward=Backward(saves=(MATRICES,), attrs=(EPS, MIN_LENGTH)),
        **_COMMON,
    ),
)
_OP_NAMES = {-1: "l2_normalize", -2: "l2_normalize_columns"}


def l2_normalize(
    x: Tensor, *, axis: int = -1, eps: float = 0.0, min_length: float = 1e-12, out_dtype: Dtype | None = None
) -> Tensor:
    """`x / max(sqrt(sum(x ** 2) + eps), min_length)`, over `axis`, which is -1 or -2. The defaults give `F.normalize`.

    For the channels of an image, flatten its pixels.
    """
    if axis not in (-1, -2):
        if not isinstance(axis, int):
            raise type_error("l2_normalize", "axis", "an integer", axis)
        raise ValueError(f"lightop.l2_normalize: axis must be -1 or -2, got {axis!r}")
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("norm", x) if out_dtype is None else out_dtype
    return backend.call(_OP_NAMES[axis], x, eps, min_length, out_dtype)[0]


def _formula(stock: Stock, x: Any, eps: float, min_length: float, axis: int = -1) -> Any:
    wide, dtype = stock.widened(x), backend_of(x).autocast_dtype("norm", x)
    y = wide * ((wide * wide).sum(axis, keepdim=True) + eps).clip(min=min_length**2).rsqrt()
    return stock.cast(y, x.dtype if dtype is None else dtype)


_OF_COLUMNS = example(
    lambda make, shape: {"x": make.normal(shape), "axis": -2}, timed=None, ranks=(2, 8), variant="columns"
)
FORMULAS = (Formula(l2_normalize, _formula, example(normals("x")), _OF_COLUMNS),)
OP_FORMULAS = {name: functools.partial(FORMULAS[0].of_op, axis=axis) for axis, name in _OP_NAMES.items()}
