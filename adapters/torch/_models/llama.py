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
from .common.rule import rule, with_stock_classes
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


_norm_rule = rule("", digests="24f02c11")
_mlp_rule = rule("SwiGLU", digests="c00301cb")
_layer_rule = rule("residual + norm", digests="f02ce34b 7c1a2e31 c4b9215e")


@_norm_rule
class LlamaRMSNorm(_Norm, llama.LlamaRMSNorm): ...


@_mlp_rule
class LlamaMLP(_MLP, llama.LlamaMLP): ...


@_layer_rule
class LlamaDecoderLayer(_DecoderLayer, llama.LlamaDecoderLayer): ...


@_norm_rule
class MistralRMSNorm(_Norm, mistral.MistralRMSNorm): ...


@_mlp_rule
class MistralMLP(_MLP, mistral.MistralMLP): ...


@_layer_rule
class MistralDecoderLayer(_DecoderLayer, mistral.MistralDecoderLayer): ...


@_norm_rule
class Qwen2RMSNorm(_Norm, qwen2.Qwen2RMSNorm): ...


@_mlp_rule
class Qwen2MLP(_MLP, qwen2.Qwen2MLP): ...


@_layer_rule
class Qwen2DecoderLayer(_DecoderLayer, qwen2.Qwen2DecoderLayer): ...


@_norm_rule
class Qwen3RMSNorm(_Norm, qwen3.Qwen3RMSNorm): ...


@_mlp_rule
class Qwen3MLP(_MLP, qwen3.Qwen3MLP): ...


@_layer_rule
class Qwen3DecoderLayer(_DecoderLayer, qwen3.Qwen3DecoderLayer): ...


_NORMS = with_stock_classes(LlamaRMSNorm, MistralRMSNorm, Qwen2RMSNorm, Qwen3RMSNorm)
