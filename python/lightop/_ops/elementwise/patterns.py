"""Where `optimize` uses the elementwise ops."""

from collections.abc import Mapping
from typing import Any

from lightop._core.break_evens import NEVER, break_even
from lightop._core.patterns import Node, either, fusion, number, op, shared, tagged, tensor
from lightop._ops.spellings import (
    ADDENDS,
    RESIDUAL,
    X,
    activated,
    are_in_rows,
    before_casts,
    biased,
    dropped,
    in_memory_order,
    no_wider,
    path_dropped,
    with_view,
)

from .activation import bias_act, bias_glu, geglu, glu, swiglu
from .dropout_add import add_dropout, add_droppath, bias_dropout_add, droppath

GATE, UP = tensor("gate"), tensor("up")
_SUM = shared("sum", biased(X))
# The frameworks' own wait on arithmetic instead of memory.
_FASTER_ALONE = ("gelu", "mish", "softrelu", "elu")


def _gains(found: Mapping[str, Any]) -> bool:
    """The framework's own activation is as fast, and its sigmoid and tanh keep only what the next layer does."""
    return found.get("act") not in ("sigmoid", "tanh") and ("input_bias" in found or found["operators"] > 1)


@fusion("bias + GELU", activated(_SUM), lambda found: "approximate" in found and _gains(found), replays=True)
@fusion("bias + activation", activated(_SUM), lambda found: "act" in found and _gains(found), replays=True)
def _bias_act(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
    input_bias: Any = None,
    view: Any = None,
) -> Any:
    if input_bias is None and act in ("relu", "relu6", "leaky_relu", "hardswish", *_FASTER_ALONE[1:]):
        return None  # the product has taken the bias in, which leaves one operator
    x = with_view(x, input_bias, view)
    if x is None or len(x.shape) == 0 or not kit.pays("gelu", layer, x):
        return None
    if kit.is_permuted(x):
        act = "gelu_tanh" if approximate == "tanh" else act
        return _alone(kit, x, act, act_param, dtype) if input_bias is None else None
    if act == "gelu":
        return kit.backend.call("bias_gelu", x, input_bias, approximate == "tanh", dtype)[0]
    if act == "relu":
        return kit.backend.call("bias_relu", x, input_bias, dtype)[0]
    return bias_act(x, input_bias, act=act, act_param=act_param, out_dtype=dtype)


def _alone(kit: Any, x: Any, act: str, act_param: float | None, dtype: Any) -> Any:
    if len(x.shape) == 0:
        return None
    return in_memory_order(kit, x, lambda rows: bias_act(rows, act=act, act_param=act_param, out_dtype=dtype))


def _is_faster_alone(found: Mapping[str, Any]) -> bool:
    return found.get("act", "gelu") in _FASTER_ALONE and found["operators"] == 1


@fusion("activation", activated(X), _is_faster_alone, replays=True)
def _lone(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
) -> Any:
    if not kit.pays("lone_activation", layer, x):
        return None
    return _alone(kit, x, "gelu_tanh" if approximate == "tanh" else act, act_param, dtype)


def _has_slow_sigmoid(found: Mapping[str, Any]) -> bool:
    return break_even("lone_sigmoid", found["framework"], "cpu") != NEVER


@fusion("activation", op("silu", X), _has_slow_sigmoid, replays=True)
def _lone_silu(kit: Any, layer: Any, dtype: Any, x: Any) -> Any:
    return _alone(kit, x, "silu", None, dtype) if kit.pays("lone_sigmoid", layer, x) else None


@fusion("GLU", op("glu", X, number("axis")), _has_slow_sigmoid, replays=True)
def _lone_glu(kit: Any, layer: Any, dtype: Any, x: Any, axis: int) -> Any:
    """The halves of an axis are also those of it and the later axes as one."""
    shape = list(x.shape)
    if not kit.pays("lone_sigmoid", layer, x) or not -len(shape) <= axis < len(shape):
        return None
    if shape[axis] % 2 or 0 in shape or not x.is_contiguous():
        return None
    shape[axis] //= 2
    y = bias_glu(x.flatten(axis), act="sigmoid", gate_last=True, out_dtype=dtype)
    return y if y.ndim == len(shape) else y.view(shape)


@fusion("soft cap", op("tanh", X / number("cap")) * number("cap"), replays=True)
def _soft_cap(kit: Any, layer: Any, dtype: Any, x: Any, cap: float) -> Any:
    return _alone(kit, x, "softcap", float(cap), dtype) if 0 < cap < 1e30 and kit.pays("gelu", layer, x) else None


