"""Where `optimize` finds linear layers: two round an activation, three with a gate, or up to three on one input."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightop._core.patterns import Node, anything, beside, either, fusion, number, op, optional, shared, tagged, tensor
from lightop._ops.activation import activation_arguments
from lightop._ops.elementwise.activation import MLP_ACT_CODES
from lightop._ops.spellings import X, activated, dropped, linear

from . import verdicts
from .linears import if_faster


def _last_linear(x: Node, name: str) -> Node:
    """A later step may have taken its bias in. This one then stands for the product that hands it on."""
    product = op("product", x, tensor(f"{name}_weight"), optional(f"{name}_bias"), anything(f"{name}_is_in_out"))
    return either(linear(x, name), tagged(product, hands_bias_on=True))


def _late(kit: Any, bias: Any, hands_bias_on: bool) -> Any:
    """The bias, if it is left to the later step, which makes its gradient for free."""
    return bias if hands_bias_on and kit.backend.wants_gradient(bias) else None


def _half(which: int) -> Node:
    halves = shared("halves", op("chunk", linear(X, "up"), 2, number("axis")))
    return shared(f"half {which}", either(op("piece", halves, which), op("item", halves, which)))


def _may_run(found: Mapping[str, Any]) -> bool:
    """Where the kernels can never win, the activation is left to the smaller patterns at no cost."""
    return verdicts.has_fast_kernels() and not found["is_outside_autocast"]


def _may_run_gated(found: Mapping[str, Any]) -> bool:
    biases = [found.get(f"{name}_bias") for name in ("gate", "up", "down")]
    return _may_run(found) and all(each is None or (each.op == "constant" and each.value is None) for each in biases)


def _are_plain(kit: Any, x: Any, parameters: Sequence[Any]) -> bool:
    return bool(kit.are_plain(x, *[each for each in parameters if each is not None]))


def _run(
    kit: Any,
    name: str,
    dtype: Any,
    x: Any,
    parameters: Sequence[Any],
    layouts: Sequence[bool],
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
    p: float = 0.0,
    training: bool = False,
) -> Any:
    if (p and training) or not _are_plain(kit, x, parameters):
        return None
    if (op := verdicts.fast_op(name, dtype, x, parameters, layouts)) is None:
        return None
    activation = activation_arguments(op, "gelu_tanh" if approximate == "tanh" else act, act_param, MLP_ACT_CODES)
    return kit.backend.call(op, kit.cast(x, dtype), *parameters, *activation)[0]


@fusion("MLP", _last_linear(dropped(activated(shared("pre", linear(X, "up")))), "down"), _may_run, replays=True)
def _mlp(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    up_weight: Any,
    up_is_in_out: bool,
    down_weight: Any,
    down_is_in_out: bool,
    up_bias: Any = None,
    down_bias: Any = None,
    hands_bias_on: bool = False,
    **options: Any,
) -> Any:
    late_bias = _late(kit, down_bias, hands_bias_on)
    parameters = up_weight, up_bias, down_weight, down_bias if late_bias is None else None
    y = _run(kit, "mlp", dtype, x, parameters, (up_is_in_out, down_is_in_out), **options)
    return (y, late_bias) if hands_bias_on and y is not None else y


_GATED = activated(shared("pre", linear(X, "gate"))) * linear(X, "up")
_GATED_HALVES = either(
    tagged(activated(_half(0)) * _half(1), gate_last=False), tagged(activated(_half(1)) * _half(0), gate_last=True)
)


@fusion("gated MLP", linear(dropped(either(_GATED, _GATED_HALVES)), "down"), _may_run_gated, replays=True)
def _gated_mlp(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    up_weight: Any,
    up_is_in_out: bool,
    down_weight: Any,
    down_is_in_out: bool,
    gate_weight: Any = None,
    gate_is_in_out: bool | None = None,
    gate_last: bool = False,
    axis: int = -1,
    gate_bias: Any = None,
    up_bias: Any = None,
    down_bias: Any = None,
    **options: Any,
) -> Any:
    if gate_bias is not None or up_bias is not None or down_bias is not None:
        return None
    if gate_weight is None:  # `up_weight` has both halves
        outs = 1 if up_is_in_out else 0
        if axis not in (-1, len(x.shape) - 1) or len(up_weight.shape) != 2 or up_weight.shape[outs] % 2:
            return None
        if not kit.are_plain(up_weight):
            return None
        first, second = kit.backend.stock.viewable(up_weight).chunk(2, outs)
        gate_weight, up_weight = (second, first) if gate_last else (first, second)
    layouts = up_is_in_out, down_is_in_out, up_is_in_out if gate_is_in_out is None else gate_is_in_out
    return _run(kit, "gated_mlp", dtype, x, (gate_weight, up_weight, down_weight), layouts, **options)


def _products(kit: Any, dtype: Any, x: Any, parameters: Sequence[Any], layouts: list[bool]) -> Any:
    results = if_faster(dtype, x, parameters, layouts)
    if results is not None or layouts != [False] or not verdicts.multiplies_in(dtype, x, parameters):
        return results
    y = kit.padded_linear(dtype, x, *parameters)
    return None if y is None else (y,)


_TWO_LINEARS = beside(linear(X, "last"), "middle", linear(X, "middle"))
_LINEARS = either(beside(_TWO_LINEARS, "first", linear(X, "first")), _TWO_LINEARS, _last_linear(X, "last"))


@fusion("linear layers", _LINEARS, _may_run, replays=True, keeps_as_stock=True, runs_first=True)
def _linears(kit: Any, layer: Any, dtype: Any, x: Any, hands_bias_on: bool = False, **found: Any) -> Any:
    names = [name for name in ("first", "middle", "last") if f"{name}_weight" in found]
    if any([found[f"{name}_dtype"] != dtype for name in names[:-1]]):
        return None
    parameters = [found.get(f"{name}_{part}") for name in names for part in ("weight", "bias")]
    if (late_bias := _late(kit, parameters[-1], hands_bias_on)) is not None:
        parameters[-1] = None
    layouts = [found[f"{name}_is_in_out"] for name in names]
    results = _products(kit, dtype, x, parameters, layouts) if _are_plain(kit, x, parameters) else None
    if results is None or hands_bias_on:
        return None if results is None else (results[0], late_bias)
    earlier = [results[at] for at in reversed(range(len(names) - 1)) if found[f"wants_{names[at]}"]]
    return (results[-1], *earlier) if earlier else results[-1]
