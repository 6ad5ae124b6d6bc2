"""Chooses each token's experts, and weighs them."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.common import OUT_DTYPE, ROWS

__all__ = ["moe_route"]


class RouteScore(IntEnum):
    softmax = 0
    sigmoid = 1


_SCORES = {name: int(score) for name, score in RouteScore.__members__.items()}

TOP_K = Attr("top_k", "int")
SCORE = Attr("score", "int", 0, choices=RouteScore)
NORMALIZE, SCALE = Attr("normalize", "bool", True), Attr("scale", "float", 1.0)
GROUPS, GROUP_TOP_K = Attr("groups", "int", 1), Attr("group_top_k", "int", 1)
TOP_GROUPS = Attr("top_groups", "int", 0)  # or all of them

EXPERTS, SLOTS = Axes("experts"), Axes("slots", derived=TOP_K)
LOGITS = Input("logits", (ROWS, EXPERTS), differentiable=True)
IDS = Output("topk_ids", (ROWS, SLOTS), ("int64",))
_GROUP_SIZE = EXPERTS.extent // GROUPS

OPS = (
    Op(
        name="moe_route",
        kernel="moe_route",
        inputs=(LOGITS, Input("bias", (EXPERTS,), optional=True)),
        outputs=(Output("topk_weights", IDS.shape, (OUT_DTYPE, "float32"), differentiable=True), IDS),
        attrs=(TOP_K, SCORE, NORMALIZE, SCALE, GROUPS, TOP_GROUPS, GROUP_TOP_K, OUT_DTYPE),
        checks=(
            Check(TOP_K >= 1, "top_k", "be at least 1", TOP_K),
            Check(EXPERTS.extent >= TOP_K, "top_k", ("be at most the ", EXPERTS.extent, " experts"), TOP_K),
            Check(SCALE.is_finite(), "scale", "be finite", SCALE),
            Check(GROUPS >= 1, "groups", "be at least 1", GROUPS),
            Check((EXPERTS.extent % GROUPS).equals(0), "groups", ("divide the ", EXPERTS.extent, " experts"), GROUPS),
            Check((TOP_GROUPS >= 0) & (TOP_GROUPS <= GROUPS), "top_groups", ("be from 1 to ", GROUPS), TOP_GROUPS),
            Check(
                TOP_GROUPS.equals(0) | (_GROUP_SIZE * TOP_GROUPS >= TOP_K),
                "top_k",
                ("be at most the ", _GROUP_SIZE * TOP_GROUPS, " experts of the chosen groups"),
                TOP_K,
            ),
            Check(GROUP_TOP_K.equals(1) | GROUP_TOP_K.equals(2), "group_top_k", "be 1 or 2", GROUP_TOP_K),
            Check(_GROUP_SIZE >= GROUP_TOP_K, "group_top_k", "be at most a group's experts", GROUP_TOP_K),
        ),
        shardable=(ROWS,),
        backward=Backward(
            saves=(LOGITS, IDS),
            attrs=(TOP_K, SCORE, NORMALIZE, SCALE),
            restores=lambda saved: {"chosen": saved["topk_ids"]},
        ),
    ),
)


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    group_top_k: int = 1,
    out_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and the int64 ids, each `[..., top_k]`, of the best experts by logits `[..., experts]`, best first.

    `score` is "softmax" or "sigmoid". A weight is `scale` times its score, divided by the sum of the chosen scores if
    `normalize`. `bias [experts]` is added to the scores for the choice alone, and gets no gradient. With `top_groups`,
    experts come from only that many of `groups` equal runs, which are ranked by the sum of their best `group_top_k`.
    Ties go to the lower id. The weights have `out_dtype`, else float32.
    """
    backend = backend_of(logits)
    options = choose("moe_route", "score", score, _SCORES), normalize, scale
    grouping = groups, 0 if top_groups is None else top_groups, group_top_k
    if bias is not None and backend.wants_gradient(bias):
        bias = bias.detach()
    weights, ids = backend.call("moe_route", logits, bias, top_k, *options, *grouping, out_dtype)
    return weights, ids


def _in_best_groups(stock: Stock, keys: Any, groups: int, top_groups: int, group_top_k: int) -> Any:
    *rows, experts = backend_of(keys).tracing.extents(keys)
    grouped = keys.reshape([*rows, groups, experts // groups])
    best = grouped.topk(group_top_k, -1)[0].sum(-1).topk(top_groups, -1)[1]
    is_closed = (best.unsqueeze(-2) != stock.arange(groups, keys).unsqueeze(-1)).all(-1, keepdim=True)
    return grouped.masked_fill(is_closed, -math.inf).reshape([*rows, experts])


def _formula(
    stock: Stock,
    logits: Any,
    top_k: int,
    score: str | int,
    normalize: bool,
    bias: Any,
    scale: float,
    groups: int,
    top_groups: int | None,
    group_top_k: int,
    out_dtype: Dtype | None,
    chosen: Any = None,
) -> tuple[Any, Any]:
    """A second derivative gives the ids that were `chosen`, since the frameworks break ties in their own ways."""
    logits, is_softmax = stock.widened(logits), score in ("softmax", RouteScore.softmax)
    scores = stock.functional.softmax(logits, -1) if is_softmax else logits.sigmoid()
    if chosen is None:
        keys = scores.detach() if bias is None else scores.detach() + stock.cast(bias.detach(), scores.dtype)
        keys = _in_best_groups(stock, keys, groups, top_groups, group_top_k) if top_groups else keys
        chosen = stock.cast(keys.topk(top_k, -1)[1], stock.library.int64)
    weights = stock.gather(scores, scores.ndim - 1, chosen)
    weights = weights / (weights.sum(-1, keepdim=True) + (0 if is_softmax else 1e-20)) if normalize else weights
    weights = weights if scale == 1 else weights * scale
    return weights if out_dtype is None else stock.cast(weights, out_dtype), chosen


# In 16 bits, random logits would have ties.
def _by_softmax(make: Maker, shape: Extents) -> Arguments:
    return {"logits": make.normal(shape, "float32"), "top_k": min(8, -(-shape[-1] // 4))}


def _by_groups(make: Maker, shape: Extents) -> Arguments:
    grouping = {"groups": 8, "top_groups": 4, "group_top_k": 2} if shape[-1] % 16 == 0 else {}
    bias = make.constant(shape[-1:], "float32") * 0.1
    return _by_softmax(make, shape) | {"score": "sigmoid", "bias": bias, "scale": 2.5, **grouping}


FORMULAS = (
    Formula(
        moe_route,
        _formula,
        Example(_by_softmax, (24, 60), (8192, 128)),
        Example(_by_groups, (24, 64), (8192, 256), variant="in groups"),
        results=(),
    ),
)
OP_FORMULAS = {"moe_route": _formula}
