"""Attention from the framework's matmul and our softmax, which draws the fused kernels' dropout mask.

It computes in float32, since 16 bits are too few for logits. Every reshape spells out its extents, so that a mismatch
which a graph could not check beforehand fails there instead of broadcasting.
"""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._ops.softmax.ops import softmax_of_scores


def composed_attention(
    layout: str, operands: tuple[Tensor, ...], extras: tuple[Any, ...], options: tuple[Any, ...]
) -> Tensor:
    """Takes the arguments of a declared attention op, none of them empty."""
    backend = backend_of(operands[0])
    stock, tracing, cast = backend.stock_attention, backend.tracing, backend.cast
    masked_out, bias, relative_bias, seed = extras
    p, fixed_seed, scale, has_scale, causal = options
    wide = [stock.permuted(_widened(tensor), [layout.index(axis) for axis in "BHSD"]) for tensor in operands]
    q, k, v = wide if len(wide) == 3 else wide[0].chunk(3, 3)
    batch, heads, queries, depth = tracing.extents(q)
    _, kv_heads, keys, _ = tracing.extents(k)
    k, v = k.reshape([batch, kv_heads, keys, depth]), v.reshape([batch, kv_heads, keys, depth])
    # The heads that share k and v are stacked, so that those need not be repeated.
    stacked = [batch, kv_heads, heads // kv_heads * queries]
    scores = stock.matmul(q.reshape([*stacked, depth]), k, transpose_b=True).reshape([batch, heads, queries, keys])
    if relative_bias is not None:
        by_position = _by_position(_widened(relative_bias), heads, queries, keys)
        bias = by_position if bias is None else by_position + cast(bias, backend.FLOAT32)

    scale = scale if has_scale else tracing.constant(q.shape[3]) ** -0.5
    weights = softmax_of_scores(scores, masked_out, bias, (seed, p, fixed_seed), scale, causal)
    y = stock.matmul(weights.reshape([*stacked, keys]), v).reshape([batch, heads, queries, depth])
    y = cast(stock.permuted(y, ["BHSD".index(axis) for axis in layout]), operands[0].dtype)
    return stock.with_viewable_gradient(y.contiguous())


def _widened(tensor: Tensor) -> Tensor:
    backend = backend_of(tensor)
    return backend.stock_attention.viewable(backend.cast(tensor, backend.FLOAT32))


def _by_position(relative_bias: Tensor, heads: Any, queries: Any, keys: Any) -> Tensor:
    """As [heads, queries, keys]. A gather would do, but its gradient adds in no fixed order.

    Copies laid end to end, and cut into rows that are one longer, shift by one from each row to the next.
    """
    offsets = queries + keys - 1
    copies = relative_bias.reshape([heads, offsets]).tile([1, queries + 1])
    rows = copies[:, : queries * (offsets + 1)].reshape([heads, queries, offsets + 1])
    return rows[:, :, :keys].flip([1])
