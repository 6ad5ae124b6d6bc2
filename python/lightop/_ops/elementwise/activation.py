"""Activations with a bias or a gate: eight ops on one kernel."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Arguments, Extents, Formula, Maker, normals
from lightop._core.stock import Stock
from lightop._ops.activation import Act, activation_arguments, named
from lightop._ops.common import ALL, OUT_DTYPE, ROWS, WIDTH

from .common import example, operand

__all__ = ["bias_act", "bias_gelu", "bias_glu", "bias_relu", "bias_swiglu", "geglu", "glu", "swiglu"]


class MlpAct(IntEnum):
    """The activations of a feed-forward block. Those from 32 are its own, so no other kernel carries their code."""

    identity = Act.identity
    relu = Act.relu
    relu6 = Act.relu6
    leaky_relu = Act.leaky_relu
    softrelu = Act.softrelu
    sigmoid = Act.sigmoid
    tanh = Act.tanh
    silu = Act.silu
    gelu = Act.gelu
    gelu_tanh = Act.gelu_tanh
    hardswish = Act.hardswish
    squared_relu = 32
    quick_gelu = 33
    mish = 34
    elu = 35
    softcap = 36


MLP_ACT_CODES = {act.name: act.value for act in MlpAct}

HALF = Axes("half", derived=WIDTH.extent // 2)
APPROXIMATE = Attr(
    "approximate", "bool", False, spelling=lambda op: {"approximate": "tanh" if op["approximate"] else "none"}
)
ACT = Attr("act", "int", choices=MlpAct, spelling=lambda op: named(MlpAct(op["act"]).name, op["act_param"]))
ACT_PARAM = Attr("act_param", "float", 0.0)
GATE_LAST = Attr("gate_last", "bool", False)
HAS_HALVES = Check((WIDTH.extent % 2).equals(0), "the last axis of x", "have an even extent", WIDTH.extent)
ACT_CHECKS = (
    Check(ACT_PARAM.is_finite(), "act_param", "be finite", ACT_PARAM),
    Check(ACT.differs_from(MlpAct.softcap) | (ACT_PARAM > 0), "act_param", "be above 0 for softcap", ACT_PARAM),
)


def _activation(name: str, inputs: tuple[Input, ...], act: MlpAct | None, *attrs: Attr, packed: bool = False) -> Op:
    """With `packed`, x holds the gate and what it multiplies. Without `act`, the call chooses it."""
    shape, attrs = (ROWS, HALF) if packed else inputs[0].shape, (ACT, ACT_PARAM, *attrs) if act is None else attrs
    y = Output("y", shape, (OUT_DTYPE, inputs[0]), differentiable=True)
    # The next layer keeps a ReLU's result anyway.
    from_result = Backward(saves=(y,), restores=lambda saved: {"x": saved["y"]})
    return Op(
        name=name,
        kernel="activation",
        inputs=inputs,
        outputs=(y,),
        attrs=(*attrs, OUT_DTYPE),
        checks=(*((HAS_HALVES,) if packed else ()), *(ACT_CHECKS if act is None else ())),
        switches={"packed": packed, **({} if act is None else {"act": act})},
        shardable=tuple(axes for axes in shape if isinstance(axes, Axes) and not axes.derived),
        backward=from_result if act is MlpAct.relu else Backward(saves=inputs, attrs=attrs),
    )


_BIASED = (operand("x", (ROWS, WIDTH)), operand("bias", (WIDTH,), optional=True))
_GATED = (operand("gate", (ALL,)), operand("up", (ALL,)))

OPS = (
    _activation("bias_act", _BIASED, None),
    _activation("bias_gelu", _BIASED, MlpAct.gelu, APPROXIMATE),
    _activation("bias_relu", _BIASED, MlpAct.relu),
    _activation("bias_glu", _BIASED, None, GATE_LAST, packed=True),
    _activation("bias_swiglu", _BIASED, MlpAct.silu, packed=True),
    _activation("glu", _GATED, None),
    _activation("swiglu", _GATED, MlpAct.silu),
    _activation("geglu", _GATED, MlpAct.gelu, APPROXIMATE),
)


def bias_act(
    x: Tensor, bias: Tensor | None = None, *, act: str, act_param: float | None = None, out_dtype: Dtype | None = None
) -> Tensor:
    """`act(x + bias)`, in `out_dtype`, else in x's dtype.

    `act` is `identity`, `relu`, `relu6`, `leaky_relu`, `squared_relu`, `sigmoid`, `tanh`, `silu`, `gelu`, `gelu_tanh`,
    `quick_gelu`, `hardswish`, `mish`, `softrelu` (softplus), `elu` or `softcap`. `act_param` is the slope of
    `leaky_relu`, by default 0.01, the alpha of `elu`, by default 1, or the `c` of `softcap`: `c * tanh(x / c)`.
    """
    backend, activation = backend_of(x), activation_arguments("bias_act", act, act_param, MLP_ACT_CODES)
    return backend.call("bias_act", x, bias, *activation, result_dtype(out_dtype, act, x, bias))[0]


def bias_relu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`relu(x + bias)`. Backward keeps the result, as the framework's ReLU does, where `bias_act` keeps `x`."""
    backend = backend_of(x)
    return backend.call("bias_relu", x, bias, backend.autocast_dtype("relu", x, bias))[0]


