"""Hugging Face's T5, and mT5, which repeats its code."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.mt5 import modeling_mt5 as mt5
from transformers.models.t5 import modeling_t5 as t5

from lightop._fuse.swap import Swap, qualified_name
from lightop.torch import functional

from .common.parts import DROPOUT, add_residual, drop_rate, has_kernels, is_plain, objection_to
from .common.rule import SWAPS, apply_rule, objection_to_code, rule, with_stock_classes
from .common.transformers_parts import GELU, RMSNorm, add_and_rms_normalise, approximation_of
from .t5_attention import Attention

_T5_SUBLAYERS = (t5.T5LayerSelfAttention, t5.T5LayerCrossAttention, t5.T5LayerFF)
_MT5_SUBLAYERS = (mt5.MT5LayerSelfAttention, mt5.MT5LayerCrossAttention, mt5.MT5LayerFF)


class _Norm(RMSNorm):
    def result_dtype(self: Any, x: Tensor) -> Any:
        return self.weight.dtype


class _GatedFeedForward:
    def objection(self: Any) -> str | None:
        return objection_to(self, act=GELU)

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if self.objection() or not has_kernels(hidden_states):
            return super().forward(hidden_states)  # type: ignore[misc]
        gate, up = self.wi_0(hidden_states), self.wi_1(hidden_states)
        x = self.dropout(functional.geglu(gate, up, approximate=approximation_of(self.act)))
        # A float16 model keeps this weight in float32.
        weight = self.wo.weight
        return self.wo(x.to(weight.dtype) if isinstance(weight, Tensor) and weight.dtype != torch.int8 else x)


class _Block:
    def objection(self: Any) -> str | None:
        for sublayer in self.layer:
            if type(sublayer) not in _T5_SUBLAYERS + _MT5_SUBLAYERS or not is_plain(sublayer):
                return f"its {type(sublayer).__name__} is a subclass, or has a hook or another forward"
            if objection := objection_to(sublayer, dropout=DROPOUT, layer_norm=_NORMS):
                return objection
        return None

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        encoder_decoder_position_bias: Tensor | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        own, *crossing, feed_forward = self.layer
        # The stock code clamps each float16 sum.
        suits = has_kernels(hidden_states) and hidden_states.dtype != torch.float16 and not arguments
        if not suits or self.objection() or not isinstance(feed_forward.layer_norm, RMSNorm):
            encoder = encoder_hidden_states, encoder_attention_mask, encoder_decoder_position_bias
            stock_forward = super().forward  # type: ignore[misc]
            return stock_forward(hidden_states, attention_mask, position_bias, *encoder, *arguments, **options)

        residual, last, cross_bias = hidden_states, own, None
        x, position_bias, _ = own.SelfAttention(
            own.layer_norm(residual), mask=attention_mask, position_bias=position_bias, **options
        )
        if self.is_decoder and encoder_hidden_states is not None:
            last = crossing[0]
            x, residual = add_and_rms_normalise(last.layer_norm, x, residual, drop_rate(own.dropout))
            x, cross_bias, _ = last.EncDecAttention(
                x,
                mask=encoder_attention_mask,
                key_value_states=encoder_hidden_states,
                position_bias=encoder_decoder_position_bias,
                **options,
            )
        x, residual = add_and_rms_normalise(feed_forward.layer_norm, x, residual, drop_rate(last.dropout))
        y = add_residual(feed_forward.DenseReluDense(x), None, residual, drop_rate(feed_forward.dropout))
        return y, position_bias, cross_bias


_NORMS = with_stock_classes(*apply_rule(rule("", digests="6cbf9bd0"), _Norm, t5.T5LayerNorm, mt5.MT5LayerNorm))
_attention_rule = rule("bias + mask + softmax + dropout", digests="85dea587 b80e78f4", methods="forward compute_bias")
_ATTENTIONS = with_stock_classes(*apply_rule(_attention_rule, Attention, t5.T5Attention, mt5.MT5Attention))
apply_rule(rule("GeGLU", digests="3c0401e0"), _GatedFeedForward, t5.T5DenseGatedActDense, mt5.MT5DenseGatedActDense)
for _block, _sublayers in ((t5.T5Block, _T5_SUBLAYERS), (mt5.MT5Block, _MT5_SUBLAYERS)):
    _forwards = [sublayer.forward for sublayer in _sublayers]
    apply_rule(rule("dropout + residual + norm", digests="1a6f3b89 f8c775ad", reads=_forwards), _Block, _block)


def _objection_to_relative_bias(stack: Any) -> str | None:
    """Hugging Face looks a stack's outputs up by its class, so that stays, and its first layer is told instead."""
    layers = [getattr(block.layer[0], "SelfAttention", None) for block in stack.block]
    if not layers or getattr(layers[0], "makes_relative_bias", False):
        return ""
    if unknown := objection_to_code("bd92cd2d 5909da8a", type(stack).forward):
        return unknown
    for layer in layers:
        if type(layer) not in _ATTENTIONS or "forward" in vars(layer):
            return "an attention that is not fused needs the dense position bias"
    attention = SWAPS[qualified_name(t5.T5Attention)]
    return attention.objection_to_code() or attention.objection(layers[0])


def _share_relative_bias(stack: Any) -> None:
    stack.block[0].layer[0].SelfAttention.makes_relative_bias = True


for _stack in (t5.T5Stack, mt5.MT5Stack):
    SWAPS[qualified_name(_stack)] = Swap(_share_relative_bias, "relative position bias", _objection_to_relative_bias)
