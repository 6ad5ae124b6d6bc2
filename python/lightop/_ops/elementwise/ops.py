"""Dropout with a bias and a residual, and activations with a bias or a gate: seven ops on two kernels."""

from __future__ import annotations

import functools
from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._core.formula import Example, Formula, moves, normals
from lightop._core.stock import Stock
from lightop._ops.common import ALL, OUT_DTYPE, ROWS, TOKEN_ROWS, WIDTH, WINDOW_ROWS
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

__all__ = ["add_dropout", "bias_dropout_add", "bias_gelu", "bias_swiglu", "droppath", "geglu", "swiglu"]


HALF = Axes("half", derived=WIDTH.extent // 2)
APPROXIMATE = Attr("approximate", "bool", False)  # GELU by tanh


def _operand(name: str, shape: Shape, optional: bool = False) -> Input:
    return Input(name, shape, optional=optional, differentiable=True)


def _droppath() -> Op:
    x, attrs = _operand("x", (ALL,)), (P, FIXED_SEED, SCALE_BY_KEEP)
    return Op(
        name="droppath",
        kernel="dropout_add",
        inputs=(x, SEED),
        outputs=(Output("y", x.shape, (x,), differentiable=True),),
        attrs=attrs,
        checks=(P_IS_A_PROBABILITY, Check(ALL.count >= 1, "x", "have at least 1 axis, for samples", ALL.count)),
        switches={"droppath": True},
        shardable=(ALL,),
        backward=Backward(saves=(SEED,), attrs=attrs),
    )


def _dropout_add(name: str, shape: tuple[Axes, ...], bias: tuple[Input, ...] = ()) -> Op:
    residual = _operand("residual", shape)
    return Op(
        name=name,
        kernel="dropout_add",
        inputs=(_operand("x", shape), *bias, residual, SEED),
        outputs=(Output("y", shape, (residual,), differentiable=True),),
        attrs=(P, FIXED_SEED),
        checks=(P_IS_A_PROBABILITY,),
        shardable=shape,
        backward=Backward(saves=(SEED,), attrs=(P, FIXED_SEED), addend=residual),
    )


def _activation(name: str, inputs: tuple[Input, ...], *, gelu: bool, packed: bool = False) -> Op:
    """With `packed`, x holds the gate and then what it multiplies."""
    shape, attrs = (ROWS, HALF) if packed else inputs[0].shape, (APPROXIMATE,) if gelu else ()
    is_even = Check((WIDTH.extent % 2).equals(0), "the last axis of x", "have an even extent", WIDTH.extent)
    return Op(
        name=name,
        kernel="activation",
        inputs=inputs,
        outputs=(Output("y", shape, (OUT_DTYPE, inputs[0]), differentiable=True),),
        attrs=(*attrs, OUT_DTYPE),
        checks=(is_even,) if packed else (),
        switches={"gelu": gelu, "packed": packed},
        shardable=tuple(axes for axes in shape if isinstance(axes, Axes) and not axes.derived),
        backward=Backward(saves=inputs, attrs=attrs),
    )


_BIASED = (_operand("x", (ROWS, WIDTH)), _operand("bias", (WIDTH,), optional=True))
_GATED = (_operand("gate", (ALL,)), _operand("up", (ALL,)))

OPS = (
    _droppath(),
    _dropout_add("add_dropout", (ALL,)),
    _dropout_add("bias_dropout_add", (ROWS, WIDTH), (_operand("bias", (WIDTH,)),)),
    _activation("bias_gelu", _BIASED, gelu=True),
    _activation("bias_swiglu", _BIASED, gelu=False, packed=True),
    _activation("swiglu", _GATED, gelu=False),
    _activation("geglu", _GATED, gelu=True),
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
    return backend_of(x).call("add_dropout", x, _promoted(residual, x), *mask)[0]


def bias_dropout_add(
    x: Tensor, bias: Tensor, residual: Tensor, *, p: float, training: bool = True, seed: int | None = None
) -> Tensor:
    """`dropout(x + bias) + residual`, with a 1-D bias along the last axis. See `add_dropout`."""
    mask = mask_arguments("bias_dropout_add", x, p, training, seed)
    return backend_of(x).call("bias_dropout_add", x, bias, _promoted(residual, x, bias), *mask)[0]


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(x + bias)`, by erf or, with `approximate="tanh"`, by tanh."""
    backend = backend_of(x)
    return backend.call(
        "bias_gelu", x, bias, uses_tanh("bias_gelu", approximate), backend.autocast_dtype("gelu", x, bias)
    )[0]


def bias_swiglu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`silu(first half) * second half`, where the halves are those of the last axis of `x + bias`."""
    backend = backend_of(x)
    return backend.call("bias_swiglu", x, bias, backend.autocast_dtype("silu", x, bias))[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, in the gate's dtype."""
    backend = backend_of(gate)
    return backend.call("swiglu", gate, up, backend.autocast_dtype("silu", gate, up))[0]


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`, in the gate's dtype. `approximate` is as for `bias_gelu`."""
    backend = backend_of(gate)
    return backend.call("geglu", gate, up, uses_tanh("geglu", approximate), backend.autocast_dtype("gelu", gate, up))[0]


def _promoted(residual: Tensor, *addends: Tensor) -> Tensor:
    backend = backend_of(residual)
    dtype = backend.autocast_dtype("add", residual, *addends)
    return residual if dtype is None else backend.cast(residual, dtype)


_USES_TANH = {"none": False, "tanh": True}


def uses_tanh(op: str, approximate: str) -> bool:
    return choose(op, "approximate", approximate, _USES_TANH)


def _droppath_formula(stock: Stock, x: Any, **mask: Any) -> Any:
    y = dropped_samples(stock, x, **mask)
    return x * 1 if y is x else y  # never the input itself


def _add_formula(stock: Stock, x: Any, residual: Any, bias: Any = None, **mask: Any) -> Any:
    return dropped(stock, x if bias is None else x + bias, **mask) + residual


def _gelu(stock: Stock, x: Any, approximate: str) -> Any:
    return stock.activations["gelu_tanh" if approximate == "tanh" else "gelu"](x, 0.0)


def _bias_gelu_formula(stock: Stock, x: Any, bias: Any, approximate: str) -> Any:
    return _gelu(stock, x if bias is None else x + bias, approximate)


def _swiglu_formula(stock: Stock, gate: Any, up: Any) -> Any:
    return stock.functional.silu(gate) * up


def _bias_swiglu_formula(stock: Stock, x: Any, bias: Any) -> Any:
    return _swiglu_formula(stock, *(stock.viewable(x) if bias is None else x + bias).chunk(2, -1))


def _geglu_formula(stock: Stock, gate: Any, up: Any, approximate: str) -> Any:
    return _gelu(stock, gate, approximate) * up


_example = functools.partial(Example, checked=(24, 3, 272), timed=TOKEN_ROWS)
FORMULAS = (
    Formula(droppath, _droppath_formula, _example(normals("x"), timed=WINDOW_ROWS, floor=moves(4))),
    Formula(add_dropout, _add_formula, _example(normals("x residual"), floor=moves(5)), results=("residual",)),
    Formula(
        bias_dropout_add, _add_formula, _example(normals("x residual", "bias"), floor=moves(5)), results=("residual",)
    ),
    Formula(bias_gelu, _bias_gelu_formula, _example(normals("x", "bias"))),
    Formula(bias_swiglu, _bias_swiglu_formula, _example(normals("x", "bias"), timed=(2, 2048, 512))),
    Formula(swiglu, _swiglu_formula, _example(normals("gate up")), results=("gate",)),
    Formula(geglu, _geglu_formula, _example(normals("gate up")), results=("gate",)),
)
