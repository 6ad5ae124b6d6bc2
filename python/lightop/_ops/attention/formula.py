"""Attention in the framework's operators: its formula, and with lightop's softmax what runs where fusing does not pay.

Every reshape spells out its extents, so that a mismatch which a graph could not check beforehand fails there instead of
broadcasting.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lightop._core.backend import backend_of
from lightop._core.stock import Stock
from lightop._ops.softmax.ops import masked_softmax, softmax_of_scores, with_later_keys


def attend(
    stock: Stock,
    q: Any,
    k: Any,
    v: Any,
    layout: str,
    scale: float | None,
    bias: Any,
    relative_bias: Any,
    window: int | None,
    key_lengths: Any,
    softcap: float | None,
    sinks: Any,
    softmax: Callable[..., Any] = masked_softmax,
    **options: Any,
) -> Any:
    """`options` are the other arguments of `softmax`."""
    tracing = backend_of(q).tracing
    q, k, v = [stock.permuted(tensor, [layout.index(axis) for axis in "BHSD"]) for tensor in (q, k, v)]
    batch, heads, queries, depth = tracing.extents(q)
    _, kv_heads, keys, _ = tracing.extents(k)
    value_depth = tracing.extents(v)[3]
    scale = max(tracing.constant(q.shape[3]), 1) ** -0.5 if scale is None else scale
    if relative_bias is not None:
        by_position = _by_position(stock, relative_bias, heads, queries, keys)
        bias = by_position if bias is None else by_position + stock.cast(bias, by_position.dtype)
    ends = keys
    if key_lengths is not None:
        ends = stock.cast(stock.viewable(key_lengths), stock.library.int64).reshape([batch, 1, 1, 1])
        is_past_end = stock.arange(keys, q).unsqueeze(1) >= ends
        k, v = k.masked_fill(is_past_end, 0.0), v.masked_fill(is_past_end, 0.0)
    if window is not None or key_lengths is not None:
        hidden = outside_band(stock, queries, keys, ends - queries, ends, options["causal"], window, q)
        given = options["masked_out"]
        options |= {"masked_out": hidden if given is None else stock.library.logical_or(given, hidden), "causal": False}

    if stock.offers("attention", q) and options["seed"] is None and softcap is None and sinks is None:
        hidden, causal = options["masked_out"], options["causal"]
        if causal and (hidden is not None or bias is not None or queries != keys):
            hidden, causal = with_later_keys(stock, hidden, queries, keys, q), False
        y = stock.attention(q, k, v, scale, bias, hidden, causal, options["p"] if options["training"] else 0.0)
    else:
        k, v = k.reshape([batch, kv_heads, keys, depth]), v.reshape([batch, kv_heads, keys, value_depth])
        # The heads that share k and v are stacked, so that those need not be repeated.
        stacked = [batch, kv_heads, heads // kv_heads * queries]
        scores = stock.matmul(q.reshape([*stacked, depth]), k, transpose_b=True).reshape([batch, heads, queries, keys])
        if softcap is not None:
            scores, scale = (scores * (scale / softcap)).tanh(), softcap
        weights = softmax(stock, scores, scale=scale, bias=bias, **options)
        y = stock.matmul(weights.reshape([*stacked, keys]), v).reshape([batch, heads, queries, value_depth])
        if sinks is not None:
            logits = scores * scale if bias is None else scores * scale + stock.cast(bias, scores.dtype)
            y = y * _share_beside_sinks(stock, logits, sinks, options["masked_out"], options["causal"])
    if key_lengths is not None:
        is_invalid = stock.library.logical_or(ends < 0, ends > keys)
        y = y * stock.cast(stock.zeros([batch, 1, 1, 1], q).masked_fill(is_invalid, math.nan) + 1, y.dtype)
    return stock.permuted(y, ["BHSD".index(axis) for axis in layout])


def outside_band(
    stock: Stock, queries: Any, keys: Any, lead: Any, ends: Any, causal: bool, window: int | None, beside: Any
) -> Any:
    """Which keys each query does not see. Query 0 lines up with key `lead`, and the keys stop at `ends`."""
    either, key = stock.library.logical_or, stock.arange(keys, beside)
    hidden, distance = key >= ends, key - (stock.arange(queries, beside).unsqueeze(1) + lead)
    hidden = either(hidden, distance > 0) if causal else hidden
    return hidden if window is None else either(hidden, distance.abs() >= window)


def _share_beside_sinks(stock: Stock, logits: Any, sinks: Any, masked_out: Any, causal: bool) -> Any:
    """The probability that each query leaves to its keys."""
    batch, heads, queries, keys = backend_of(logits).tracing.extents(logits)
    masked_out = with_later_keys(stock, masked_out, queries, keys, logits) if causal else masked_out
    logits = logits if masked_out is None else logits.masked_fill(masked_out, -math.inf)
    column = stock.cast(stock.viewable(sinks), logits.dtype).reshape([1, heads, 1, 1]).tile([batch, 1, queries, 1])
    both = stock.library.concat([logits, column], 3)
    return masked_softmax(stock, both, None, 1, None, False, p=0.0, training=False, seed=None)[..., :-1].sum(3)[
        ..., None
    ]


def zeros_that_depend_on(stock: Stock, shape: Sequence[int], first: Any, *others: Any) -> Any:
    """The result of a call without scores. Sums of nothing give each input its gradient of zeros."""
    inputs = [each for each in (first, *others) if each is not None]
    return stock.cast(stock.zeros(shape, first) + sum(each.flatten()[:0].sum() for each in inputs), first.dtype)


def attend_packed(stock: Stock, qkv: Any, num_heads: int, by_head: bool, **others: Any) -> Any:
    outer, inner, width = backend_of(qkv).tracing.extents(qkv)
    row = [num_heads, width // num_heads] if by_head else [3, num_heads, width // (3 * num_heads)]
    q, k, v = thirds(stock.viewable(qkv).reshape([outer, inner, *row]))
    return attend(stock, q, k, v, **others).reshape([outer, inner, width // 3])


def thirds(qkv: Any) -> Any:
    """q, k and v, from [..., H, 3 * D] or [..., 3, H, D]."""
    return qkv.chunk(3, 3) if len(qkv.shape) == 4 else [part.squeeze(2) for part in qkv.chunk(3, 2)]


def _by_position(stock: Stock, relative_bias: Any, heads: Any, queries: Any, keys: Any) -> Any:
    """As [heads, queries, keys]. A gather would do, but its gradient adds in no fixed order."""
    if stock.offers("windows", relative_bias):
        return stock.windows(relative_bias, keys).flip([1]).contiguous()
    # Copies laid end to end, and cut into rows that are one longer, shift by one from each row to the next.
    offsets = queries + keys - 1
    copies = relative_bias.reshape([heads, offsets]).tile([1, queries + 1])
    rows = copies[:, : queries * (offsets + 1)].reshape([heads, queries, offsets + 1])
    return rows[:, :, :keys].flip([1])


def unfused_attention(layout: str, operands: tuple[Any, ...], extras: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """The formula on the arguments of a declared op, none of them empty.

    It computes in float32, since 16 bits are too few for logits. lightop's softmax draws the fused kernels' mask.
    """
    stock = backend_of(operands[0]).stock.composed
    masked_out, bias, relative_bias, seed, sinks, key_lengths = extras
    p, fixed_seed, scale, has_scale, causal, window, softcap = options
    wide = [stock.viewable(stock.widened(tensor)) for tensor in operands]
    q, k, v = wide if len(wide) == 3 else thirds(wide[0])
    if bias is not None and sinks is not None:  # it is then read twice, and its two gradients partly cancel
        bias = stock.widened(bias)
    relative_bias = None if relative_bias is None else stock.viewable(stock.widened(relative_bias))
    masks = {"masked_out": masked_out, "mask": (seed, p, fixed_seed), "causal": causal}
    scores = scale if has_scale else None, bias, relative_bias, window or None, key_lengths, softcap or None, sinks
    y = attend(stock, q, k, v, layout, *scores, _fused_softmax, **masks)
    return stock.with_viewable_gradient(stock.cast(y, operands[0].dtype).contiguous())


def _fused_softmax(stock: Stock, scores: Any, **arguments: Any) -> Any:
    return softmax_of_scores(scores, **arguments)
