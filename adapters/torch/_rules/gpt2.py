"""Hugging Face's GPT-2."""

from typing import Any

from torch import Tensor
from transformers.models.gpt2 import modeling_gpt2 as stock

from lightop.torch import functional

from .common.parts import (
    DROPOUT,
    LAYER_NORM,
    add_and_normalise,
    add_residual,
    drop_rate,
    has_kernels,
    is_plain,
    objection_to,
)
from .common.rule import rule
from .common.transformers_parts import GELU, approximation_of, split_conv1d_bias


@rule("bias + GELU; bias + dropout + residual", digests="8aacdea8")
class GPT2MLP(stock.GPT2MLP):
    def objection(self) -> str | None:
        return objection_to(self, act=GELU, dropout=DROPOUT)

    def forward(self, hidden_states: Tensor) -> Any:
        if self.objection() or not has_kernels(hidden_states):
            return super().forward(hidden_states)
        return self.dropout(self.c_proj(self._activated(hidden_states)))

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        return add_residual(*split_conv1d_bias(self.c_proj, self._activated(x)), residual, drop_rate(self.dropout))

    def _activated(self, x: Tensor) -> Tensor:
        return functional.bias_gelu(*split_conv1d_bias(self.c_fc, x), approximate=approximation_of(self.act))


@rule("residual + norm", digests="3d4867f4 356a45dd")
class GPT2Block(stock.GPT2Block):
    def objection(self) -> str | None:
        return "it has cross attention" if "crossattention" in self._modules else objection_to(self, ln_2=LAYER_NORM)

    def forward(self, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        # Attention takes the cache and the mask in the same places. The encoder's states come next.
        encoded = arguments[2] if len(arguments) > 2 else options.get("encoder_hidden_states")
        if encoded is not None or len(arguments) > 3 or self.objection() or not has_kernels(hidden_states):
            return super().forward(hidden_states, *arguments, **options)
        attended, _ = self.attn(self.ln_1(hidden_states), *arguments, **options)
        x, residual = add_and_normalise(self.ln_2, attended, None, hidden_states, 0.0, return_sum=True)
        mlp = self.mlp
        if type(mlp) is GPT2MLP and is_plain(mlp) and not mlp.objection():
            return mlp.added_to(residual, x)
        return residual + mlp(x)
