"""Where `optimize` finds a router: the largest of some scores, with their ids, and perhaps divided by their sum."""

import math
from typing import Any

from lightop._core.patterns import (
    Node,
    anything,
    beside,
    either,
    fusion,
    number,
    op,
    output,
    shared,
    tagged,
    tensor,
    vector,
)

from .route import moe_route

# Each choice is a pass over the row, so sampling from a vocabulary is left to the framework's top-k.
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 32

_LOGITS, _K = tensor("logits"), number("top_k")
_SCORES = either(op("softmax", _LOGITS, number("softmax_axis")), tagged(op("sigmoid", _LOGITS), score="sigmoid"))


def _part(results: Node, index: int) -> Node:
    return either(op("piece", results, index), op("item", results, index))


def _best(keys: Node) -> Node:
    return shared("best", op("topk", keys, _K, number("topk_axis")))


def _finished(weights: Node) -> Node:
    chosen = shared("chosen", weights)
    total = op("sum", chosen, number("sum_axis"))
    normalised = either(tagged(chosen / either(total + 1e-20, total), normalize=True), weights)
    return either(normalised * number("scale"), normalised)


def _with_ids(weights: Node, best: Node) -> Node:
    return beside(weights, "ids", _part(best, 1))


def _in_best_groups(keys: Node) -> Node:
    """As DeepSeek-V3 has it."""
    keys = shared("keys", keys)
    runs = op("topk", op("reshape", keys, anything("grouped_shape")), 2, -1)
    of_groups = shared("of groups", op("total", _part(runs, 0), -1))
    best = _part(op("topk", of_groups, number("top_groups"), -1), 1)
    is_open = op("unsqueeze", op("scatter", op("zeros_like", of_groups), 1, best, 1), -1)
    spread = op("reshape", op("expand", is_open, anything("expanded_shape")), anything("flat_shape"))
    return op("masked_fill", keys, op("invert", op("bool", spread)), -math.inf)


_KEPT_SCORES = shared("scores", _SCORES)
_BIASED = _KEPT_SCORES + either(vector("bias"), tensor("bias"))
_IDS = output("ids", _part(_best(either(_in_best_groups(_BIASED), _BIASED)), 1))
ROUTER = either(
    _with_ids(_finished(_part(_best(_SCORES), 0)), _best(_SCORES)),
    _with_ids(tagged(op("softmax", _part(_best(_LOGITS), 0), number("softmax_axis")), normalize=True), _best(_LOGITS)),
    _finished(op("gather", _KEPT_SCORES, number("gather_axis"), _IDS)),
)


@fusion("router", ROUTER)
def routed(
    kit: Any,
    layer: Any,
    dtype: Any,
    logits: Any,
    top_k: int,
    ids_dtype: Any,
    wants_ids: bool,
    score: str = "softmax",
    normalize: bool = False,
    scale: float = 1.0,
    bias: Any = None,
    top_groups: int | None = None,
    grouped_shape: Any = None,
    expanded_shape: Any = None,
    flat_shape: Any = None,
    **axes: int,
) -> Any:
    rank = logits.ndim
    if rank == 0 or any([axis not in (-1, rank - 1) for axis in axes.values()]) or kit.backend.splitting.layout(logits):
        return None
    experts, options = logits.shape[-1], {}
    if type(top_k) is not int or not 0 < top_k <= min(experts, _MOST_CHOSEN) or experts > _MOST_EXPERTS:
        return None
    if bias is not None and list(bias.shape) != [experts]:
        return None
    # 16-bit logits often tie. A GPU's top-k then takes the lower ids, as the kernel does, but the CPU's has no rule.
    if logits.dtype != kit.FLOAT32 and not logits.is_cuda:
        return None
    if top_groups is not None:
        groups = grouped_shape[1] if len(grouped_shape) == 3 else 0
        size = experts // groups if groups > 0 else 0
        shapes = tuple(grouped_shape), tuple(expanded_shape), tuple(flat_shape)
        if rank != 2 or groups * size != experts or shapes != ((-1, groups, size), (-1, groups, size), (-1, experts)):
            return None
        if size < 2 or not 0 < top_groups <= groups or top_k > top_groups * size:
            return None
        options = {"groups": groups, "top_groups": top_groups, "group_top_k": 2}
    results = moe_route(
        logits, top_k, score=score, normalize=normalize, bias=bias, scale=scale, out_dtype=dtype, **options
    )
    return results if wants_ids else results[0]
