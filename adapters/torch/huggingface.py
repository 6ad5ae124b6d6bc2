"""What `optimize` turns Hugging Face's norms into. Each gives its result the dtype that the original does."""

import torch
from transformers.models.llama import modeling_llama
from transformers.models.t5 import modeling_t5

from .functional import rmsnorm

__all__ = ["LlamaRMSNorm", "T5LayerNorm"]


class LlamaRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        dtype = torch.promote_types(self.weight.dtype, hidden_states.dtype)
        return rmsnorm(hidden_states, self.weight, eps=self.variance_epsilon, out_dtype=dtype)


class T5LayerNorm(modeling_t5.T5LayerNorm):
    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return rmsnorm(hidden_states, self.weight, eps=self.variance_epsilon, out_dtype=self.weight.dtype)
