"""The ways to run MultiHeadAttention between its projections. Operands and results are [B, S, H, D]."""

from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F

from lightop._core.break_evens import break_even
from lightop._ops.attention.ops import fusing_pays
from lightop._ops.attention.patterns import as_stock_bias
from lightop.paddle import functional
from lightop.paddle._backend.calls import Tensor, autocast_operand_dtype, wants_gradient
from lightop.paddle._backend.tracing import device, extents

from .payoff import has_kernels, pays

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, float, bool], Tensor]

_FEWEST_TO_REARRANGE = break_even("rearranged_attention", "paddle", "cpu")
_SWAP_HEADS = [0, 2, 1, 3]


def faster_attention(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Attend | None:
    """None where nothing beats the stock code."""
    (batch, queries, width), (key_batch, keys, _) = query.shape, key.shape
    if not batch == key_batch == value.shape[0] or (batch == 1 and _has_batch(mask)):
        return None  # the stock code broadcasts the batch
    if pays("attention", layer, query, [batch, layer.num_heads, queries, keys]):
        if not has_kernels(query):
            return None
        dtype = autocast_operand_dtype("matmul", query) or query.dtype
        return fused if fusing_pays("attention_bshd", layer.head_dim, dtype, device(query)) else None
    # A program keeps the stock operators, which the predictor's passes look for.
    if batch * min(queries, keys) * width < _FEWEST_TO_REARRANGE or not paddle.in_dynamic_mode():
        return None
    return rearranged if autocast_operand_dtype("matmul", query) is None else None


def may_broadcast(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether a program that does not know the batch might be given operands whose batches differ."""
    return query.shape[0] == -1 and (key is not query or value is not query or _has_batch(mask))


def with_one_batch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Broadcasts them as the stock code would. Operands that are one tensor cost one copy."""
    operands = [query, key, value, mask] if _has_batch(mask) else [query, key, value]
    batches = paddle.stack([paddle.shape(each)[0] for each in operands])
    batch = batches.max() * batches.min().clip(max=1)  # an empty batch stays empty
    wide_query = expanded(query, batch)
    wide_key = wide_query if key is query else expanded(key, batch)
    return wide_query, wide_key, wide_key if value is key else expanded(value, batch)


def expanded(x: Tensor, batch: Tensor) -> Tensor:
    """The reshape tells the program the extents that it knew before."""
    return paddle.expand(x, [batch, *extents(x)[1:]]).reshape([0, *[max(extent, 0) for extent in x.shape[1:]]])


def _has_batch(mask: Any) -> bool:
    return mask is not None and len(mask.shape) == 4 and mask.shape[0] != 1


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, p: float, training: bool) -> Tensor:
    return functional.attention(q, k, v, layout="BSHD", bias=as_stock_bias(bias), p=p, training=training)


def rearranged(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, p: float, training: bool) -> Tensor:
    """Paddle's own operators, with fewer of its slow copies of strided views."""
    return weighted(attention_weights(q, k, bias, p, training), v)


def attention_weights(q: Tensor, k: Tensor, bias: Tensor | None, p: float, training: bool) -> Tensor:
    scores = paddle._C_ops.einsum([q * q.shape[-1] ** -0.5, k], "bqhd,bkhd->bhqk")[0]
    weights = F.softmax(scores if bias is None else scores + bias)
    return F.dropout(weights, p) if p and training else weights


def weighted(weights: Tensor, v: Tensor) -> Tensor:
    if not wants_gradient(v):
        return paddle._C_ops.einsum([weights, v], "bhqk,bkhd->bqhd")[0]
    # The einsum kernel has no double backward. Nor has softmax, but v's gradient does not pass through that.
    return paddle.matmul(weights, v.transpose(_SWAP_HEADS).contiguous()).transpose(_SWAP_HEADS)
