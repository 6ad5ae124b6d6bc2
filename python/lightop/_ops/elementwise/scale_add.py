"""A scale along the last axis, with a shift or a residual: three ops on one kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Axes, Backward, Input, Op, Output
from lightop._core.formula import Arguments, Extents, Formula, Maker, moves, normals
from lightop._core.stock import Stock
from lightop._ops.common import OUT_DTYPE, ROWS, WIDTH
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SCALE_BY_KEEP, SEED, P, dropped_samples, mask_arguments

from .common import example, operand, promoted

__all__ = ["gate_add", "modulate", "scale_add"]

SAMPLES = Axes("samples")
X, RESIDUAL = operand("x", (SAMPLES, ROWS, WIDTH)), operand("residual", (SAMPLES, ROWS, WIDTH))
SAMPLE_SCALE, SHARED_SCALE = operand("scale", (SAMPLES, WIDTH)), operand("scale", (WIDTH,))


def _adding(name: str, scale: Input, *, drops: bool) -> Op:
    seed, attrs = ((SEED,), (P, FIXED_SEED, SCALE_BY_KEEP)) if drops else ((), ())
    return Op(
        name=name,
        kernel="scale_add",
        inputs=(X, scale, RESIDUAL, *seed),
        outputs=(Output("y", X.shape, (RESIDUAL,), differentiable=True),),
        attrs=attrs,
        checks=(P_IS_A_PROBABILITY,) if drops else (),
        switches={"droppath": drops},
        shardable=(SAMPLES, ROWS),
        backward=Backward(saves=(X, scale, *seed), attrs=attrs, addend=RESIDUAL),
    )


OPS = (
    Op(
        name="modulate",
        kernel="scale_add",
        inputs=(X, SAMPLE_SCALE, operand("shift", SAMPLE_SCALE.shape, optional=True)),
        outputs=(Output("y", X.shape, (OUT_DTYPE, X), differentiable=True),),
        attrs=(OUT_DTYPE,),
        switches={"adds_one": True},
        shardable=(SAMPLES, ROWS),
        backward=Backward(saves=(X, SAMPLE_SCALE)),
    ),
    _adding("gate_add", SAMPLE_SCALE, drops=False),
    _adding("scale_add", SHARED_SCALE, drops=True),
)


def modulate(x: Tensor, scale: Tensor, shift: Tensor | None = None, *, out_dtype: Dtype | None = None) -> Tensor:
    """`x * (1 + scale) + shift`, as after a diffusion transformer's norm.

    `x` is `[B, ..., C]`, and the others are `[B, C]`. The result has `out_dtype`, else x's dtype.
    """
    backend = backend_of(x)
    out_dtype = backend.autocast_dtype("add", x, scale, shift) if out_dtype is None else out_dtype
    return backend.call("modulate", x, scale, shift, out_dtype)[0]


def gate_add(x: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
    """`x * scale + residual`, in the residual's dtype. `x` is `[B, ..., C]`, and `scale` is `[B, C]`."""
    return backend_of(x).call("gate_add", x, scale, promoted(residual, x, scale))[0]


def scale_add(
    x: Tensor,
    scale: Tensor,
    residual: Tensor,
    *,
    p: float = 0.0,
    training: bool = True,
    scale_by_keep: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`droppath(x * scale) + residual`, in the residual's dtype. `x` is `[B, ..., C]`, and `scale` `[C]`."""
    mask = mask_arguments("scale_add", x, p, training, seed)
    return backend_of(x).call("scale_add", x, scale, promoted(residual, x, scale), *mask, scale_by_keep)[0]


def _for_each_row(stock: Stock, by_sample: Any, x: Any) -> Any:
    for _ in range(x.ndim - 2):
        by_sample = stock.viewable(by_sample).unsqueeze(1)
    return by_sample


def _modulate_formula(stock: Stock, x: Any, scale: Any, shift: Any) -> Any:
    y = x * (1 + _for_each_row(stock, scale, x))
    return y if shift is None else y + _for_each_row(stock, shift, x)


def _gate_add_formula(stock: Stock, x: Any, scale: Any, residual: Any) -> Any:
    return x * _for_each_row(stock, scale, x) + residual


def _scale_add_formula(stock: Stock, x: Any, scale: Any, residual: Any, **mask: Any) -> Any:
    return dropped_samples(stock, x * scale, **mask) + residual


def _by_sample(whole: str, parameters: str) -> Callable[[Maker, Extents], Arguments]:
    return lambda make, shape: normals(whole)(make, shape) | normals(parameters)(make, (shape[0], shape[-1]))


_TOKENS: dict[str, Any] = {"timed": (4, 1024, 3072), "ranks": (2, 8)}
_WITH_RESIDUAL: dict[str, Any] = {**_TOKENS, "floor": moves(6)}  # the residual's gradient is the incoming one
FORMULAS = (
    Formula(modulate, _modulate_formula, example(_by_sample("x", "scale shift"), **_TOKENS)),
    Formula(
        gate_add, _gate_add_formula, example(_by_sample("x residual", "scale"), **_WITH_RESIDUAL), results=("residual",)
    ),
    Formula(
        scale_add, _scale_add_formula, example(normals("x residual", "scale"), **_WITH_RESIDUAL), results=("residual",)
    ),
)
