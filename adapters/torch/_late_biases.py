"""Linear layers and convolutions as the recogniser reads them: a product, and then a bias that a step may take in.

A fused op makes the bias's gradient for free, and takes it in any dtype, so autocast's cast of it is spared too.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

_PLAIN = (Tensor, nn.Parameter)


def _may_leave_bias(x: Tensor, weight: Tensor) -> bool:
    """Without gradients it costs nothing inside the product."""
    return torch.is_grad_enabled() and type(weight) in _PLAIN and type(x) in _PLAIN


def product(x: Tensor, weight: Tensor, bias: Tensor, *, late: bool = True) -> tuple[Tensor, Tensor | None]:
    """The result, and a bias that is still to be added."""
    if not (late and _may_leave_bias(x, weight)):
        return F.linear(x, weight, bias), None
    return F.linear(x, weight), bias


def matrix_product(bias: Tensor, x: Tensor, weight: Tensor, *, late: bool = True) -> tuple[Tensor, Tensor | None]:
    if not (late and _may_leave_bias(x, weight)) or bias.dim() != 1:
        return torch.addmm(bias, x, weight), None
    return x @ weight, bias


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return F.linear(input, weight)
    y, late_bias = product(input, weight, bias)
    return add_bias(y, late_bias)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    y, late_bias = matrix_product(input, mat1, mat2)
    return add_bias(y, late_bias)


def convolved(convolve: Any, x: Tensor, weight: Tensor, bias: Tensor, *geometry: Any) -> tuple[Tensor, Tensor | None]:
    """cuDNN adds a bias in a pass of its own, which torch.compile fuses by itself.

    oneDNN adds it for free, and only its gradient is spared a pass, by the CPU's kernel for planes.
    """
    is_plain = type(weight) in _PLAIN and type(x) in _PLAIN and x.dim() == weight.dim()
    if is_plain and not is_compiling() and (x.is_cuda or (torch.is_grad_enabled() and x.is_contiguous())):
        return convolve(x, weight, None, *geometry), bias
    return convolve(x, weight, bias, *geometry), None


def add_channel_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype).reshape(-1, *[1] * (y.dim() - 2))


def convolution(convolve: Any) -> Callable[..., Tensor]:
    def expansion(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        if bias is None:
            return convolve(input, weight, None, stride, padding, dilation, groups)
        y, late_bias = convolved(convolve, input, weight, bias, stride, padding, dilation, groups)
        return add_channel_bias(y, late_bias)

    return expansion
