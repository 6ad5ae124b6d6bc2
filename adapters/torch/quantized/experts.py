"""transformers' stacked experts, quantised. Its experts interface says what their attributes mean."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightop._fuse.layers import original_class
from lightop._ops.quant_gemm.expert_weights import ExpertWeights
from lightop._ops.quant_gemm.experts import fused_experts
from lightop._ops.quant_gemm.guarded_buffers import RefusedByFloatExperts
from lightop.torch import nn

_SILUS = ("SiLU", "SiLUActivation")


def _has_gate(stock: Any) -> bool:
    return bool(getattr(stock, "has_gate", True))  # in the first releases of transformers 5, all have one


def weight_names(stock: Any) -> tuple[str, str]:
    return "gate_up_proj" if _has_gate(stock) else "up_proj", "down_proj"


def are_stacked_experts(layer: Any) -> bool:
    marks = "has_bias", "is_transposed", "_apply_gate"
    return all(hasattr(layer, mark) for mark in marks) and set(weight_names(layer)) <= layer._parameters.keys()


def are_plain(stock: Any) -> bool:
    """Whether their weights, their biases and `_apply_gate` are all that they compute with."""
    known = {name + suffix for name in weight_names(stock) for suffix in ("", "_bias")}
    has_extras = getattr(stock, "has_post_expert_norm", False) or getattr(stock, "_is_expert_parallel", False)
    is_interface = hasattr(original_class(stock).forward, "__wrapped__")  # type: ignore[attr-defined]
    return is_interface and not has_extras and stock.state_dict().keys() <= known


def stacked_weight(stock: Any, name: str) -> Tensor:
    """[experts, out, in]."""
    weight: Tensor = getattr(stock, name).detach()
    return weight.mT if stock.is_transposed else weight


class QuantizedExperts(RefusedByFloatExperts, torch.nn.Module):
    """Is called as the stock experts are. `w1` and `w2` are MoEGemm layers, and any biases keep their names."""

    _is_hf_initialized = True

    def __init__(self, stock: Any, weights: Sequence[ExpertWeights], activation_bits: int) -> None:
        super().__init__()
        self.w1, self.w2 = (nn.MoEGemm(each, activation_bits) for each in weights)
        self.num_experts, self.activation_bits = weights[0].num_experts, activation_bits
        self.weight_names, self.has_bias, self.is_transposed = weight_names(stock), stock.has_bias, stock.is_transposed
        for name in self.weight_names if self.has_bias else ():
            self.register_parameter(f"{name}_bias", getattr(stock, f"{name}_bias"))
        is_silu = (
            type(getattr(stock, "act_fn", None)).__name__ in _SILUS
            or getattr(stock, "act_fn", None) is torch.nn.functional.silu
        )
        is_swiglu = _has_gate(stock) and stock._apply_gate.__name__ == "_default_apply_gate" and is_silu
        # Not a child, or tools would take it for experts that have lost their weights.
        vars(self)["gating"] = None if is_swiglu and not self.has_bias else _without_state(stock)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.gating is None:
            weights = self.w1.experts, self.w2.experts
            y = fused_experts(hidden_states, *weights, top_k_weights, top_k_index, activation_bits=self.activation_bits)
            return y.to(hidden_states.dtype)
        gating: Any = self.gating
        inner = self.w1(hidden_states, top_k_index)
        if self.has_bias:
            inner = inner + getattr(self, f"{self.weight_names[0]}_bias")[top_k_index]
        gated = gating._apply_gate(inner.flatten(0, 1)) if _has_gate(gating) else gating.act_fn(inner.flatten(0, 1))
        parts: Tensor = self.w2(gated.unflatten(0, top_k_index.shape), top_k_index, top_k_weights)
        if self.has_bias:
            parts = parts + self.get_parameter("down_proj_bias")[top_k_index] * top_k_weights[..., None]
        return parts.sum(1).to(hidden_states.dtype)


def _without_state(stock: Any) -> Any:
    bare: Any = object.__new__(original_class(stock))
    torch.nn.Module.__init__(bare)
    settings = {
        name: value for name, value in vars(stock).items() if not (name in vars(bare) or isinstance(value, Tensor))
    }
    vars(bare).update(
        {name: value for name, value in settings.items() if name not in ("forward", "_old_forward", "_hf_hook")}
    )
    bare._modules.update(stock._modules)
    return bare
