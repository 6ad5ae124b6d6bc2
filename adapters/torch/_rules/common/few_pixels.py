"""A 3x3 convolution of few pixels by a large weight, as deep in a UNet, on the CPU.

oneDNN repacks the filters on every call, which there can take longer than the arithmetic, but it reads a channels-last
image in place. So the weight goes in as the image, with a pixel for each filter, and the patches go in as the filters.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightop._core.break_evens import break_even

_FEWEST_WEIGHTS = break_even("swapped_conv_weight", "torch", "cpu")
_FILTERS_PER_PIXEL = break_even("swapped_conv_filters", "torch", "cpu")


def has_few_pixels(conv: torch.nn.Conv2d, image: Tensor) -> bool:
    if not image.is_cpu or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    # A recorded graph may later meet larger images.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    weight = conv.weight
    return (
        weight.numel() >= _FEWEST_WEIGHTS
        and 0 < image.numel() // conv.in_channels <= conv.out_channels // _FILTERS_PER_PIXEL
        and conv.kernel_size == (3, 3)
        and conv.stride == conv.padding == conv.dilation == (1, 1)
        and conv.groups == 1
        and type(weight) is torch.nn.Parameter
        and weight.dtype == image.dtype == torch.float32
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
    )


def convolve_few_pixels(image: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Keeps the image's size, and gives a channels-last result."""
    rows = image.movedim(1, -1)
    patches = F.pad(rows, (0, 0, 1, 1, 1, 1)).unfold(1, 3, 1).unfold(2, 3, 1)
    if not weight.is_contiguous():  # a patch takes the order that a filter has in memory
        patches, weight = patches.movedim(3, -1), weight.movedim(1, -1)
    patches, filters = patches.flatten(3).flatten(0, 2), weight.flatten(1)
    products = F.conv2d(filters[None, :, None].movedim(-1, 1), patches[..., None, None])
    y = products.view(*rows.shape[:-1], -1).contiguous()
    return (y if bias is None else y + bias).movedim(-1, 1)