def glu(
    gate: Tensor, up: Tensor, *, act: str, act_param: float | None = None, out_dtype: Dtype | None = None
) -> Tensor:
    """`act(gate) * up`, in `out_dtype`, else in the gate's dtype. `act` is as for `bias_act`."""
    backend, activation = backend_of(gate), activation_arguments("glu", act, act_param, MLP_ACT_CODES)
    return backend.call("glu", gate, up, *activation, result_dtype(out_dtype, act, gate, up))[0]


def bias_glu(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    act: str,
    act_param: float | None = None,
    gate_last: bool = False,
    out_dtype: Dtype | None = None,
) -> Tensor:
    """`glu` of the halves of the last axis of `x + bias`. The gate is the first, or with `gate_last` the second."""
    backend, activation = backend_of(x), activation_arguments("bias_glu", act, act_param, MLP_ACT_CODES)
    return backend.call("bias_glu", x, bias, *activation, gate_last, result_dtype(out_dtype, act, x, bias))[0]


def result_dtype(out_dtype: Dtype | None, act: str, x: Tensor, other: Tensor | None) -> Dtype | None:
    operator = "power" if act == "squared_relu" else act.removesuffix("_tanh")
    return backend_of(x).autocast_dtype(operator, x, other) if out_dtype is None else out_dtype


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


def _bias_act_formula(stock: Stock, x: Any, bias: Any, act: str = "relu", act_param: float | None = None) -> Any:
    _, parameter = activation_arguments("bias_act", act, act_param, MLP_ACT_CODES)
    return stock.activations[act](x if bias is None else x + bias, parameter)


def glu_formula(stock: Stock, gate: Any, up: Any, act: str, act_param: float | None) -> Any:
    return _bias_act_formula(stock, gate, None, act, act_param) * up


def bias_glu_formula(stock: Stock, x: Any, bias: Any, gate_last: bool, **activation: Any) -> Any:
    first, second = (stock.viewable(x) if bias is None else x + bias).chunk(2, -1)
    return glu_formula(stock, *((second, first) if gate_last else (first, second)), **activation)


def _with(tensors: Callable[[Maker, Extents], Arguments], **options: Any) -> Callable[[Maker, Extents], Arguments]:
    return lambda make, shape: tensors(make, shape) | options


FORMULAS = (
    Formula(bias_act, _bias_act_formula, example(_with(normals("x", "bias"), act="quick_gelu"))),
    Formula(bias_relu, _bias_act_formula, example(normals("x", "bias"))),
    Formula(glu, glu_formula, example(_with(normals("gate up"), act="squared_relu")), results=("gate",)),
    Formula(bias_glu, bias_glu_formula, example(_with(normals("x", "bias"), act="sigmoid", gate_last=True))),
    Formula(bias_gelu, _bias_gelu_formula, example(normals("x", "bias"))),
    Formula(bias_swiglu, _bias_swiglu_formula, example(normals("x", "bias"), timed=(2, 2048, 512))),
    Formula(swiglu, _swiglu_formula, example(normals("gate up")), results=("gate",)),
    Formula(geglu, _geglu_formula, example(normals("gate up")), results=("gate",)),
)
