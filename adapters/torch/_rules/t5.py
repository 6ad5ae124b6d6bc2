"""Hugging Face's T5, and mT5, which repeats its code."""

from typing import Any

from transformers.models.mt5 import modeling_mt5 as mt5
from transformers.models.t5 import modeling_t5 as t5

from lightop._fuse.rules import Swap, qualified_name

from .common.rule import SWAPS, apply_rule, objection_to_code, rule, with_stock_classes
from .t5_attention import Attention

_attention_rule = rule("bias + mask + softmax + dropout", digests="85dea587 b80e78f4", methods="forward compute_bias")
_ATTENTIONS = with_stock_classes(*apply_rule(_attention_rule, Attention, t5.T5Attention, mt5.MT5Attention))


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


def _shares(stack: Any) -> bool:
    return any("makes_relative_bias" in vars(layer) for layer in stack.block[:1].modules())


def _unshare(stack: Any) -> None:
    del stack.block[0].layer[0].SelfAttention.makes_relative_bias


for _stack in (t5.T5Stack, mt5.MT5Stack):
    SWAPS[qualified_name(_stack)] = Swap(
        _share_relative_bias, "relative position bias", _objection_to_relative_bias, is_applied=_shares, undo=_unshare
    )
