"""The public functions, written once.

This package is installed under each adapter, where `.._backend` is that framework's side of it.
"""

from ._attention import attention, fused_self_attention
from ._channel_norm import bn_act, bn_relu, celu_gn, gn_silu, groupnorm
from ._conv import conv2d_bias_act
from ._einsum import einsum
from ._elementwise import add_dropout, bias_dropout_add, bias_gelu, bias_swiglu, droppath, geglu, swiglu
from ._expert_weights import ExpertWeights, pack_experts
from ._losses import loss_ctc, loss_rnnt
from ._permute import permute
from ._quant_gemm import fused_experts, gemm_w8a8, moe_gemm_w4a8, moe_gemm_w4a16, moe_gemm_w8a8, quantize_per_token
from ._row_norm import (
    layernorm,
    ln_add_dropout,
    ln_add_dropout_bias,
    ln_dropout,
    ln_droppath,
    rmsnorm,
    rn_add_dropout,
    rn_add_dropout_bias,
    rn_dropout,
)
from ._softmax import log_softmax, scale_mask_softmax_dropout, softmax

__all__ = [
    "ExpertWeights",
    "add_dropout",
    "attention",
    "bias_dropout_add",
    "bias_gelu",
    "bias_swiglu",
    "bn_act",
    "bn_relu",
    "celu_gn",
    "conv2d_bias_act",
    "droppath",
    "einsum",
    "fused_experts",
    "fused_self_attention",
    "geglu",
    "gemm_w8a8",
    "gn_silu",
    "groupnorm",
    "layernorm",
    "ln_add_dropout",
    "ln_add_dropout_bias",
    "ln_dropout",
    "ln_droppath",
    "log_softmax",
    "loss_ctc",
    "loss_rnnt",
    "moe_gemm_w4a8",
    "moe_gemm_w4a16",
    "moe_gemm_w8a8",
    "pack_experts",
    "permute",
    "quantize_per_token",
    "rmsnorm",
    "rn_add_dropout",
    "rn_add_dropout_bias",
    "rn_dropout",
    "scale_mask_softmax_dropout",
    "softmax",
    "swiglu",
]

# Pickles must not name the private file that it happens to be in.
ExpertWeights.__module__ = __name__
