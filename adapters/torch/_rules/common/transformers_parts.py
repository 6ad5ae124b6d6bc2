"""The activations, projections and norms that Hugging Face's families share."""

from typing import Any

import torch
from torch import Tensor
from transformers import activations
from transformers.pytorch_utils import Conv1D

from lightop.torch import functional

from .parts import has_kernels, is_plain

GELU = (torch.nn.GELU, activations.GELUActivation, activations.NewGELUActivation, activations.GELUTanh)
SILU = (torch.nn.SiLU, activations.SiLUActivation)


def approximation_of(gelu: Any) -> str:
    if type(gelu) is torch.nn.GELU:
        return str(gelu.approximate)
    return "none" if type(gelu) is activations.GELUActivation else "tanh"


def split_conv1d_bias(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """`split_bias` for GPT-2's linear layer, whose weight is [in, out]."""
    if type(layer) is not Conv1D or not torch.is_grad_enabled() or not is_plain(layer):
        return layer(x), None
    y = x @ layer.weight
    return y, layer.bias.to(y.dtype)


class RMSNorm:
    """Each family says its `result_dtype(x)`."""

    @staticmethod
    def is_fused(layer: Any) -> bool:
        return isinstance(layer, RMSNorm) and is_plain(layer)  # type: ignore[arg-type]

    def forward(self: Any, hidden_states: Tensor) -> Any:
        if not has_kernels(hidden_states):
            return super().forward(hidden_states)  # type: ignore[misc]
        dtype = self.result_dtype(hidden_states)
        return functional.rmsnorm(hidden_states, self.weight, eps=self.variance_epsilon, out_dtype=dtype)


def add_and_rms_normalise(norm: Any, x: Tensor, residual: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """`norm(total)` and `total = dropout(x) + residual`, for a fused `RMSNorm`."""
    if x.dtype != residual.dtype:
        residual = residual.to(torch.promote_types(x.dtype, residual.dtype))
    dtype = norm.result_dtype(residual)
    normalised, total = functional.rn_add_dropout(
        x, residual, norm.weight, p=p, eps=norm.variance_epsilon, return_sum=True, out_dtype=dtype
    )
    return normalised, total
