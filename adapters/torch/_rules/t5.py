"""Hugging Face's T5, and mT5, which repeats its code."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.models.mt5 import modeling_mt5 as mt5
from transformers.models.t5 import modeling_t5 as t5

from lightop._fuse.kit import STOCK_CLASS
from lightop._fuse.reach import package_of

from . import SWAPS
from .common.probes import Case, noise
from .common.rule import Rule, fused_form, runs_fused
from .common.users_code import LIBRARIES, has_users_hook, layers_beneath
from .t5_attention import Attention

# A stack's classes of block, of self-attention sub-layer and of fused attention, by whether it is mT5's.
_PARTS: dict[bool, tuple[type, type, type]] = {}


class Stack:
    """Tells its attention layers, on each call, whether all that the position bias meets takes the relative form."""

    def objection(self: Any) -> str | None:
        if not len(self.block):
            return ""
        block_class, sublayer_class, attention_class = _PARTS[isinstance(self, mt5.MT5Stack)]
        for block in self.block:
            block = _inside(block, block_class)
            sublayer = None if block is None else _inside(block.layer[0], sublayer_class)
            attention = None if sublayer is None else _inside(sublayer.SelfAttention, attention_class)
            if not runs_fused(attention, attention_class):
                return "a block or an attention that is not T5's own and fused needs the dense position bias"
        return None

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        positions, layers = options.get("cache_position"), layers_beneath(self)
        has_gaps = positions is not None and positions.numel() != 1  # as a caller's may
        _tell(layers, not has_gaps and not _may_run_users_code(layers, (*arguments, *options.values())))
        return super().forward(*arguments, **options)  # type: ignore[misc]

    def as_stock(self: Any, *arguments: Any, **options: Any) -> Any:
        _tell(layers_beneath(self), False)
        return super().forward(*arguments, **options)  # type: ignore[misc]


def _inside(layer: Any, cls: Any) -> Any:
    """The layer of that class, or the one that PyTorch has wrapped in it. None if there is neither."""
    own: Any = type(layer)
    if own is cls or getattr(own, STOCK_CLASS, own).forward is cls.forward:
        return layer
    is_wrapper = own.__module__.startswith("torch.distributed.") and len(layer._modules) == 1
    return _inside(next(layer.children()), cls) if is_wrapper else None


def _may_run_users_code(layers: list[Any], arguments: tuple[Any, ...]) -> bool:
    """Wherever it runs, it could read the bias, or hook or replace a layer that the bias has yet to reach."""
    code = [getattr(cls, "forward", None) for cls in {type(layer) for layer in layers}]
    code += [type(each) for each in arguments if isinstance(each, Cache)]
    return any([package_of(each) not in LIBRARIES for each in code]) or any(map(has_users_hook, layers))


def _tell(layers: list[Any], is_relative: bool) -> None:
    """The answer outlasts the call, since gradient checkpointing runs the layers again."""
    for layer in layers:
        if isinstance(layer, Attention) and layer.makes_relative_bias != is_relative:
            layer.makes_relative_bias = is_relative


def _forget_bias(layer: Any) -> None:
    for part in layer.modules():
        vars(part).pop("makes_relative_bias", None)


def _probe(stack_class: Any) -> Iterator[Case]:
    sizes = {"vocab_size": 2, "d_model": 8, "d_kv": 8, "d_ff": 4, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
    x, encoded, mask = noise(2, 7, 8), noise(2, 3, 8), (torch.arange(7) < torch.tensor([[7], [5]])).long()

    def encode(stack: Any) -> Tensor:
        return torch.cat([stack(inputs_embeds=x, attention_mask=each, use_cache=False)[0] for each in (None, mask)])

    def decode(stack: Any) -> Tensor:
        options = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask[:, 4:], "use_cache": True}
        first = stack(inputs_embeds=x[:, :4], **options)
        cache = {name: value for name, value in first.items() if name in ("cache", "past_key_values")}
        return torch.cat([first[0], stack(inputs_embeds=x[:, 4:], attention_mask=mask, **cache, **options)[0]], 1)

    for implementation in ("eager", "sdpa") if stack_class._supports_sdpa else ("eager",):
        for run in (encode, decode):
            config = stack_class.config_class(**sizes, attn_implementation=implementation)
            config.is_decoder = run is decode
            yield Case(stack_class(config), run)


def _add_rules(module: Any, prefix: str) -> None:
    stack, block, sublayer, attention = (
        getattr(module, prefix + name) for name in ("Stack", "Block", "LayerSelfAttention", "Attention")
    )
    probe = functools.partial(_probe, stack)
    fused_attention, fused_stack = fused_form(Attention, attention), fused_form(Stack, stack)
    fused_attention.has_interface = hasattr(module, "eager_attention_forward")
    _PARTS[module is mt5] = block, sublayer, fused_attention
    # Hugging Face looks a stack's outputs up by its class's names.
    fused_stack.__module__ = stack.__module__
    Rule(fused_attention, "bias + mask + softmax + dropout", probe, reads=[(F, "scaled_dot_product_attention")])
    handing_on = [(block, "forward"), (sublayer, "forward"), (attention, "forward")]
    Rule(fused_stack, "relative position bias", probe, reads=handing_on, needs=[fused_attention], passes_on=True)
    for stock in (attention, stack):
        SWAPS[stock] = dataclasses.replace(SWAPS[stock], undo=_forget_bias)


_add_rules(t5, "T5")
_add_rules(mt5, "MT5")
