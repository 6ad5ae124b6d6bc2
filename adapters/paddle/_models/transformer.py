"""Paddle's multi-head attention, and its transformer encoder and decoder layers."""

from typing import Any

import paddle
from paddle.nn.layer.transformer import _convert_attention_mask

from ..._blocks.classes import objection_to
from ..._layer_swap import Swap, become, qualified_name
from ..._source_digest import objection_to_code
from .. import functional
from .._backend import Tensor, autocast_operand_dtype
from .._tracing import device
from ..functional._attention import fusing_pays
from . import parts
from .payoff import has_kernels, pays
from .steps import Steps


@paddle.jit.marker.unified
class MultiHeadAttention(paddle.nn.MultiHeadAttention):
    def forward(
        self, query: Tensor, key: Tensor = None, value: Tensor = None, attn_mask: Tensor = None, cache: Any = None
    ) -> Any:
        key = query if key is None else key
        value = query if value is None else value
        # A cache is stored by head, and decoding has too few queries to fill the kernel's tiles.
        if cache is not None or self.need_weights or not _attention_pays(self, query, key, value):
            return paddle.nn.MultiHeadAttention.forward(self, query, key, value, attn_mask, cache)
        by_head = [0, 0, self.num_heads, self.head_dim]
        q = self.q_proj(query).reshape(by_head)
        k = self.k_proj(key).reshape(by_head)
        v = self.v_proj(value).reshape(by_head)
        bias = _convert_attention_mask(attn_mask, q.dtype)
        y = functional.attention(q, k, v, layout="BSHD", bias=bias, p=self.dropout or 0.0, training=self.training)
        return self.out_proj(y.reshape([0, 0, self.num_heads * self.head_dim]))


def _attention_pays(layer: Any, query: Tensor, key: Tensor, value: Tensor) -> bool:
    (batch, queries, _), (key_batch, keys, _) = query.shape, key.shape
    if not pays("attention", layer, query, [batch, layer.num_heads, queries, keys]) or not has_kernels(query):
        return False
    if not batch == key_batch == value.shape[0]:
        return False  # the stock matmul broadcasts the batch
    dtype = autocast_operand_dtype("matmul", query) or query.dtype
    return fusing_pays("attention_bshd", layer.head_dim, dtype, device(query))


class _Sublayers(Steps):
    def _attend(self, attention: Any, x: Tensor, memory: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        if cache is None:
            return attention(x, memory, memory, mask), None
        return attention(x, memory, memory, mask, cache)  # type: ignore[no-any-return]

    def _join(self: Any, y: Tensor, residual: Tensor, dropout: Any, norm: Any, next_norm: Any) -> Any:
        """Ends a sublayer. Returns the next one's input and its residual."""
        if self.normalize_before:
            return self._lightop_add_norm(next_norm, dropout, y, residual, True)
        x = self._lightop_add_norm(norm, dropout, y, residual)
        return x, x

    def _feed_forward(self: Any, x: Tensor, residual: Tensor, dropout: Any, norm: Any) -> Tensor:
        y = self.linear2(self.dropout(self._lightop_pair(self.linear1, self.activation, x)))
        if self.normalize_before:
            return self._lightop_add(dropout, y, residual)
        return self._lightop_add_norm(norm, dropout, y, residual)


@paddle.jit.marker.unified
class TransformerEncoderLayer(_Sublayers, paddle.nn.TransformerEncoderLayer):
    def forward(self, src: Tensor, src_mask: Tensor = None, cache: Any = None) -> Any:
        if not pays("dropout", self, src):  # the first of its fusions to pay
            return paddle.nn.TransformerEncoderLayer.forward(self, src, src_mask, cache)
        x = self.norm1(src) if self.normalize_before else src
        y, new_cache = self._attend(self.self_attn, x, x, _convert_attention_mask(src_mask, src.dtype), cache)
        x, residual = self._join(y, src, self.dropout1, self.norm1, self.norm2)
        x = self._feed_forward(x, residual, self.dropout2, self.norm2)
        return x if cache is None else (x, new_cache)


@paddle.jit.marker.unified
class TransformerDecoderLayer(_Sublayers, paddle.nn.TransformerDecoderLayer):
    def forward(
        self, tgt: Tensor, memory: Tensor, tgt_mask: Tensor = None, memory_mask: Tensor = None, cache: Any = None
    ) -> Any:
        if not pays("dropout", self, tgt):
            return paddle.nn.TransformerDecoderLayer.forward(self, tgt, memory, tgt_mask, memory_mask, cache)
        caches = (None, None) if cache is None else cache
        x = self.norm1(tgt) if self.normalize_before else tgt
        y, incremental = self._attend(self.self_attn, x, x, _convert_attention_mask(tgt_mask, tgt.dtype), caches[0])
        x, residual = self._join(y, tgt, self.dropout1, self.norm1, self.norm2)
        memory_mask = _convert_attention_mask(memory_mask, memory.dtype)
        y, static = self._attend(self.cross_attn, x, memory, memory_mask, caches[1])
        x, residual = self._join(y, residual, self.dropout2, self.norm2, self.norm3)
        x = self._feed_forward(x, residual, self.dropout3, self.norm3)
        return x if cache is None else (x, (incremental, static))


def _rule(fused: type, fusion: str, methods: str, digests: str, bypassed: str = "") -> dict[str, Swap]:
    stock = fused.__bases__[-1]

    def objection(layer: Any) -> str | None:
        named = {name: getattr(layer, name, None) for name in bypassed.split()}
        if patched := [method for method in methods.split() if method in vars(layer)]:
            return f"its {patched[0]} has been replaced"
        code = [getattr(stock, method, None) for method in methods.split()]
        return objection_to_code(digests, *code) or objection_to(parts, named)

    return {qualified_name(stock): Swap(become(fused), fusion, objection)}


_FUSION = "dropout + residual + norm, bias + GELU"
_BYPASSED = "norm1 norm2 dropout1 dropout2"
SWAPS = {
    **_rule(MultiHeadAttention, "attention", "forward _prepare_qkv compute_kv", "f69e9e10"),
    **_rule(TransformerEncoderLayer, _FUSION, "forward", "3e6d8401", _BYPASSED),
    **_rule(TransformerDecoderLayer, _FUSION, "forward", "34130560", f"{_BYPASSED} norm3 dropout3"),
}
