"""`fused_experts` on float weights: one op where the teller says that it wins, else the framework's matmuls."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

from lightop._core.arguments import choose, type_error
from lightop._core.backend import backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import activation_arguments
from lightop._ops.elementwise.activation import MLP_ACT_CODES
from lightop._ops.quant_gemm import routed

from . import verdicts
from .declarations import SUFFIXES
from .dense import activated, linear, weight

_NAME = "fused_experts"


class Options(NamedTuple):
    """Those of `fused_experts` that only float weights have, with their defaults."""

    b1: Any = None
    b2: Any = None
    act: str = "silu"
    act_param: float | None = None
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    weight_layout: str = "out_in"

    def require_defaults(self) -> None:
        for name, value, default in zip(self._fields, self, Options(), strict=True):
            if value is not default and (default is None or value != default):
                raise ValueError(f"lightop.{_NAME}: {name} must be {default!r} for packed experts")


def float_experts(x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, options: Options) -> Any:
    """`x` is in autocast's dtype already. The op rounds the weights to that itself, and keeps no copies."""
    backend, limit = backend_of(x), options.limit
    op = "float_experts" + choose(_NAME, "weight_layout", options.weight_layout, SUFFIXES)
    activation = activation_arguments(_NAME, options.act, options.act_param, MLP_ACT_CODES)
    if limit is not None and not isinstance(limit, Real):
        raise type_error(_NAME, "limit", "a number or None", limit)
    if limit is not None and not limit > 0:
        raise ValueError(f"lightop.{_NAME}: limit must be positive, got {limit}")
    numbers = *activation, 0.0 if limit is None else limit, options.up_offset
    tensors = x, w1, w2, topk_weights, topk_ids, options.b1, options.b2
    if not verdicts.runs_as_op(op, tensors, numbers) and backend.tensors.can_be_read(topk_ids):
        routes = routed.routes_of(topk_ids, w1.shape[0])
        # With no slot routed, nothing would join the weights to the result. An id that is too high needs the op too.
        if routes.starts[0] < routes.starts[-1] == math.prod(topk_ids.shape) and _lowest(topk_ids, routes) >= -1:
            gate = _own_gate if options[4:7] == (None, 0.0, False) else gate_formula
            return _by_expert(backend.stock, x, w1, w2, topk_weights, routes, options, gate)
    return backend.call(op, *tensors, *numbers, options.interleaved)[0]


def _lowest(topk_ids: Any, routes: routed.Routes) -> int:
    return int(topk_ids.min()) if routes.starts[0] else 0


