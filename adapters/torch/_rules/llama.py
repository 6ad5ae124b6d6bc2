"""Hugging Face's Llama, and Mistral, Qwen2 and Qwen3, which repeat its code."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from lightop.torch import functional

from .common.parts import has_kernels, objection_to
from .common.rule import apply_rule, rule, with_stock_classes
from .common.transformers_parts import SILU, RMSNorm, add_and_rms_normalise


class _Norm(RMSNorm):
    def result_dtype(self: Any, x: Tensor) -> torch.dtype:
        return torch.promote_types(self.weight.dtype, x.dtype)


class _MLP:
    def objection(self: Any) -> str | None:
        return objection_to(self, act_fn=SILU)

    def forward(self: Any, x: Tensor) -> Any:
        if self.objection() or not has_kernels(x):
            return super().forward(x)  # type: ignore[misc]
        return self.down_proj(functional.swiglu(self.gate_proj(x), self.up_proj(x)))


class _DecoderLayer:
    def objection(self: Any) -> str | None:
        return objection_to(self, post_attention_layernorm=_NORMS)

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        # The model names every argument, and attention takes them under the same names.
        has_all = not arguments and "attention_mask" in options
        if not has_all or not RMSNorm.is_fused(self.post_attention_layernorm) or not has_kernels(hidden_states):
            return super().forward(hidden_states, *arguments, **options)  # type: ignore[misc]
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **options)
        x, residual = add_and_rms_normalise(self.post_attention_layernorm, attended, hidden_states, 0.0)
        return residual + self.mlp(x)


def _of_each_family(suffix: str) -> list[type]:
    families = {"Llama": llama, "Mistral": mistral, "Qwen2": qwen2, "Qwen3": qwen3}
    return [getattr(module, family + suffix) for family, module in families.items()]


_NORMS = with_stock_classes(*apply_rule(rule("", digests="24f02c11"), _Norm, *_of_each_family("RMSNorm")))
apply_rule(rule("SwiGLU", digests="c00301cb"), _MLP, *_of_each_family("MLP"))
apply_rule(
    rule("residual + norm", digests="f02ce34b 7c1a2e31 c4b9215e"), _DecoderLayer, *_of_each_family("DecoderLayer")
)
