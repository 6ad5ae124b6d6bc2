"""What the operators that all three frameworks share compute, as nodes. A kit adds its framework's own.

A meaning takes a call's arguments, as values of the program or as its own defaults. It raises `Unknown` or
`TypeError` for a call that it does not describe, which then stays opaque.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from lightop._core.patterns import Node, op

from .program import Unknown, Value

Meaning = Callable[..., Node]
# The constants whose values the meaning at work has taken for granted.
assumptions: ContextVar[list[Value]] = ContextVar("assumptions")


def known(argument: Any) -> Any:
    if not isinstance(argument, Value):
        return argument
    if argument.op == "tuple":
        return tuple(map(known, argument.args))
    require(argument.is_constant)
    assumptions.get().append(argument)
    return argument.value


def is_none(argument: Any) -> bool:
    """False too if that is not known."""
    if not isinstance(argument, Value):
        return argument is None
    if argument.is_constant and argument.value is None:
        assumptions.get().append(argument)
    return argument.is_constant and argument.value is None


def require(condition: bool) -> None:
    if not condition:
        raise Unknown


def in_place(result: Node, target: Any, condition: Any = True) -> Node:
    return op("in_place", result, target) if known(condition) else result


def stateful(result: Node, condition: Any) -> Node:
    """For an operator that may update a layer's buffers."""
    return op("stateful", result) if known(condition) else result


def autocast_as(operator: str, result: Node) -> Node:
    """For an operator that autocast may run in float32."""
    return Node(result.op, result.args, operator)


def power(x: Node, exponent: Any) -> Node:
    return autocast_as("power", x**exponent)


def _axis(dim: Any, axis: Any, keepdim: Any) -> int | tuple[int, ...]:
    given = known(axis if dim is None else dim)
    axes: tuple[int, ...] = given if isinstance(given, tuple) else (given,)
    require(len(axes) > 0 and all(type(each) is int for each in axes) and known(keepdim) is True)
    return axes[0] if len(axes) == 1 else tuple(sorted(axes))


def _mean(x: Node, dim: Any = None, keepdim: Any = False, *, axis: Any = None) -> Node:
    return autocast_as("mean", op("mean", x, _axis(dim, axis, keepdim)))


def _sum(x: Node, dim: Any = None, *, keepdim: Any = False, axis: Any = None) -> Node:
    if known(keepdim) is False:
        return autocast_as("sum", op("total", x, _axis(dim, axis, True)))
    return autocast_as("sum", op("sum", x, _axis(dim, axis, keepdim)))


def _length(x: Node, p: Any = 2, dim: Any = None, keepdim: Any = False, *, axis: Any = None) -> Node:
    along = _axis(dim, axis, keepdim)
    require(known(p) == 2 and type(along) is int)  # over two axes it may be a matrix's norm
    return autocast_as("norm", op("length", x, along))


def _clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    require(is_none(max) and not is_none(min))
    return op("at_least", x, min)


def _variance(
    x: Node, dim: Any = None, unbiased: Any = True, keepdim: Any = False, *, axis: Any = None, correction: Any = None
) -> Node:
    require(known(unbiased) is False if correction is None else known(correction) == 0)
    return op("variance", x, _axis(dim, axis, keepdim))


def _cast(x: Node, dtype: Any) -> Node:
    if dtype.op == "device":
        return op("moved", x)
    require(dtype.op == "dtype" or dtype.is_constant)  # matching makes sure of a float's
    return op("cast", x, dtype)


def _is_width_of(extent: Node, x: Node) -> bool:
    if extent.op != "item" or extent.args[0].op != "shape" or known(extent.args[1]) != -1:
        return False
    return extent.args[0].args[0] is x or (x.op == "cast" and _is_width_of(extent, x.args[0]))


def _reshape(x: Node, *shape: Any) -> Node:
    extents = shape[0].args if len(shape) == 1 and shape[0].op == "tuple" else shape
    if len(extents) == 2 and _is_width_of(extents[1], x) and known(extents[0]) == -1:
        return op("rows", x)
    return op("reshape", x, shape[0] if len(shape) == 1 else tuple(map(known, shape)))


def activation(name: str) -> Meaning:
    return lambda x, inplace=False, name_=None: in_place(op(name, x), x, inplace)


