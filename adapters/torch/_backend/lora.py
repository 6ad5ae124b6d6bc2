"""A frozen linear layer and its LoRA update as one node of autograd's graph.

Apart, the update would read the base result back, and autograd would add two gradients of x in a pass of their own.
Here PyTorch's product adds to what the update's kernel has written, both ways.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .calls import call
from .tracing import is_exporting

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_FORWARD = torch.ops.lightop.lora.default


def can_add_in_place(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> bool:
    """Tracers, transforms and split tensors get the two apart."""
    if is_compiling() or is_exporting() or not torch.is_grad_enabled():
        return False
    if not _PLAIN.issuperset(map(type, (x, weight, bias, a, b))):
        return False
    if weight.requires_grad or (bias is not None and bias.requires_grad) or x.numel() == 0 or weight.numel() == 0:
        return False
    return not (torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, seed: Any, *options: Any
    ) -> Tensor:
        y: Tensor
        y, hidden = _FORWARD(x, a, b, None if bias is None else F.linear(x, weight, bias), seed, *options, True)
        if bias is None:
            _as_rows(y).addmm_(_as_rows(x), weight.T)
        ctx.save_for_backward(x, weight, a, b, hidden, seed)
        ctx.options = options
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, a, b, hidden, seed = ctx.saved_tensors
        inputs, wanted = (x, a, b), [ctx.needs_input_grad[at] for at in (0, 3, 4)]
        if torch.is_grad_enabled() or type(grad_y) is not Tensor or _is_transformed(grad_y):
            grad_x, grad_a, grad_b = _through_autograd(grad_y, weight, inputs, wanted, seed, ctx.options)
        else:
            dtypes = [each.dtype if is_wanted else None for each, is_wanted in zip(inputs, wanted, strict=True)]
            grad_x, grad_a, grad_b, _ = call("lora_backward", grad_y, *inputs, hidden, seed, *ctx.options, *dtypes)
            if grad_x is not None:
                _as_rows(grad_x).addmm_(_as_rows(grad_y), weight)
        return grad_x, None, None, grad_a, grad_b, None, *[None] * len(ctx.options)


def _is_transformed(grad: Tensor) -> bool:
    is_batched = torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad)
    return is_batched or forward_ad._current_level >= 0


def _through_autograd(
    grad_y: Tensor, weight: Tensor, inputs: tuple[Tensor, ...], wanted: list[bool], seed: Any, options: tuple[Any, ...]
) -> list[Tensor | None]:
    """For a backward that is itself differentiated or batched."""
    with torch.enable_grad(), torch._C._DisableFuncTorch(), torch._C._DisableAutocast():
        # Views, so that one input's gradient leaves out what reaches it through another.
        x, a, b = views = [each.view_as(each) for each in inputs]
        y = call("lora", x, a, b, F.linear(x, weight), seed, *options)[0]
    targets = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(y, targets, grad_y, create_graph=torch.is_grad_enabled()))
    return [next(found) if is_wanted else None for is_wanted in wanted]
