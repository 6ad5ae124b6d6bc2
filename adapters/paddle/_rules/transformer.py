"""Paddle's multi-head attention."""

from typing import Any

import paddle
from paddle.nn.layer.transformer import _convert_attention_mask

from lightop._fuse.rules import Swap, become, qualified_name
from lightop._fuse.source_digest import objection_to_code
from lightop.paddle._backend.calls import Tensor

from .attention import faster_attention, may_broadcast, with_one_batch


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


_METHODS = ("forward", "_prepare_qkv", "compute_kv")


def _objection(layer: Any) -> str | None:
    return next((f"its {method} has been replaced" for method in _METHODS if method in vars(layer)), None)


def _objection_to_code() -> str | None:
    return objection_to_code("f69e9e10", *[getattr(paddle.nn.MultiHeadAttention, method, None) for method in _METHODS])


SWAPS = {
    qualified_name(paddle.nn.MultiHeadAttention): Swap(
        become(MultiHeadAttention), "attention", _objection, _objection_to_code
    )
}
