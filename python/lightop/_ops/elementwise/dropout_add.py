"""Dropout with a bias and a residual, and droppath: four ops on one kernel."""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Formula, moves, normals
from lightop._core.stock import Stock
from lightop._ops.common import ALL, ROWS, WIDTH, WINDOW_ROWS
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

from .common import example, operand, promoted

__all__ = ["add_dropout", "add_droppath", "bias_dropout_add", "droppath"]


def _droppath(name: str, residual: Input | None = None) -> Op:
    x, attrs = operand("x", (ALL,)), (P, FIXED_SEED, SCALE_BY_KEEP)
    return Op(
        name=name,
        kernel="dropout_add",
        inputs=(x, residual, SEED) if residual else (x, SEED),
        outputs=(Output("y", x.shape, (residual or x,), differentiable=True),),
        attrs=attrs,
        checks=(P_IS_A_PROBABILITY, Check(ALL.count >= 1, "x", "have at least 1 axis, for samples", ALL.count)),
        switches={"droppath": True},
        shardable=(ALL,),
        backward=Backward(saves=(SEED,), attrs=attrs, addend=residual),
    )


def _dropout_add(name: str, shape: tuple[Axes, ...], bias: tuple[Input, ...] = ()) -> Op:
    residual = operand("residual", shape)
    return Op(
        name=name,
        kernel="dropout_add",
        inputs=(operand("x", shape), *bias, residual, SEED),
        outputs=(Output("y", shape, (residual,), differentiable=True),),
        attrs=(P, FIXED_SEED),
        checks=(P_IS_A_PROBABILITY,),
        shardable=shape,
        backward=Backward(saves=(SEED,), attrs=(P, FIXED_SEED), addend=residual),
    )


OPS = (
    _droppath("droppath"),
    _droppath("add_droppath", operand("residual", (ALL,))),
    _dropout_add("add_dropout", (ALL,)),
    _dropout_add("bias_dropout_add", (ROWS, WIDTH), (operand("bias", (WIDTH,)),)),
)


def droppath(
    x: Tensor, *, p: float, training: bool = True, scale_by_keep: bool = True, seed: int | None = None
) -> Tensor:
    """Zeroes whole samples along axis 0 with probability `p`.

    An integer `seed` gives one mask on every framework and device; without it the mask follows the
    framework's generator.
    """
    return backend_of(x).call("droppath", x, *mask_arguments("droppath", x, p, training, seed), scale_by_keep)[0]


def add_dropout(x: Tensor, residual: Tensor, *, p: float, training: bool = True, seed: int | None = None) -> Tensor:
    """`dropout(x) + residual`, in the residual's dtype. `seed` is as for `droppath`."""
    mask = mask_arguments("add_dropout", x, p, training, seed)
    return backend_of(x).call("add_dropout", x, promoted(residual, x), *mask)[0]


def bias_dropout_add(
    x: Tensor, bias: Tensor, residual: Tensor, *, p: float, training: bool = True, seed: int | None = None
) -> Tensor:
    """`dropout(x + bias) + residual`, with a 1-D bias along the last axis. See `add_dropout`."""
    mask = mask_arguments("bias_dropout_add", x, p, training, seed)
    return backend_of(x).call("bias_dropout_add", x, bias, promoted(residual, x, bias), *mask)[0]


def add_droppath(
    x: Tensor, residual: Tensor, *, p: float, training: bool = True, scale_by_keep: bool = True, seed: int | None = None
) -> Tensor:
    """`droppath(x) + residual`, in the residual's dtype."""
    mask = mask_arguments("add_droppath", x, p, training, seed)
    return backend_of(x).call("add_droppath", x, promoted(residual, x), *mask, scale_by_keep)[0]


def _droppath_formula(stock: Stock, x: Any, **mask: Any) -> Any:
    y = dropped_samples(stock, x, **mask)
    return x * 1 if y is x else y  # never the input itself


def _add_formula(stock: Stock, x: Any, residual: Any, bias: Any = None, **mask: Any) -> Any:
    return dropped(stock, x if bias is None else x + bias, **mask) + residual


def _add_droppath_formula(stock: Stock, x: Any, residual: Any, **mask: Any) -> Any:
    return dropped_samples(stock, x, **mask) + residual


FORMULAS = (
    Formula(
        add_droppath,
        _add_droppath_formula,
        example(normals("x residual"), timed=WINDOW_ROWS, floor=moves(5)),
        results=("residual",),
    ),
    Formula(droppath, _droppath_formula, example(normals("x"), timed=WINDOW_ROWS, floor=moves(4))),
    Formula(add_dropout, _add_formula, example(normals("x residual"), floor=moves(5)), results=("residual",)),
    Formula(
        bias_dropout_add, _add_formula, example(normals("x residual", "bias"), floor=moves(5)), results=("residual",)
    ),
)
