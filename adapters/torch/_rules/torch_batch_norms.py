"""PyTorch's batch norms, alone or with the residual and the activation that follow them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightop.torch import functional
from lightop.torch._backend.layer_bases import BatchNorm2dBase

from .common.parts import has_kernels, is_plain
from .common.rule import apply_rule, replaces, with_stock_classes

_ACTS: dict[type, str] = {
    torch.nn.ReLU: "relu",
    torch.nn.ReLU6: "relu6",
    torch.nn.LeakyReLU: "leaky_relu",
    torch.nn.SiLU: "silu",
    torch.nn.GELU: "gelu",
    torch.nn.Hardswish: "hardswish",
    torch.nn.Hardsigmoid: "hardsigmoid",
    torch.nn.Sigmoid: "sigmoid",
    torch.nn.Tanh: "tanh",
}
ACTIVATION = tuple(_ACTS)


class _OnKernels:
    def forward(self: Any, input: Tensor) -> Tensor:
        # With nothing to fuse, the gain is in the batch's statistics, and on the CPU only in those of planes.
        if self.training and has_kernels(input) and (input.is_cuda or (input.dim() > 2 and input.is_contiguous())):
            return batch_norm(self, None, input)
        return torch.nn.modules.batchnorm._BatchNorm.forward(self, input)


BATCH_NORM = with_stock_classes(
    *apply_rule(replaces, _OnKernels, torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)
)


def batch_norm(norm: Any, activation: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`activation(norm(x) + residual)` as one op, in the dtype of `x`. Neither layer is called."""
    act = "identity" if activation is None else _ACTS[type(activation)]
    return functional.bn_act(
        x,
        weight=norm.weight,
        bias=norm.bias,
        act="gelu_tanh" if act == "gelu" and activation.approximate == "tanh" else act,
        act_param=activation.negative_slope if act == "leaky_relu" else None,
        residual=residual,
        out_dtype=x.dtype,
        **BatchNorm2dBase.begin_step(norm, x),
    )


def normalise_and_activate(norm: Module, activation: Module, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """`activation(norm(x) + residual)`. Layers that one op cannot stand in for are called."""
    are_known = type(norm) in BATCH_NORM and type(activation) in _ACTS and is_plain(norm) and is_plain(activation)
    if are_known and has_kernels(x) and (residual is None or residual.shape == x.shape):
        return batch_norm(norm, activation, x, residual)
    y: Tensor = activation(norm(x) if residual is None else norm(x).add_(residual))
    return y
