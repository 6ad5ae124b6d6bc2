"""The attention of Hugging Face's T5 and mT5.

A stack's first layer makes the position bias, and the stock code hands it on unread. Where every layer is fused it is
the relative form, [H, Sq + Sk - 1], so that nothing grows with the square of the length.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from lightop.torch import functional

from .common.support import has_fast_attention


class Attention:
    makes_relative_bias = False

    def forward(
        self: Any,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        cache: Any = None,
        **options: Any,
    ) -> Any:
        cache = options.pop("past_key_values", cache)  # its name before transformers 5.24
        implementation = self.config._attn_implementation
        wants_weights = options.get("output_attentions", self.config.output_attentions)
        queries = hidden_states.shape[1]
        fuses = implementation in ("sdpa", "eager") and has_fast_attention(hidden_states, self.key_value_proj_dim)
        if wants_weights or not fuses:
            dense = _dense(position_bias, queries)
            return super().forward(hidden_states, mask, key_value_states, dense, cache, **options)  # type: ignore[misc]

        # A static cache counts in a tensor, which it is about to update.
        first_query = 0 if cache is None else cache.get_seq_length(self.layer_idx) + 0
        q = self.q(hidden_states).unflatten(-1, (-1, self.key_value_proj_dim))
        k, v = _keys_and_values(self, hidden_states, key_value_states, cache, options)
        is_causal = self.is_causal if options.get("is_causal") is None else options["is_causal"]
        causal = bool(implementation == "sdpa" and mask is None and is_causal and queries > 1)
        if causal and k.shape[1] > queries:  # the rest of a static cache is still empty
            k, v = k[:, :queries], v[:, :queries]

        if position_bias is None and self.has_relative_attention_bias:
            make = _relative_bias if self.makes_relative_bias else type(self).compute_bias
            position_bias = make(self, queries, k.shape[1], q.device, first_query)
        bias, relative = _as_bias(mask, q.dtype), position_bias
        if position_bias is not None and position_bias.dim() != 2:
            dense, relative = position_bias[..., : k.shape[1]].to(q.dtype), None
            bias = dense if bias is None else dense + bias
        y = functional.attention(
            q,
            k,
            v,
            layout="BSHD",
            scale=self.scaling,
            bias=bias,
            relative_bias=relative,
            causal=causal,
            p=self.dropout,
            training=self.training,
        )
        return self.o(y.flatten(2)), position_bias, None


def _keys_and_values(
    layer: Any, hidden_states: Tensor, encoded: Tensor | None, cache: Any, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """As [B, S, H, D], from the cache too."""
    index, own_cache, projects_once = layer.layer_idx, cache, False
    if isinstance(cache, EncoderDecoderCache):
        projects_once = encoded is not None
        own_cache = cache.cross_attention_cache if projects_once else cache.self_attention_cache
    if projects_once and cache.is_updated.get(index):
        k, v = own_cache.layers[index].keys, own_cache.layers[index].values
        return k.transpose(1, 2), v.transpose(1, 2)

    source, by_head = hidden_states if encoded is None else encoded, (-1, layer.key_value_proj_dim)
    k, v = layer.k(source).unflatten(-1, by_head), layer.v(source).unflatten(-1, by_head)
    if cache is None:
        return k, v
    k, v = own_cache.update(k.transpose(1, 2), v.transpose(1, 2), index, kwargs=options)
    if projects_once:
        cache.is_updated[index] = True
    return k.transpose(1, 2), v.transpose(1, 2)


def _relative_bias(layer: Any, queries: int, keys: int, device: torch.device, first_query: Any) -> Tensor:
    buckets = layer._relative_position_bucket(
        torch.arange(1 - queries, keys, device=device) - first_query,
        bidirectional=not layer.is_decoder,
        num_buckets=layer.relative_attention_num_buckets,
        max_distance=layer.relative_attention_max_distance,
    )
    by_offset: Tensor = layer.relative_attention_bias(buckets)
    return by_offset.t().contiguous()


def _dense(position_bias: Tensor | None, queries: int) -> Tensor | None:
    if position_bias is None or position_bias.dim() != 2:
        return position_bias
    return position_bias.unfold(1, position_bias.shape[1] - queries + 1, 1).flip(1)[None]


def _as_bias(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """The lowest number, not `masked_out`, so that a query that sees no key averages them all as the stock one does."""
    if mask is None:
        return None
    if mask.dim() == 4 and mask.stride(2) == 0:
        mask = mask[:, :, :1]
    if mask.dtype != torch.bool:
        return mask
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
