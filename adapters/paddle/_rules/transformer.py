"""Paddle's multi-head attention, and its transformer encoder and decoder layers."""

from typing import Any

import paddle
from paddle.nn.layer.transformer import _convert_attention_mask

from lightop._fuse.blocks.classes import objection_to
from lightop._fuse.source_digest import objection_to_code
from lightop._fuse.swap import Swap, become, qualified_name
from lightop.paddle._backend.calls import Tensor

from . import parts
from .attention import expanded, faster_attention, may_broadcast, with_one_batch
from .payoff import pays
from .steps import Steps, UnfusedSteps, dropped


@paddle.jit.marker.unified
class MultiHeadAttention(paddle.nn.MultiHeadAttention):
    def forward(
        self, query: Tensor, key: Tensor = None, value: Tensor = None, attn_mask: Tensor = None, cache: Any = None
    ) -> Any:
        key = query if key is None else key
        value = query if value is None else value
        # A cache is stored by head, and decoding has too few queries to fill the kernel's tiles.
        attend = (
            None if cache is not None or self.need_weights else faster_attention(self, query, key, value, attn_mask)
        )
        if attend is None:
            return paddle.nn.MultiHeadAttention.forward(self, query, key, value, attn_mask, cache)
        if may_broadcast(query, key, value, attn_mask):
            query, key, value = with_one_batch(query, key, value, attn_mask)
        by_head = [0, 0, self.num_heads, self.head_dim]
        q = self.q_proj(query).reshape(by_head)
        k = self.k_proj(key).reshape(by_head)
        v = self.v_proj(value).reshape(by_head)
        y = attend(q, k, v, _convert_attention_mask(attn_mask, q.dtype), self.dropout or 0.0, self.training)
        return self.out_proj(y.reshape([0, 0, self.num_heads * self.head_dim]))


class _Sublayers(Steps):
    def _attend(self, attention: Any, x: Tensor, residual: Tensor, memory: Tensor, mask: Tensor, cache: Any) -> Any:
        """Returns the result, the residual and the cache. The fused sum that follows cannot broadcast the residual."""
        if cache is None:
            y = attention(x, memory, memory, mask)
        else:
            y, cache = attention(x, memory, memory, mask, cache)
        if may_broadcast(x, memory, memory, mask):
            residual = expanded(residual, paddle.shape(y)[0])
        return y, residual, cache

    def _steps_for(self, x: Tensor) -> Any:
        return self if pays("dropout", self, x) else UnfusedSteps  # the first of its fusions to pay

    def _join(self: Any, steps: Any, y: Tensor, residual: Tensor, dropout: Any, norm: Any, next_norm: Any) -> Any:
        """Ends a sublayer. Returns the next one's input and its residual."""
        if self.normalize_before:
            return steps._lightop_add_norm(next_norm, dropout, y, residual, True)
        x = steps._lightop_add_norm(norm, dropout, y, residual)
        return x, x

    def _feed_forward(self: Any, steps: Any, x: Tensor, residual: Tensor, dropout: Any, norm: Any) -> Tensor:
        y = self.linear2(dropped(self.dropout, steps._lightop_pair(self.linear1, self.activation, x)))
        if self.normalize_before:
            return steps._lightop_add(dropout, y, residual)
        return steps._lightop_add_norm(norm, dropout, y, residual)


@paddle.jit.marker.unified
class TransformerEncoderLayer(_Sublayers, paddle.nn.TransformerEncoderLayer):
    def forward(self, src: Tensor, src_mask: Tensor = None, cache: Any = None) -> Any:
        steps = self._steps_for(src)
        x = self.norm1(src) if self.normalize_before else src
        src_mask = _convert_attention_mask(src_mask, src.dtype)
        y, residual, new_cache = self._attend(self.self_attn, x, src, x, src_mask, cache)
        x, residual = self._join(steps, y, residual, self.dropout1, self.norm1, self.norm2)
        x = self._feed_forward(steps, x, residual, self.dropout2, self.norm2)
        return x if cache is None else (x, new_cache)


@paddle.jit.marker.unified
class TransformerDecoderLayer(_Sublayers, paddle.nn.TransformerDecoderLayer):
    def forward(
        self, tgt: Tensor, memory: Tensor, tgt_mask: Tensor = None, memory_mask: Tensor = None, cache: Any = None
    ) -> Any:
        steps = self._steps_for(tgt)
        caches = (None, None) if cache is None else cache
        x = self.norm1(tgt) if self.normalize_before else tgt
        tgt_mask = _convert_attention_mask(tgt_mask, tgt.dtype)
        y, residual, incremental = self._attend(self.self_attn, x, tgt, x, tgt_mask, caches[0])
        x, residual = self._join(steps, y, residual, self.dropout1, self.norm1, self.norm2)
        memory_mask = _convert_attention_mask(memory_mask, memory.dtype)
        y, residual, static = self._attend(self.cross_attn, x, residual, memory, memory_mask, caches[1])
        x, residual = self._join(steps, y, residual, self.dropout2, self.norm2, self.norm3)
        x = self._feed_forward(steps, x, residual, self.dropout3, self.norm3)
        return x if cache is None else (x, (incremental, static))


def _rule(fused: type, fusion: str, methods: str, digests: str, bypassed: str = "") -> dict[str, Swap]:
    stock = fused.__bases__[-1]

    def objection(layer: Any) -> str | None:
        named = {name: getattr(layer, name, None) for name in bypassed.split()}
        if patched := [method for method in methods.split() if method in vars(layer)]:
            return f"its {patched[0]} has been replaced"
        return objection_to(parts, named)

    def to_code() -> str | None:
        return objection_to_code(digests, *[getattr(stock, method, None) for method in methods.split()])

    return {qualified_name(stock): Swap(become(fused), fusion, objection, to_code)}


_FUSION = "dropout + residual + norm, bias + GELU"
_BYPASSED = "norm1 norm2 dropout1 dropout2"
SWAPS = {
    **_rule(MultiHeadAttention, "attention", "forward _prepare_qkv compute_kv", "f69e9e10"),
    **_rule(TransformerEncoderLayer, _FUSION, "forward", "3e6d8401", _BYPASSED),
    **_rule(TransformerDecoderLayer, _FUSION, "forward", "34130560", f"{_BYPASSED} norm3 dropout3"),
}
