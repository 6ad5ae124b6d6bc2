"""The attention of Hugging Face's T5 and mT5.

A stack's first layer makes the position bias, and the stock code hands it on unread. Where no other code can see it,
it is the relative form, [H, Sq + Sk - 1], or None for zeros, so that nothing grows with the square of the length.

In releases before T5 took transformers' attention interface, a dense position bias includes the mask.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.cache_utils import EncoderDecoderCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from lightop.torch import functional

from .common.support import has_fast_attention

# What the layer takes in those releases. Anything else, such as a mask of heads, is for the stock code.
_KNOWN_OPTIONS = ("past_key_values", "query_length", "use_cache", "output_attentions", "cache_position")


class Attention:
    has_interface: bool
    makes_relative_bias = False

    def forward(
        self: Any,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        queries, has_interface = hidden_states.shape[1], self.has_interface
        if arguments or not _takes(self, options) or not has_fast_attention(hidden_states, self.key_value_proj_dim):
            return self.as_stock(hidden_states, mask, key_value_states, position_bias, *arguments, **options)

        cache = options.pop("past_key_values", options.pop("cache", None))
        positions = None if has_interface else options.get("cache_position")
        if positions is not None:
            first_query = positions[0].to(hidden_states.device)
        else:  # a static cache counts in a tensor, which it is about to update
            first_query = 0 if cache is None else cache.get_seq_length(self.layer_idx) + 0
        q = self.q(hidden_states).unflatten(-1, (-1, self.key_value_proj_dim))
        k, v = _keys_and_values(self, hidden_states, key_value_states, cache, options)
        causal = has_interface and mask is None and queries > 1 and _is_causal(self, options)
        if causal and k.shape[1] > queries:  # the rest of a static cache is still empty
            k, v = k[:, :queries], v[:, :queries]
        keys = k.shape[1]

        if position_bias is None and not self.makes_relative_bias:
            if self.has_relative_attention_bias:
                dense = self.compute_bias(queries, keys, q.device, first_query if positions is None else positions)
            else:
                dense = q.new_zeros(1, q.shape[2], queries, keys)
            position_bias = dense if has_interface else _masked(dense, mask)
        elif position_bias is None and self.has_relative_attention_bias:
            position_bias = _relative_bias(self, queries, keys, q.device, first_query)
        bias, relative = _as_bias(mask, keys, q.dtype), position_bias
        if position_bias is not None and position_bias.dim() != 2:
            dense, relative = position_bias[..., :keys], None
            dense = dense.to(q.dtype) if has_interface else dense  # a mask's lowest number must stay finite
            bias = dense + bias if has_interface and bias is not None else dense
        y = functional.attention(
            q,
            k,
            v,
            layout="BSHD",
            scale=self.scaling if has_interface else 1.0,
            bias=bias,
            relative_bias=relative,
            causal=causal,
            p=self.dropout,
            training=self.training,
        )
        y = self.o(y.flatten(2))
        return (y, position_bias, None) if has_interface else (y, position_bias)

    def as_stock(
        self: Any,
        hidden_states: Tensor,
        mask: Tensor | None = None,
        key_value_states: Tensor | None = None,
        position_bias: Tensor | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        if position_bias is not None and position_bias.dim() == 2:
            position_bias = _dense(position_bias, hidden_states.shape[1])
            position_bias = position_bias if self.has_interface else _masked(position_bias, mask)
        return super().forward(hidden_states, mask, key_value_states, position_bias, *arguments, **options)  # type: ignore[misc]


def _takes(layer: Any, options: dict[str, Any]) -> bool:
    if layer.has_interface:
        implementation = layer.config._attn_implementation
        is_sdpa = implementation == "sdpa" and modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        wants_weights = options.get("output_attentions", layer.config.output_attentions)
        return (is_sdpa or implementation == "eager") and not wants_weights
    if options.get("output_attentions") or getattr(layer, "pruned_heads", None):
        return False
    is_placed_by_length = options.get("query_length") is not None and options.get("cache_position") is None
    if layer.has_relative_attention_bias and is_placed_by_length:
        return False
    return all([value is None or name in _KNOWN_OPTIONS for name, value in options.items()])


def _is_causal(layer: Any, options: dict[str, Any]) -> bool:
    is_causal = layer.is_causal if options.get("is_causal") is None else options["is_causal"]
    return bool(layer.config._attn_implementation == "sdpa" and is_causal)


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
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if layer.has_interface:
        k, v = own_cache.update(k, v, index, kwargs=options)
    else:
        k, v = own_cache.update(
            k, v, index, {"cache_position": None if projects_once else options.get("cache_position")}
        )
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


def _dense(position_bias: Tensor, queries: int) -> Tensor:
    return position_bias.unfold(1, position_bias.shape[1] - queries + 1, 1).flip(1)[None]


def _masked(dense: Tensor, mask: Tensor | None) -> Tensor:
    return dense if mask is None else dense + mask[..., : dense.shape[-1]]


def _as_bias(mask: Tensor | None, keys: int, dtype: torch.dtype) -> Any:
    """The lowest number, not `masked_out`, so that a query that sees no key averages them all as the stock one does."""
    if mask is None:
        return None
    if mask.shape[-1] > keys:
        mask = mask[..., :keys]
    if mask.dim() == 4 and mask.stride(2) == 0:
        mask = mask[:, :, :1]
    if mask.dtype != torch.bool:
        return mask
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
