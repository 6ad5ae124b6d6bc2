"""The dense feed-forward blocks: one op where the teller says that it wins, else matmuls round an activation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import activation_arguments
from lightop._ops.autocast import as_matmul_operands
from lightop._ops.elementwise.activation import MLP_ACT_CODES

from . import verdicts
from .declarations import SUFFIXES

__all__ = ["gated_mlp", "mlp"]


def mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    act: str,
    act_param: float | None = None,
    weight_layout: str = "out_in",
) -> Tensor:
    """`act(x @ w1.T + b1) @ w2.T + b2`, in x's dtype. Either bias may be None, and `act` is as for `bias_act`.

    With `weight_layout="in_out"` the weights are transposed, as Paddle's are.
    """
    backend, activation = backend_of(x), activation_arguments("mlp", act, act_param, MLP_ACT_CODES)
    op, x, (w1, w2) = operands("mlp", "mlp", x, (w1, w2), weight_layout)
    stock = backend.stock
    if verdicts.runs_as_op(op, (x, w1, b1, w2, b2), activation):
        if b2 is None or not (backend.is_tensor(w2) and backend.splitting.layout(w2)):
            y: Tensor = backend.call(op, x, w1, b1, w2, b2, *activation)[0]
            return y
        # Each part of a split weight would add it.
        y = backend.call(op, x, w1, b1, w2, None, *activation)[0]
        return stock.cast(stock.widened(y) + stock.widened(b2), x.dtype)  # type: ignore[no-any-return]
    is_in_out = op != "mlp"
    pre = linear(stock, x, w1, b1, is_in_out)
    hidden = (
        backend.call("bias_relu", pre, None, None)
        if act == "relu"
        else backend.call("bias_act", pre, None, *activation, None)
    )
    y = linear(stock, hidden[0], w2, b2, is_in_out)
    return y


def gated_mlp(
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    act: str = "silu",
    act_param: float | None = None,
    weight_layout: str = "out_in",
) -> Tensor:
    """`(act(x @ gate.T) * (x @ up.T)) @ down.T`, in x's dtype. The options are those of `mlp`."""
    backend, activation = backend_of(x), activation_arguments("gated_mlp", act, act_param, MLP_ACT_CODES)
    op, x, (gate, up, down) = operands("gated_mlp", "gated_mlp", x, (gate, up, down), weight_layout)
    if verdicts.runs_as_op(op, (x, gate, up, down), activation):
        y: Tensor = backend.call(op, x, gate, up, down, *activation)[0]
        return y
    stock, is_in_out = backend.stock, op != "gated_mlp"
    halves = linear(stock, x, gate, None, is_in_out), linear(stock, x, up, None, is_in_out)
    y = linear(stock, backend.call("glu", *halves, *activation, None)[0], down, None, is_in_out)
    return y


def operands(caller: str, op: str, x: Any, weights: Sequence[Any], layout: str) -> tuple[str, Any, Sequence[Any]]:
    """The op and its tensors. Transposed views give way to the weights that they view.

    Autocast casts only x. The op rounds the weights itself, keeps no copies, and gives their gradients in float32.
    """
    backend, suffix = backend_of(x), choose(caller, "weight_layout", layout, SUFFIXES)
    if not suffix and backend.tensors.transpose_to_spare_a_copy(weights[0]) is not None:
        stored = [backend.tensors.transpose_to_spare_a_copy(weight) for weight in weights]
        if all(weight is not None for weight in stored):
            weights, suffix = stored, SUFFIXES["in_out"]
    return op + suffix, as_matmul_operands((x,))[0] if backend.is_tensor(x) else x, weights


def linear(stock: Stock, x: Any, weight: Any, bias: Any, is_in_out: bool) -> Any:
    """The framework's, with the parameters in the dtype of x."""
    return stock.linear(x, stock.cast(weight, x.dtype), None if bias is None else stock.cast(bias, x.dtype), is_in_out)


def activated(stock: Stock, x: Any, act: str, act_param: float | None) -> Any:
    return stock.activations[act](x, activation_arguments("mlp", act, act_param, MLP_ACT_CODES)[1])


def _mlp_formula(stock: Stock, x: Any, w1: Any, b1: Any, w2: Any, b2: Any, weight_layout: str, **act: Any) -> Any:
    is_in_out = weight_layout == "in_out"
    return stock.linear(activated(stock, stock.linear(x, w1, b1, is_in_out), **act), w2, b2, is_in_out)


def _gated_formula(stock: Stock, x: Any, gate: Any, up: Any, down: Any, weight_layout: str, **act: Any) -> Any:
    is_in_out = weight_layout == "in_out"
    hidden = activated(stock, stock.linear(x, gate, None, is_in_out), **act) * stock.linear(x, up, None, is_in_out)
    return stock.linear(hidden, down, None, is_in_out)


def weight(make: Maker, *shape: int) -> Any:
    """One that keeps the size of its input, and wants a gradient."""
    return make.normal(shape, std=shape[-1] ** -0.5)


def _mlp_arguments(make: Maker, shape: Extents) -> Arguments:
    width, inner = shape[-1], 4 * shape[-1]
    first = {"w1": weight(make, inner, width), "b1": make.normal((inner,))}
    return {
        "x": make.normal(shape),
        **first,
        "w2": weight(make, width, inner),
        "b2": make.normal((width,)),
        "act": "gelu",
    }


def _gated_arguments(make: Maker, shape: Extents) -> Arguments:
    width, inner = shape[-1], 3 * shape[-1]
    halves = {name: weight(make, inner, width) for name in ("gate", "up")}
    return {"x": make.normal(shape), **halves, "down": weight(make, width, inner)}


_CHECKED, _TIMED = (3, 50, 72), (2, 2048, 768)
FORMULAS = (
    Formula(mlp, _mlp_formula, Example(_mlp_arguments, _CHECKED, _TIMED, dtypes=ON_TENSOR_CORES)),
    Formula(gated_mlp, _gated_formula, Example(_gated_arguments, _CHECKED, _TIMED, dtypes=ON_TENSOR_CORES)),
)
OP_FORMULAS = {
    formula.name + suffix: functools.partial(formula.of_op, weight_layout=layout)
    for formula in FORMULAS
    for layout, suffix in SUFFIXES.items()
}