def gelu(x: Node, approximate: Any = "none", name: Any = None) -> Node:
    require(known(approximate) in ("none", "tanh", False, True))
    return op("gelu_tanh" if known(approximate) in ("tanh", True) else "gelu", x)


def softplus(x: Node, beta: Any = 1, threshold: Any = 20, name: Any = None) -> Node:
    require(known(beta) == 1 and known(threshold) >= 20)  # beyond that it is x, to float32's precision
    return autocast_as("softrelu", op("softrelu", x))


def elu(x: Node, alpha: Any = 1.0, inplace: Any = False, *, name: Any = None) -> Node:
    return in_place(op("elu", x, alpha), x, inplace)


def normalize(x: Node, p: Any = 2, dim: Any = 1, eps: Any = 1e-12) -> Node:
    require(known(p) == 2 and type(known(dim)) is int)
    return autocast_as("norm", op("normalize", x, dim, eps))


def hardtanh(x: Node, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = False) -> Node:
    require((known(min_val), known(max_val)) == (0, 6))
    return in_place(op("relu6", x), x, inplace)


def dropout(x: Node, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Node:
    return in_place(op("dropout", x, p, training), x, inplace)


def layer_norm(x: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Node:
    normalised = autocast_as("layer_norm", op("layer_norm", x, normalized_shape, eps))
    return normalised if is_none(weight) and is_none(bias) else op("affine", normalised, weight, bias)


def rms_norm(x: Node, normalized_shape: Any, weight: Any, eps: Any) -> Node:
    normalised = autocast_as("rms_norm", op("rms_norm", x, normalized_shape, eps))
    return normalised if is_none(weight) else op("affine", normalised, weight, None)


def group_norm(
    x: Node, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5, data_format: Any = "NCHW"
) -> Node:
    return autocast_as("group_norm", op("group_norm", x, num_groups, weight, bias, eps, data_format))


def linear(x: Node, weight: Any, bias: Any, is_in_out: bool) -> Node:
    return op("linear", x, weight, None if is_none(bias) else bias, is_in_out)


def product(x: Node, weight: Any, bias: Any, is_in_out: bool) -> Node:
    """For a kit's function that gives a linear layer's result, and a bias that is still to be added or None."""
    return op("product", x, weight, bias, is_in_out)


def matmul(x: Node, other: Any, transpose_x: Any = False, transpose_y: Any = False) -> Node:
    require(known(transpose_x) is False)
    return op("matmul", x, other, known(transpose_y))


def softmax(x: Node, dim: Any = None, _stacklevel: Any = 3, *, dtype: Any = None, axis: Any = None) -> Node:
    weights = autocast_as("softmax", op("softmax", x, axis if dim is None else dim))
    return weights if is_none(dtype) else _cast(weights, dtype)


def _topk(x: Node, k: Any, dim: Any = -1, largest: Any = True, sorted: Any = True, *, axis: Any = None) -> Node:
    require(known(largest) is True)
    return op("topk", x, k, dim if axis is None else axis)


def gather(input: Node, dim: Any, index: Any) -> Node:
    return op("gather", input, dim, index)


def cross_entropy(
    logits: Node, targets: Any, weight: Any, ignore_index: Any, reduction: Any, smoothing: Any, is_paddles: bool = False
) -> Node:
    require(is_none(weight))
    loss = op("cross_entropy", logits, targets, ignore_index, reduction, smoothing, is_paddles)
    return autocast_as("cross_entropy", loss)


def _add(x: Node, other: Any) -> Node:
    return op("concatenate", x, other) if x.op == "tuple" else x + other


def _chunk(x: Node, chunks: Any, dim: Any = 0, *, axis: Any = None) -> Node:
    return op("chunk", x, chunks, dim if axis is None else axis)


def _joining(name: str) -> Meaning:
    def meaning(tensors: Node, dim: Any = 0, *, axis: Any = None) -> Node:
        require(tensors.op == "tuple")
        return op(name, *tensors.args, known(dim if axis is None else axis))

    return meaning


def _permute(x: Node, *axes: Any, perm: Any = None) -> Node:
    order = known(perm if not axes else axes[0]) if len(axes) < 2 else tuple(map(known, axes))
    require(isinstance(order, tuple) and all(type(axis) is int for axis in order))
    moved = tuple(place for place, axis in enumerate(order) if axis % len(order) != place)
    return op("transpose", x, moved) if len(moved) == 2 else op("permute", x, order)


def _transpose(x: Node, *axes: Any, perm: Any = None) -> Node:
    """Of two axes, or as Paddle has it."""
    if len(axes) != 2:
        return _permute(x, *axes, perm=perm)
    return op("transpose", x, tuple(sorted(map(known, axes))))


def _flatten(x: Node, start_dim: Any = 0, end_dim: Any = -1) -> Node:
    return op("flatten", x, known(start_dim), known(end_dim))


def glu(x: Node, dim: Any = -1, *, axis: Any = None) -> Node:
    return op("glu", x, dim if axis is None else axis)


def _unary(name: str) -> Meaning:
    return lambda x: op(name, x)


# Each is a tensor's method and a function of the framework, where those exist.
OPERATORS: dict[str, Meaning] = {
    "add": _add,
    **dict.fromkeys(("sub", "subtract"), lambda x, other: x - other),
    **dict.fromkeys(("mul", "multiply"), lambda x, other: x * other),
    **dict.fromkeys(("div", "divide", "true_divide"), lambda x, other: x / other),
    "pow": power,
    "square": lambda x: power(x, 2),
    "rsqrt": lambda x: power(x, -0.5),
    "sqrt": lambda x: x**0.5,
    "reciprocal": lambda x: power(x, -1),
    "mean": _mean,
    "sum": _sum,
    "norm": _length,
    **dict.fromkeys(("clamp", "clamp_min", "clip"), _clamp),
    "unsqueeze": lambda x, dim: op("unsqueeze", x, known(dim)),
    "var": _variance,
    "reshape": _reshape,
    "chunk": _chunk,
    **dict.fromkeys(("matmul", "bmm"), matmul),
    "softmax": lambda x, dim=None, *, dtype=None, axis=None: softmax(x, dim, dtype=dtype, axis=axis),
    "topk": _topk,
    **{name: _unary(name) for name in ("zeros_like", "empty_like")},
    "masked_fill": lambda x, mask, value: op("masked_fill", x, mask, value),
    "unbind": lambda x, dim=0, *, axis=None: op("unbind", x, known(dim if axis is None else axis)),
    "flatten": _flatten,
    "unflatten": lambda x, dim, sizes: op("unflatten", x, known(dim), known(sizes)),
    "transpose": _transpose,
    "permute": _permute,
    **dict.fromkeys(("cat", "concat"), _joining("cat")),
    "stack": _joining("stack"),
    "//": lambda x, other: op("floordiv", x, other),
    **dict.fromkeys(("cast", "astype"), _cast),
    **{name: _unary(name) for name in ("relu", "sigmoid", "tanh", "erf", "floor", "neg")},
}


def _overwriting(meaning: Meaning) -> Meaning:
    return lambda x, *arguments, **options: in_place(meaning(x, *arguments, **options), x)


METHODS: dict[str, Meaning] = {
    **OPERATORS,
    **{f"{name}_": _overwriting(OPERATORS[name]) for name in ("add", "mul", "div", "relu", "floor", "rsqrt", "pow")},
    **{name: _unary(name) for name in ("contiguous", "bool")},
    "expand": lambda x, *shape: op("expand", x, shape[0] if len(shape) == 1 else tuple(map(known, shape))),
    "gather": gather,
    "scatter_": lambda x, dim, index, value: in_place(op("scatter", x, dim, index, value), x),
    "masked_fill_": _overwriting(OPERATORS["masked_fill"]),
    **dict.fromkeys(("to", "type"), _cast),
    "type_as": lambda x, other: op("cast", x, op("dtype", other)),
    "float": lambda x: op("cast", x, "float32"),
    "view": _reshape,
    "dim": _unary("ndim"),
    "size": lambda x, dim=None: op("shape", x) if dim is None else op("item", op("shape", x), dim),
    "new_empty": lambda x, shape: op("empty", shape),
    "bernoulli_": lambda x, p: in_place(op("bernoulli", x, p), x),
}
# Autocast gives them a dtype of its own, and backward keeps their inputs.
PRODUCTS = frozenset({"linear", "product", "convolution", "matmul", "attention"})
ATTRIBUTES = frozenset({"dtype", "shape", "ndim", "device"})
