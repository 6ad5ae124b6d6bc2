"""PyTorch's own operators, for formulas and for the calls that no kernel takes. torch.compile traces them."""

import importlib
import importlib.util
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightop._core.stock import Stock, activations_of
from lightop._ops.conv.options import OP, ConvAttributes

from .calls import any_distributed, wants_gradient


class TorchStock(Stock):
    library, functional, activations = torch, F, activations_of(torch)

    def has(self, operator: str, x: Tensor) -> bool:
        return operator != "rnnt_loss" or (x.dtype != torch.float64 and bool(importlib.util.find_spec("torchaudio")))

    def shaped_like(self, residual: Tensor, y: Tensor) -> Tensor:
        if residual.shape != y.shape:
            raise ValueError(f"lightop.{OP}: residual must have the result's shape")
        return residual

    def can_merge_axes(self, tensors: Sequence[Tensor | None]) -> bool:
        return not any_distributed(tensors)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
        if any_distributed((x, weight, bias)):  # DTensor's own convolution takes only some placements and paddings
            from . import dtensor

            def on_parts(x: Tensor, weight: Tensor, bias: Tensor | None, _: None) -> Tensor:
                return self.laid_out(self.convolve(x, weight, bias, attrs), attrs)

            whole: Tensor = dtensor.call(OP, (x, weight, bias, None, *attrs), on_parts)[0]
            return whole
        x = x if attrs.channel_axis == 1 else x.permute(0, 3, 1, 2)
        top, bottom = attrs.pads(0, x.shape[2], weight.shape[2])
        left, right = attrs.pads(1, x.shape[3], weight.shape[3])
        depends_on_size = attrs.same and attrs.strides != [1, 1]
        if depends_on_size or top != bottom or left != right or x.shape[2] == 0 or x.shape[3] == 0:
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        y = F.conv2d(x, weight, bias, attrs.strides, [top, left], attrs.dilations, attrs.groups)
        return y if attrs.channel_axis == 1 else y.permute(0, 2, 3, 1)

    def laid_out(self, y: Tensor, attrs: ConvAttributes) -> Tensor:
        return y.contiguous(memory_format=torch.channels_last if attrs.channels_last else torch.contiguous_format)

    def may_need_gradient(self, tensors: Sequence[Tensor | None]) -> bool:
        return any(wants_gradient(tensor) for tensor in tensors)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Any, hidden: Any, causal: bool, p: float
    ) -> Tensor:
        mask = bias if hidden is None else ~hidden if bias is None else torch.where(hidden, -math.inf, bias)
        mask = None if mask is None else mask[(None,) * (4 - mask.dim())]
        is_grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, p, causal, scale=scale, enable_gqa=is_grouped)

    def rnnt_loss(self, logits: Tensor, targets: Tensor, lengths: tuple[Tensor, Tensor], blank: int) -> Any:
        loss = importlib.import_module("torchaudio.functional").rnnt_loss
        return loss(logits, targets, *lengths, blank=blank, reduction="none")


stock = TorchStock()
