"""Where `optimize` finds a feed-forward block: two linear layers round an activation, or three with a gate."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightop._core.patterns import Node, anything, either, fusion, number, op, optional, shared, tagged, tensor
from lightop._ops.activation import activation_arguments
from lightop._ops.elementwise.activation import MLP_ACT_CODES
from lightop._ops.spellings import X, activated, dropped, linear

from . import verdicts
from .declarations import SUFFIXES


def _projected(hidden: Node) -> Node:
    """A later step may have taken the last bias in. This one then stands for the product that hands it on."""
    product = op("product", dropped(hidden), tensor("down_weight"), optional("down_bias"), anything("down_is_in_out"))
    return either(linear(dropped(hidden), "down"), tagged(product, hands_bias_on=True))


def _half(which: int) -> Node:
    halves = shared("halves", op("chunk", linear(X, "up"), 2, number("axis")))
    return shared(f"half {which}", either(op("piece", halves, which), op("item", halves, which)))


def _may_run(found: Mapping[str, Any]) -> bool:
    """Where the kernels can never win, the activation is left to the smaller patterns at no cost."""
    return verdicts.has_fast_kernels() and not found["is_outside_autocast"]


def _may_run_gated(found: Mapping[str, Any]) -> bool:
    biases = [found.get(f"{name}_bias") for name in ("gate", "up", "down")]
    return _may_run(found) and all(each is None or (each.op == "constant" and each.value is None) for each in biases)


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
    """The op's result, or None unless the stock code does all its products in `dtype` and the op is faster."""
    backend, present = kit.backend, [each for each in parameters if each is not None]
    if (p and training) or (any(layouts) and not all(layouts)) or not kit.are_plain(x, *present):
        return None
    narrow = backend.autocast_operand_dtype("matmul", x)
    if narrow != dtype and (narrow is not None or any([each.dtype != dtype for each in (x, *present)])):
        return None
    name += SUFFIXES["in_out" if layouts[0] else "out_in"]
    if not verdicts.is_fast(name, (x, *parameters), dtype):
        return None
    activation = activation_arguments(name, "gelu_tanh" if approximate == "tanh" else act, act_param, MLP_ACT_CODES)
    return backend.call(name, kit.cast(x, dtype), *parameters, *activation)[0]


@fusion("MLP", _projected(activated(shared("pre", linear(X, "up")))), _may_run, replays=True)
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
    # The later step makes the bias's gradient for free.
    late_bias = down_bias if hands_bias_on and kit.backend.wants_gradient(down_bias) else None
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