def gate_formula(stock: Stock, pre: Any, options: Options) -> Any:
    if options.interleaved:
        gate, up = stock.viewable(pre).reshape([*pre.shape[:-1], pre.shape[-1] // 2, 2]).unbind(-1)
    else:
        gate, up = stock.viewable(pre).chunk(2, -1)
    if (limit := options.limit) is not None:
        gate, up = _at_most(stock, gate, limit), -_at_most(stock, -_at_most(stock, up, limit), limit)
    up = up + options.up_offset if options.up_offset else up
    return activated(stock, gate, options.act, options.act_param) * up


def _at_most(stock: Stock, x: Any, limit: float) -> Any:
    """With PyTorch's gradient at the limit, which is 1."""
    return stock.library.where(x > limit, stock.library.full_like(x, limit), x)


def _own_gate(stock: Stock, pre: Any, options: Options) -> Any:
    activation = activation_arguments(_NAME, options.act, options.act_param, MLP_ACT_CODES)
    return backend_of(pre).call("bias_glu", pre, None, *activation, False, None)[0]


def _by_expert(
    stock: Stock,
    x: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    routes: routed.Routes,
    options: Options,
    gate: Callable[..., Any],
) -> Any:
    """Each expert multiplies its own rows. Indexing in place of `unbind` would give each a gradient for all."""
    first, second, b1, b2 = (
        [None] * w1.shape[0] if each is None else stock.viewable(each).unbind(0)
        for each in (w1, w2, options.b1, options.b2)
    )
    is_in_out, unrouted = options.weight_layout == "in_out", routes.starts[0]
    counts = {e: end - start for e, (start, end) in enumerate(itertools.pairwise(routes.starts)) if end > start}
    select = stock.library.index_select
    parts = stock.viewable(select(x, 0, routes.tokens[unrouted:])).split(list(counts.values()), 0)
    results = [
        linear(
            stock, gate(stock, linear(stock, part, first[e], b1[e], is_in_out), options), second[e], b2[e], is_in_out
        )
        for e, part in zip(counts, parts, strict=True)
    ]
    weights = select(topk_weights.flatten(), 0, routes.slots[unrouted:]).unsqueeze(-1)
    rows = stock.library.concat(results, 0)
    rows = rows * weights if rows.dtype == weights.dtype else stock.widened(rows) * stock.widened(weights)
    if unrouted:
        rows = stock.library.concat([rows.new_zeros([unrouted, rows.shape[-1]]), rows], 0)
    by_slot = select(rows, 0, routes.places).reshape([x.shape[0], routes.top_k, rows.shape[-1]])
    return stock.cast(by_slot.sum(1), x.dtype)


def formula(stock: Stock, x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, options: Options) -> Any:
    """It sorts the slots on the host, where it can."""
    if not isinstance(topk_ids, routed.Routes) and not backend_of(x).tensors.can_be_read(topk_ids):
        return _op_formula(stock, x, w1, w2, topk_weights, topk_ids, **options._asdict())
    rows = x if stock.computes_in(x) else stock.widened(x)
    weights = topk_weights if stock.computes_in(topk_weights) else stock.widened(topk_weights)
    return stock.cast(
        _by_expert(stock, rows, w1, w2, weights, routed.routes_of(topk_ids, w1.shape[0]), options, gate_formula),
        x.dtype,
    )


def _op_formula(stock: Stock, x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, **named: Any) -> Any:
    """Every expert takes every token, with zeros for those that are not its own, so that any transform can follow."""
    options, where = Options(**{name: named[name] for name in Options._fields}), stock.library.where
    is_out_in = options.weight_layout == "out_in"
    chosen = topk_ids == stock.arange(w1.shape[0], x).reshape([-1, 1, 1])
    is_own = chosen.any(-1, keepdim=True)

    def project(rows: Any, weights: Any, biases: Any) -> Any:
        product = stock.matmul(rows, weights, is_out_in)
        return where(is_own, product if biases is None else product + biases.unsqueeze(1), 0.0)

    results = project(gate_formula(stock, project(where(is_own, x, 0.0), w1, options.b1), options), w2, options.b2)
    y = (results * where(chosen, topk_weights, 0.0).sum(-1, keepdim=True)).sum(0)
    return where(((topk_ids < -1) | (topk_ids >= w1.shape[0])).any(-1, keepdim=True), math.nan, y)


OP_FORMULAS = {
    "float_experts" + suffix: functools.partial(_op_formula, weight_layout=layout)
    for layout, suffix in SUFFIXES.items()
}


def _arguments(make: Maker, shape: Extents) -> Arguments:
    tokens, width, experts = math.prod(shape[:-1]), shape[-1], routed.EXPERTS
    weights = {"w1": weight(make, experts, 2 * width, width), "w2": weight(make, experts, width, width)}
    slots = tokens, routed.TOP_K
    routing = {"topk_weights": make.normal(slots), "topk_ids": make.integers(slots, 0, experts)}
    return {"x": make.normal((tokens, width)), **weights, **routing}


def _for_peers(stock: Stock, given: Arguments) -> Arguments:
    return {"topk_ids": routed.routes_of(given["topk_ids"], routed.EXPERTS)}


EXAMPLE = Example(_arguments, (300, 72), variant="float", dtypes=ON_TENSOR_CORES, for_peers=_for_peers)
