"""The ops behind `linears`, `mlp`, `gated_mlp` and float `fused_experts`. common_kernels/mlp/problem.h has the formula.

Each is declared for both layouts of its weights, so that a gradient is laid out as its weight is.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._ops.common import ROWS, WIDTH
from lightop._ops.elementwise.activation import ACT, ACT_PARAM, MlpAct

# What ends the name of an op for each layout.
SUFFIXES = {"out_in": "", "in_out": "_in_out"}

INNER, OUTER, TOKENS, SLOTS, EXPERTS = map(Axes, ("inner", "outer", "tokens", "top_k", "experts"))
BOTH = Axes("gate_and_up")
# Zero stands for none.
LIMIT = Attr("limit", "float", 0.0, spelling=lambda op: {"limit": op["limit"] or None})
UP_OFFSET, INTERLEAVED = Attr("up_offset", "float", 0.0), Attr("interleaved", "bool", False)
_ACT_CHECKS = (
    Check(ACT_PARAM.is_finite(), "act_param", "be finite", ACT_PARAM),
    Check(ACT.differs_from(MlpAct.softcap) | (ACT_PARAM > 0), "act_param", "be above 0 for softcap", ACT_PARAM),
)
_MOST_SLOTS = 2**31 - 1
LINEARS = ("one_linear", "two_linears", "three_linears")


def _weight(name: str, layout: str, *shape: Axes) -> Input:
    stored = shape if layout == "out_in" else (*shape[:-2], shape[-1], shape[-2])
    return Input(name, stored, differentiable=True, lowers_with_input=True)


def _bias(name: str, *shape: Axes) -> Input:
    return Input(name, shape, optional=True, differentiable=True)


def _op(
    name: str,
    layout: str,
    inputs: tuple[Input, ...],
    pre: dict[str, Shape],
    unsaved: tuple[str, ...] = (),
    attrs: tuple[Attr, ...] = (),
    **others: Any,
) -> Op:
    x, attrs = inputs[0], (ACT, ACT_PARAM, *attrs)
    kept = tuple(Output(each, shape, (x,), produced_if=FOR_BACKWARD) for each, shape in pre.items())
    return Op(
        name=name + SUFFIXES[layout],
        inputs=inputs,
        outputs=(Output("y", (x.shape[0], OUTER), (x,), differentiable=True), *kept),
        attrs=(*attrs, FOR_BACKWARD),
        switches={"in_out": layout == "in_out"},
        backward=Backward(saves=(*(each for each in inputs if each.name not in unsaved), *kept), attrs=attrs),
        **others,
    )


def _dense(layout: str) -> tuple[Op, ...]:
    x, hidden = Input("x", (ROWS, WIDTH), differentiable=True), (ROWS, INNER)
    w1, gate, up = (_weight(name, layout, INNER, WIDTH) for name in ("w1", "gate", "up"))
    w2, down = (_weight(name, layout, OUTER, INNER) for name in ("w2", "down"))
    shared: dict[str, Any] = {"kernel": "mlp", "checks": _ACT_CHECKS}
    # Each part of a split `inner` would add b2, so the function adds that itself if w2 is distributed.
    plain = x, w1, _bias("b1", INNER), w2, _bias("b2", OUTER)
    return (
        _op("mlp", layout, plain, {"pre": hidden}, unsaved=("b2",), shardable=hidden, **shared),
        _op("gated_mlp", layout, (x, gate, up, down), {"pre": hidden, "pre_up": hidden}, shardable=hidden, **shared),
    )


def _experts(layout: str) -> Op:
    ids = Input("topk_ids", (TOKENS, SLOTS), ("int32", "int64"))
    inputs = (
        Input("x", (TOKENS, WIDTH), differentiable=True),
        _weight("w1", layout, EXPERTS, BOTH, WIDTH),
        _weight("w2", layout, EXPERTS, OUTER, INNER),
        Input("topk_weights", ids.shape, differentiable=True),
        ids,
        _bias("b1", EXPERTS, BOTH),
        _bias("b2", EXPERTS, OUTER),
    )
    twice = INNER.extent * 2
    checks = (
        *_ACT_CHECKS,
        Check((LIMIT >= 0) & LIMIT.is_finite(), "limit", "be positive and finite", LIMIT),
        Check(UP_OFFSET.is_finite(), "up_offset", "be finite", UP_OFFSET),
        Check(BOTH.extent.equals(twice), "w1", ("have ", twice, " output channels, twice w2's input"), BOTH.extent),
        Check(ids.elements <= _MOST_SLOTS, "topk_ids", "have fewer than 2^31 elements", ids.elements),
        Check(EXPERTS.extent < _MOST_SLOTS, "w1", "have fewer than 2^31 - 1 experts", EXPERTS.extent),
    )
    pre: dict[str, Shape] = {"pre": (TOKENS, SLOTS, BOTH)}
    attrs = LIMIT, UP_OFFSET, INTERLEAVED
    return _op(
        "float_experts", layout, inputs, pre, (), attrs, kernel="float_experts", checks=checks, shardable=(TOKENS,)
    )


def _linears(layout: str) -> Iterator[Op]:
    x, layers = Input("x", (ROWS, WIDTH), differentiable=True), dict[Output, tuple[Input, Input]]()
    for count, name in enumerate(LINEARS, 1):
        outer = Axes(f"outer{count}")
        y = Output(f"y{count}", (ROWS, outer), (x,), differentiable=True)
        layers[y] = _weight(f"w{count}", layout, outer, WIDTH), _bias(f"b{count}", outer)
        owners = {parameter: y for y, parameters in layers.items() for parameter in parameters}
        saves = x, *(weight for weight, _ in layers.values())
        yield Op(
            name=name + SUFFIXES[layout],
            kernel="linears",
            inputs=(x, *owners),
            outputs=tuple(layers),
            attrs=(FOR_BACKWARD,),
            switches={"in_out": layout == "in_out"},
            shardable=(ROWS,),
            backward=Backward(saves=saves, only_through=owners if count > 1 else {}),
        )


OPS = tuple(op for layout in SUFFIXES for op in (*_dense(layout), _experts(layout), *_linears(layout)))
