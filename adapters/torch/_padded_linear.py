"""A linear layer whose width is no multiple of 8, as a head of 50,257 classes is.

cuBLAS's fast kernels need rows that start at multiples of 16 bytes, and its others take several times as long. So the
products run on padded copies. The result is as dense as the stock one, and backward keeps only what the stock one does.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from lightop._core.break_evens import break_even

_ALIGNED_WIDTH = 8
_MOST_PADDED_ELEMENTS = 1 << 27  # of the result at one time, so that inference needs little more memory
LEAST_PRODUCTS, LEAST_EXTENT = (break_even(f"padded_linear_{name}", "torch", "cuda") for name in ("products", "extent"))


def _padded(tensor: Tensor, axis: int) -> Tensor:
    """`F.pad` would write every element twice."""
    shape, width = list(tensor.shape), tensor.shape[axis]
    shape[axis] += -width % _ALIGNED_WIDTH
    result = tensor.new_empty(shape)
    result.narrow(axis, 0, width).copy_(tensor)
    result.narrow(axis, width, shape[axis] - width).zero_()
    return result


class _PaddedLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wants_x, wants_weight, _ = context.needs_input_grad
        context.save_for_backward(x if wants_weight else None, weight if wants_x else None)
        context.save_for_forward(x, weight)
        width, rows = len(weight), max(_MOST_PADDED_ELEMENTS // len(weight), 1)
        weight, bias = _padded(weight, 0), None if bias is None else _padded(bias, 0)
        y = x.new_empty(*x.shape[:-1], width)
        for given, wanted in zip(x.flatten(0, -2).split(rows), y.view(-1, width).split(rows), strict=True):
            wanted.copy_(F.linear(given, weight, bias)[:, :width])
        return y

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        width, padded = incoming.shape[-1], _padded(incoming, -1)
        rows = padded.flatten(0, -2)
        return (
            None if weight is None else padded @ _padded(weight, 0),
            None if x is None else (rows.T @ x.flatten(0, -2))[:width],
            rows.sum(0)[:width] if context.needs_input_grad[2] else None,
        )

    @staticmethod
    def jvp(context: Any, x_tangent: Tensor, weight_tangent: Tensor, bias_tangent: Tensor | None) -> Tensor:
        x, weight = context.saved_tensors
        return F.linear(x_tangent, weight, bias_tangent) + F.linear(x, weight_tangent)


def pays(x: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    """torch.compile pads such products by itself."""
    if not x.is_cuda or dtype == torch.float32 or is_compiling():
        return False
    width, depth = weight.shape
    return min(x.numel() // depth, depth) >= LEAST_EXTENT and x.numel() * width >= LEAST_PRODUCTS


def padded_linear(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """For a stock layer that multiplies in `dtype`. None where that is as fast, or would raise."""
    if weight.dim() != 2 or len(weight) % _ALIGNED_WIDTH == 0 or x.dim() < 2 or not weight.numel():
        return None
    if x.shape[-1] != weight.shape[1] or x.shape[-1] % _ALIGNED_WIDTH or not pays(x, weight, dtype):
        return None
    if bias is not None and bias.shape != weight.shape[:1]:
        return None
    y: Tensor = _PaddedLinear.apply(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return y
