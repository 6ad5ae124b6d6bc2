"""Layers that fused blocks run on images of either layout. A channels-last image is a view of rows of channels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightop.torch import functional

from .few_pixels import convolve_few_pixels, has_few_pixels
from .parts import has_kernels, is_plain

# What a rule that uses these functions stands in for.
CONVOLUTIONS = ((torch.nn.Conv2d, "forward"), (torch.nn.Conv3d, "forward"))


def has_rows(image: Tensor) -> bool:
    """Whether channels are innermost. They are in both layouts of a single pixel."""
    return image.stride(1) == 1


def plainly_channels_last(image: Tensor) -> Tensor:
    """PyTorch reads a result's layout from its input's strides, and those of axes of extent 1 may say either."""
    rows = image.movedim(1, -1)
    return rows.flatten().view(rows.shape).movedim(-1, 1)


def normalise_and_silu(norm: Any, image: Tensor) -> Tensor:
    return functional.gn_silu(image, norm.num_groups, norm.weight, norm.bias, eps=norm.eps)


def normalise_rows(norm: Any, rows: Tensor) -> Tensor:
    return functional.groupnorm(rows, norm.num_groups, norm.weight, norm.bias, eps=norm.eps, data_format="NHWC")


def convolve(conv: Any, image: Tensor) -> Any:
    """Any layer but a plain convolution is just called."""
    return _convolve(conv, image, conv.bias) if _can_convolve(conv) else conv(image)


def split_conv_bias(conv: Any, image: Tensor) -> tuple[Tensor, Tensor | None]:
    """The layer's result as a convolution and a bias still to be added, on which CUDA would spend a pass."""
    if not _can_convolve(conv):
        return conv(image), None
    y, bias = _convolve(conv, image, None), conv.bias
    return y, bias if bias is None or bias.dtype == y.dtype else bias.to(y.dtype)


def project_rows(conv: Any, rows: Tensor) -> Tensor:
    """Runs the layer on [batch, ..., channels]. On a GPU a pointwise one is a product, which adds its bias for free.

    oneDNN's convolution does so too, and on AMD's processors MKL's product takes twice as long.
    """
    if not rows.is_cpu and _is_plain(conv, torch.nn.Conv2d) and _is_pointwise(conv) and conv.groups == 1:
        return F.linear(rows, conv.weight.flatten(1), conv.bias)
    image: Tensor = conv(rows.movedim(-1, 1))
    return image.movedim(1, -1)


def _can_convolve(conv: Any) -> bool:
    return _is_plain(conv, torch.nn.Conv2d) or (_is_plain(conv, torch.nn.Conv3d) and _is_pointwise(conv))


def _convolve(conv: Any, image: Tensor, bias: Tensor | None) -> Tensor:
    if type(conv) is torch.nn.Conv2d:
        if has_few_pixels(conv, image):
            return convolve_few_pixels(image, conv.weight, bias)
        return F.conv2d(image, _weight_for(image, conv.weight), bias, *_geometry(conv))
    # Along frames alone it is a 2-D convolution, and only those have channels-last kernels at every size.
    weight = _weight_for(image, conv.weight.squeeze(4))
    return torch.unflatten(F.conv2d(image.flatten(3), weight, bias, *_geometry(conv)), 3, image.shape[3:])


def _geometry(conv: Any) -> tuple[Any, ...]:
    padding = conv.padding if isinstance(conv.padding, str) else conv.padding[:2]
    return conv.stride[:2], padding, conv.dilation[:2], conv.groups


def _weight_for(image: Tensor, weight: Tensor) -> Tensor:
    """PyTorch would copy it into the image's layout, more slowly. With gradients, backward would keep this copy."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or type(weight) not in (Tensor, torch.nn.Parameter):
        return weight
    if not has_rows(image) or has_rows(weight) or not has_kernels(weight):
        return weight
    return functional.permute(weight, (0, 2, 3, 1)).movedim(-1, 1)


def _is_plain(conv: Any, kind: type[torch.nn.Conv2d | torch.nn.Conv3d]) -> bool:
    return (
        type(conv) is kind and is_plain(conv) and "_conv_forward" not in conv.__dict__ and conv.padding_mode == "zeros"
    )


def _is_pointwise(conv: Any) -> bool:
    """Whether it takes each pixel of a frame by itself."""
    return bool(conv.kernel_size[-2:] == conv.stride[-2:] == (1, 1) and conv.padding[-2:] == (0, 0))
