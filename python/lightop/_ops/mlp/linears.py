"""Linear layers on one input, as attention's q, k and v are: one op where the teller says that it wins."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock

from . import verdicts
from .declarations import LINEARS, SUFFIXES
from .dense import linear, operands, weight

__all__ = ["linears"]


def linears(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None = None,
    w2: Tensor | None = None,
    b2: Tensor | None = None,
    w3: Tensor | None = None,
    b3: Tensor | None = None,
    *,
    weight_layout: str = "out_in",
) -> tuple[Tensor, ...]:
    """`x @ w.T + b` for each of up to three layers, in x's dtype, as one node of autograd's graph.

    `weight_layout` is as for `mlp`.
    """
    count = 3 if w3 is not None or b3 is not None else 2 if w2 is not None or b2 is not None else 1
    backend, biases = backend_of(x), (b1, b2, b3)[:count]
    op, x, weights = operands("linears", LINEARS[count - 1], x, (w1, w2, w3)[:count], weight_layout)
    layers = list(zip(weights, biases, strict=True))
    tensors = x, *[each for layer in layers for each in layer]
    if verdicts.runs_as_op(op, tensors, ()):
        return tuple(backend.call(op, *tensors))
    return tuple([linear(backend.stock, x, *layer, op not in LINEARS) for layer in layers])


def if_faster(dtype: Any, x: Any, parameters: Sequence[Any], layouts: Sequence[bool]) -> Any:
    """In place of stock layers whose results have that dtype, or None. `parameters` has each one's weight and bias."""
    backend, op = backend_of(x), verdicts.fast_op(LINEARS[len(layouts) - 1], dtype, x, parameters, layouts)
    return None if op is None else backend.call(op, backend.cast(x, dtype), *parameters)


def _formula(stock: Stock, x: Any, weight_layout: str, **given: Any) -> Any:
    layers = [(given[f"w{at}"], given[f"b{at}"]) for at in (1, 2, 3) if given.get(f"w{at}") is not None]
    return tuple([stock.linear(x, *layer, weight_layout == "in_out") for layer in layers])


def _arguments(make: Maker, shape: Extents) -> Arguments:
    weights = {f"w{at}": weight(make, shape[-1], shape[-1]) for at in (1, 2, 3)}
    return {"x": make.normal(shape), **weights, **{f"b{at}": make.normal(shape[-1:]) for at in (1, 2, 3)}}


_EXAMPLE = Example(_arguments, (3, 50, 72), (2, 2048, 768), dtypes=ON_TENSOR_CORES)
_FORMULA = Formula(linears, _formula, _EXAMPLE, results=("x",) * len(LINEARS))
FORMULAS = (_FORMULA,)
OP_FORMULAS = {
    name + suffix: functools.partial(_FORMULA.of_op, weight_layout=layout)
    for name in LINEARS
    for layout, suffix in SUFFIXES.items()
}
