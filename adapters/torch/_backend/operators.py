"""PyTorch's own operators, for formulas and for the calls that no kernel takes. torch.compile traces them."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from lightop._core.stock import Stock, activations_of
from lightop._ops.conv.options import OP, ConvAttributes

from . import lora
from .calls import any_distributed, wants_gradient
from .tracing import constant


def dense(y: Tensor, channels_last: bool) -> Tensor:
    """With a kernel's strides. Inside vmap, `contiguous` takes no other memory format than the usual one."""
    if not channels_last:
        return y.contiguous()
    return y if y.stride(1) == 1 and y.movedim(1, -1).is_contiguous() else y.movedim(1, -1).contiguous().movedim(-1, 1)


class TorchStock(Stock):
    library, functional, activations = torch, F, activations_of(torch)

    def has(self, operator: str, x: Tensor) -> bool:
        return operator != "rnnt_loss" or (x.dtype != torch.float64 and bool(importlib.util.find_spec("torchaudio")))

    def shaped_like(self, residual: Tensor, y: Tensor) -> Tensor:
        if residual.shape != y.shape:
            raise ValueError(f"lightop.{OP}: residual must have the result's shape")
        return residual

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_in_out: bool = False) -> Tensor:
        return F.linear(x, weight.t() if is_in_out else weight, bias)

    def can_add_products_in_place(self, x: Tensor, weight: Tensor, bias: Any, a: Tensor, b: Tensor) -> bool:
        return lora.can_add_in_place(x, weight, bias, a, b)

    def lora_linear(self, x: Tensor, weight: Tensor, bias: Any, a: Tensor, b: Tensor, *options: Any) -> Any:
        return lora.LoraLinear.apply(x, weight, bias, a, b, *options)  # type: ignore[no-untyped-call]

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
        top, bottom = attrs.pads(0, x.shape[2], constant(weight.shape[2]))
        left, right = attrs.pads(1, x.shape[3], constant(weight.shape[3]))
        depends_on_size = attrs.same and attrs.strides != [1, 1]
        has_no_pixels = not torch.jit.is_tracing() and (x.shape[2] == 0 or x.shape[3] == 0)
        if depends_on_size or top != bottom or left != right or has_no_pixels:
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        y = F.conv2d(x, weight, bias, attrs.strides, [top, left], attrs.dilations, attrs.groups)
        return y if attrs.channel_axis == 1 else y.permute(0, 2, 3, 1)

    def laid_out(self, y: Tensor, attrs: ConvAttributes) -> Tensor:
        return dense(y, attrs.channels_last)

    def may_need_gradient(self, tensors: Sequence[Tensor | None]) -> bool:
        # Inside vmap, a tensor does not show that a transform round it wants its gradient.
        return any(wants_gradient(tensor) for tensor in tensors) or _are_functorch_transforms_active()

    def ctc_loss(self, logits: Tensor, targets: Tensor, lengths: Any, blank: int, zero_infinity: bool) -> Any:
        if not _are_functorch_transforms_active():
            return super().ctc_loss(logits, targets, lengths, blank, zero_infinity)
        # On a GPU the public function asks whether to use cuDNN, which vmap cannot batch.
        losses = torch._ctc_loss(logits.log_softmax(-1), targets, lengths[0], lengths[1], blank, zero_infinity)[0]
        return losses.masked_fill(losses == math.inf, 0.0) if zero_infinity else losses

    def with_gradient(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        if not _are_functorch_transforms_active():
            return super().with_gradient(function, x)
        y, pull_back = torch.func.vjp(function, x)[:2]
        return y, pull_back(torch.ones_like(y))[0]

    def group_norm(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return torch.group_norm(x, groups, weight, bias, eps)  # F.group_norm refuses groups of one value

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
