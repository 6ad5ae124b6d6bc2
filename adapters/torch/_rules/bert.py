"""Hugging Face's BERT."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.bert import modeling_bert as stock

from lightop._core.break_evens import ALWAYS, NEVER, break_evens

from .common.parts import objection_to
from .common.rule import rule

_LINEAR = (torch.nn.Linear,)
_JOINS_IN_EVALUATION, _JOINS_IN_TRAINING = break_evens("joined_projections", "torch")


@rule("one product for q, k and v", digests="55df7708 98a28eec")
class BertSelfAttention(stock.BertSelfAttention):
    """Joining the weights on each call pays in backward, which is left one of each product and sum instead of three."""

    def objection(self) -> str | None:
        if objection := objection_to(self, query=_LINEAR, key=_LINEAR, value=_LINEAR):
            return objection
        tensors = [tensor for layer in (self.query, self.key, self.value) for tensor in (layer.weight, layer.bias)]
        is_plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        return None if is_plain else "its projections lack a bias, or hold a tensor subclass"

    def forward(self, hidden_states: Tensor, attention_mask: Any = None, cache: Any = None, **options: Any) -> Any:
        cache = options.pop("past_key_values", cache)  # its name before transformers 5.24
        on_cpu, on_gpu = _JOINS_IN_TRAINING if torch.is_grad_enabled() else _JOINS_IN_EVALUATION
        tokens = on_gpu if hidden_states.is_cuda else on_cpu  # for each channel
        # A trace must not depend on a size that does not matter.
        pays = tokens == ALWAYS or (tokens != NEVER and hidden_states.numel() >= tokens * self.all_head_size**2)
        if cache is not None or not pays or self.objection():
            return super().forward(hidden_states, attention_mask, cache, **options)
        layers = self.query, self.key, self.value
        weight, bias = torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers])
        packed = torch.nn.functional.linear(hidden_states, weight, bias).unflatten(
            -1, (3, -1, self.attention_head_size)
        )
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(-3))
        implementation = self.config._attn_implementation
        attend = stock.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, stock.eager_attention_forward)
        p = self.dropout.p if self.training else 0.0
        y, weights = attend(self, q, k, v, attention_mask, dropout=p, scaling=self.scaling, **options)
        return y.flatten(-2), weights