def _is_other_gate(found: Mapping[str, Any]) -> bool:
    """Two kinds mostly broadcast, and take in a bias instead: softplus, and a sigmoid after a convolution."""
    excites = found.get("act") == "sigmoid" and before_casts(found["gate"]).op == "add_channel_bias"
    return found.get("act", "silu") not in ("silu", "softrelu") and found["gate"] is not found["up"] and not excites


GATED = activated(GATE) * UP


@fusion("SwiGLU", GATED, lambda found: found.get("act") == "silu", replays=True)
@fusion("GeGLU", GATED, lambda found: "approximate" in found, replays=True)
@fusion("gated activation", GATED, _is_other_gate, replays=True)
def _gated(
    kit: Any,
    layer: Any,
    dtype: Any,
    gate: Any,
    up: Any,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
) -> Any:
    if not kit.line_up(gate, up) or not kit.pays("gelu", layer, gate):
        return None
    if act not in ("gelu", "silu"):
        return glu(gate, up, act=act, act_param=act_param, out_dtype=dtype)
    gate = kit.cast(gate, dtype) if dtype == kit.FLOAT32 else gate  # the result has the gate's dtype
    return kit.cast(geglu(gate, up, approximate=approximate) if act == "gelu" else swiglu(gate, up), dtype)


def _half(which: int) -> Node:
    halves = shared("halves", op("chunk", _SUM, 2, number("axis")))
    return shared(f"half {which}", either(op("piece", halves, which), op("item", halves, which)))


OF_HALVES = either(
    tagged(activated(_half(0)) * _half(1), gate_last=False),
    tagged(activated(_half(1)) * _half(0), gate_last=True),
    tagged(op("glu", _SUM, number("axis")), act="sigmoid", gate_last=True),
)


def has_last_halves(x: Any, axis: int) -> bool:
    return len(x.shape) > 0 and axis in (-1, len(x.shape) - 1) and not x.shape[-1] % 2


# Backward writes both halves' gradients in place, where the stock code joins them by a copy.
@fusion("gated halves", OF_HALVES, lambda found: "input_bias" in found or found["operators"] > 1, replays=True)
def _gated_halves(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    axis: int,
    gate_last: bool,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
    input_bias: Any = None,
    view: Any = None,
) -> Any:
    x = with_view(x, input_bias, view)
    if x is None or not has_last_halves(x, axis) or kit.is_permuted(x) or not kit.pays("gelu", layer, x):
        return None
    if act == "silu" and not gate_last and dtype == x.dtype:
        return kit.backend.call("bias_swiglu", x, input_bias, dtype)[0]
    act = "gelu_tanh" if approximate == "tanh" else act
    return bias_glu(x, input_bias, act=act, act_param=act_param, gate_last=gate_last, out_dtype=dtype)


@fusion(
    "dropout + residual", dropped(biased(X)) + RESIDUAL, lambda found: "p" in found, replays=True, only_reads=ADDENDS
)
def _add_dropout(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    residual: Any,
    p: float,
    training: bool,
    input_bias: Any = None,
    view: Any = None,
) -> Any:
    x, p = with_view(x, input_bias, view), p if training else 0.0
    if x is None or not (p or input_bias is not None) or not kit.line_up(x, residual):
        return None
    if not kit.pays("dropout", layer, x):
        return None
    residual = kit.cast(residual, dtype)
    if input_bias is None:
        return kit.cast(add_dropout(x, residual, p=p), dtype)
    return kit.cast(bias_dropout_add(x, no_wider(kit, input_bias, dtype), residual, p=p), dtype)


@fusion("drop path", path_dropped(X), replays=True, only_reads=ADDENDS)
@fusion("drop path + residual", path_dropped(X) + RESIDUAL, replays=True, only_reads=ADDENDS)
def _droppath(kit: Any, layer: Any, dtype: Any, x: Any, keep: float, scale_by_keep: bool, residual: Any = None) -> Any:
    if not 0 < keep <= 1 or not kit.pays("dropout", layer, x):
        return None
    if residual is None:
        return None if kit.is_permuted(x) else kit.cast(droppath(x, p=1 - keep, scale_by_keep=scale_by_keep), dtype)
    if not are_in_rows(kit, x, residual):
        return None
    return kit.cast(add_droppath(x, kit.cast(residual, dtype), p=1 - keep, scale_by_keep=scale_by_keep), dtype)
