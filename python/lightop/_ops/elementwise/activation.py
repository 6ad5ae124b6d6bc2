"""Activations with a bias or a gate: four ops on one kernel."""

from __future__ import annotations

from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Formula, normals
from lightop._core.stock import Stock
from lightop._ops.common import ALL, OUT_DTYPE, ROWS, WIDTH

from .common import example, operand

__all__ = ["bias_gelu", "bias_swiglu", "geglu", "swiglu"]


HALF = Axes("half", derived=WIDTH.extent // 2)
APPROXIMATE = Attr(
    "approximate", "bool", False, spelling=lambda op: {"approximate": "tanh" if op["approximate"] else "none"}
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


_BIASED = (operand("x", (ROWS, WIDTH)), operand("bias", (WIDTH,), optional=True))
_GATED = (operand("gate", (ALL,)), operand("up", (ALL,)))

OPS = (
    _activation("bias_gelu", _BIASED, gelu=True),
    _activation("bias_swiglu", _BIASED, gelu=False, packed=True),
    _activation("swiglu", _GATED, gelu=False),
    _activation("geglu", _GATED, gelu=True),
)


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


_USES_TANH = {"none": False, "tanh": True}


def uses_tanh(op: str, approximate: str) -> bool:
    return choose(op, "approximate", approximate, _USES_TANH)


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


FORMULAS = (
    Formula(bias_gelu, _bias_gelu_formula, example(normals("x", "bias"))),
    Formula(bias_swiglu, _bias_swiglu_formula, example(normals("x", "bias"), timed=(2, 2048, 512))),
    Formula(swiglu, _swiglu_formula, example(normals("gate up")), results=("gate",)),
    Formula(geglu, _geglu_formula, example(normals("gate up")), results=("gate",)),
)
