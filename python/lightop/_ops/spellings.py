"""The parts of patterns that several families share, each in the ways that models spell it."""

import math
from collections.abc import Callable
from typing import Any

from lightop._core.patterns import Node, anything, either, number, op, optional, shared, tagged, tensor, vector

X, RESIDUAL = tensor("x"), tensor("residual")
ADDENDS = "x", "residual"


def square(x: Node) -> Node:
    return either(x**2, x * x)


def reciprocal_root(x: Node) -> Node:
    return either(x**-0.5, (x**0.5) ** -1)


def silu(x: Node) -> Node:
    return either(op("silu", x), x * op("sigmoid", x))


def gelu(x: Node) -> Node:
    """Gives the step `approximate`."""
    slope, cubic = math.sqrt(2 / math.pi), 0.044715
    inner = either(slope * (x + cubic * either(x**3, x * x * x)), slope * x * (1 + cubic * square(x)))
    return either(
        tagged(either(op("gelu", x), x * 0.5 * (1 + op("erf", x * math.sqrt(0.5)))), approximate="none"),
        tagged(either(op("gelu_tanh", x), x * 0.5 * (1 + op("tanh", inner))), approximate="tanh"),
    )


def activated(x: Node) -> Node:
    """Any that `bias_act` has. Gives the step `act`, or `approximate` for a GELU, and perhaps `act_param`."""
    plain = ("relu", "relu6", "sigmoid", "tanh", "hardswish", "mish", "softrelu")
    return either(
        gelu(x),
        tagged(silu(x), act="silu"),
        tagged(x * op("sigmoid", 1.702 * x), act="quick_gelu"),
        tagged(square(shared("rectified", op("relu", x))), act="squared_relu"),
        *(tagged(op(act, x, number("act_param")), act=act) for act in ("leaky_relu", "elu")),
        *(tagged(op(act, x), act=act) for act in plain),
    )


def linear(x: Node, name: str) -> Node:
    """A linear layer. Gives the step `<name>_weight`, `<name>_is_in_out` and, unless it has none, `<name>_bias`.

    The weight is [in, out] if `<name>_is_in_out`, and else [out, in].
    """
    weight, bias, order = tensor(f"{name}_weight"), optional(f"{name}_bias"), anything(f"{name}_is_in_out")
    # A kit may read a layer as a product that hands its bias on.
    parts = shared(f"{name} parts", op("product", x, weight, bias, order))
    return either(
        op("add_bias", op("piece", parts, 0), op("piece", parts, 1)),
        op("linear", x, weight, None, order) + vector(f"{name}_bias"),
        op("linear", x, weight, bias, order),
    )


def biased(x: Node) -> Node:
    """Perhaps with `input_bias`, and then perhaps a `view`. `with_view` undoes the latter."""
    total = either(op("add_bias", x, optional("input_bias")), x + vector("input_bias"))
    return either(op("reshape", total, anything("view")), total, x)


def by_channel(parameter: Node) -> Node:
    """A vector, shaped for the channels of a batch of images."""
    return either(
        op("item", parameter, (slice(None), None, None)),
        op("item", parameter, (None, slice(None), None, None)),
        op("item", parameter, (..., None, None)),
        op("reshape", parameter, either((-1, 1, 1), (1, -1, 1, 1))),
        op("unsqueeze", op("unsqueeze", parameter, either(-1, 1)), either(-1, 1, 2)),
    )


def dropout(x: Node) -> Node:
    return op("dropout", x, anything("p"), anything("training"))


def dropped(x: Node) -> Node:
    return either(dropout(x), x)


def scaled(x: Node) -> Node:
    return either(x * anything("scale"), x / anything("divisor"), x)


def filled(x: Node) -> Node:
    """Perhaps with `fill` where `hidden`."""
    fills = (op(name, x, anything("hidden"), anything("fill")) for name in ("masked_fill", "masked_fill_if_given"))
    return either(*fills, x)


def path_dropped(x: Node) -> Node:
    """Drop path. Gives the step `keep` and `scale_by_keep`."""
    keep, ones = number("keep"), either((1,), op("tuple", 1)) * (op("ndim", x) - 1)
    by_sample = op("concatenate", op("tuple", op("item", op("shape", x), 0)), ones)
    kept = either(op("bernoulli", op("empty", by_sample), keep), op("floor", keep + op("rand", by_sample)))
    return either(tagged(x * kept / keep, scale_by_keep=True), tagged(x * kept, scale_by_keep=False))


def are_numbers(*values: Any) -> bool:
    return all([isinstance(value, (int, float)) for value in values])


def with_view(x: Any, input_bias: Any, view: Any) -> Any:
    """`x` in its view, if the bias then lies along its last axis. Else None."""
    if input_bias is None:
        return x if view is None else x.reshape(view)
    width = list(x.shape)[-1:]
    if not width or list(input_bias.shape) != width:
        return None
    if view is None:
        return x
    viewed = x.reshape(view)
    return viewed if list(viewed.shape)[-1:] == width else None


def no_wider(kit: Any, bias: Any, dtype: Any) -> Any:
    """A linear layer's bias comes uncast, and under autocast a function would widen its sum to that."""
    return bias if dtype == kit.FLOAT32 else kit.cast(bias, dtype)


def before_casts(node: Node) -> Node:
    return before_casts(node.args[0]) if node.op in ("cast", "same") else node


def in_memory_order(kit: Any, x: Any, function: Callable[[Any], Any]) -> Any:
    """Elementwise code keeps the order of its input's axes in memory, and a later view may count on that."""
    if not kit.is_permuted(x):
        return function(x)
    order = kit.memory_order(x)
    return function(x.permute(order)).permute([order.index(axis) for axis in range(len(order))])


def are_in_rows(kit: Any, x: Any, residual: Any) -> bool:
    return bool(kit.have_one_shape(x, residual) and not kit.is_permuted(x) and not kit.is_permuted(residual))
