"""PyTorch's transformer encoder and decoder layers. Their attention stays PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightop.torch import functional

from .common.parts import (
    DROPOUT,
    LAYER_NORM,
    add_and_normalise,
    add_residual,
    drop_rate,
    has_kernels,
    is_plain,
    linear_and_gelu,
    objection_to,
    split_bias,
)
from .common.rule import rule

# Gives a result, and a bias that is still to be added to it.
Branch = Callable[[Tensor], tuple[Tensor, Tensor | None]]

_FUSION = "dropout + residual + norm, bias + GELU"
_ENCODER_PARTS: dict[str, tuple[type, ...]] = {
    "norm1": LAYER_NORM,
    "norm2": LAYER_NORM,
    "dropout1": DROPOUT,
    "dropout2": DROPOUT,
}
_DECODER_PARTS = {**_ENCODER_PARTS, "norm3": LAYER_NORM, "dropout3": DROPOUT}


def _attention(
    attention: Any, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, causal: bool
) -> Branch:
    def branch(x: Tensor) -> tuple[Tensor, None]:
        keys = x if memory is None else memory
        y, _ = attention(x, keys, keys, attn_mask=mask, key_padding_mask=padding, is_causal=causal, need_weights=False)
        return y, None

    return branch


def _feed_forward(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    activation = layer.activation
    if activation is torch.nn.functional.gelu:
        x = functional.bias_gelu(*split_bias(layer.linear1, x))
    elif type(activation) is torch.nn.GELU and is_plain(activation):
        x = linear_and_gelu(layer.linear1, activation, x)
    else:
        x = activation(layer.linear1(x))
    return split_bias(layer.linear2, layer.dropout(x))


def _run(layer: Any, x: Tensor, attentions: Sequence[Branch]) -> Tensor:
    branches = [*attentions, lambda x: _feed_forward(layer, x)]
    norms = [layer._modules[f"norm{i + 1}"] for i in range(len(branches))]
    rates = [drop_rate(layer._modules[f"dropout{i + 1}"]) for i in range(len(branches))]
    if not layer.norm_first:
        for branch, norm, p in zip(branches, norms, rates, strict=True):
            x = add_and_normalise(norm, *branch(x), x, p)
        return x
    y = norms[0](x)
    for branch, next_norm, p in zip(attentions, norms[1:], rates[:-1], strict=True):
        y, x = add_and_normalise(next_norm, *branch(y), x, p, return_sum=True)
    return add_residual(*branches[-1](y), x, rates[-1])


@rule(_FUSION, digests="a9bd759e", methods="forward _sa_block _ff_block")
class TransformerEncoderLayer(torch.nn.TransformerEncoderLayer):
    def objection(self) -> str | None:
        return objection_to(self, **_ENCODER_PARTS)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        # In evaluation the stock code may run the whole layer as one op.
        if not self.training or self.objection() or not has_kernels(src):
            return super().forward(src, src_mask, src_key_padding_mask, is_causal)
        return _run(self, src, [_attention(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)])


@rule(_FUSION, digests="09f8ea5f", methods="forward _sa_block _mha_block _ff_block")
class TransformerDecoderLayer(torch.nn.TransformerDecoderLayer):
    def objection(self) -> str | None:
        return objection_to(self, **_DECODER_PARTS)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if self.objection() or not has_kernels(tgt):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        to_itself = _attention(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        to_memory = _attention(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        return _run(self, tgt, [to_itself, to_memory])
