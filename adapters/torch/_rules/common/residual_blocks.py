"""What the ResNet blocks of timm and torchvision share."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lightop.torch._rules.torch_batch_norms import normalise_and_activate

BLOCK_FUSION = "batch norm + residual + activation"
STEM_FUSION = "the stem's batch norm + activation"


def end_block(block: Any, norm: Module, activation: Module, x: Tensor, shortcut: Tensor, *gates: Module | None) -> Any:
    """`activation(gates(norm(x)) + downsample(shortcut))`."""
    downsample = block.downsample
    # The fused op keeps its residual for backward. That is free only for the block's input, which a convolution keeps.
    if all(gate is None for gate in gates) and (downsample is None or not torch.is_grad_enabled()):
        return normalise_and_activate(norm, activation, x, shortcut if downsample is None else downsample(shortcut))
    x = norm(x)
    for gate in gates:
        x = x if gate is None else gate(x)
    return activation(x.add_(shortcut if downsample is None else downsample(shortcut)))
