"""diffusers' convolutional blocks, for images and for video."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import resnet, upsampling
from torch import Tensor

from lightop.torch._kit import KIT

from .common.images import (
    CONVOLUTIONS,
    convolve,
    has_rows,
    normalise_and_silu,
    plainly_channels_last,
    project_rows,
    split_conv_bias,
)
from .common.parts import DROPOUT, GROUP_NORM, add_residual, drop_rate, has_kernels, is_still
from .common.probes import Case, call, image, noise
from .common.rule import rule

_RESIDUAL_FUSION = "group norm + SiLU, bias + time embedding, bias + residual"
# PyTorch's channels-last kernel for CUDA indexes its result with 32 bits.
_MOST_UPSAMPLED_ELEMENTS = 2**31 - 2
_SILU = (torch.nn.SiLU,)
_PARTS = {"norm1": GROUP_NORM, "norm2": GROUP_NORM, "nonlinearity": _SILU, "dropout": DROPOUT}


def _residual_block(block: Any, image: Tensor, temb: Tensor) -> Tensor:
    """`temb` is [batch, channels] or [batch, frames, channels]. Each part is looked up when the stock code would."""
    x = normalise_and_silu(block.norm1, image)
    is_bias_late = block.time_emb_proj is not None and _use_of_time(block) == "default"
    is_bias_late = is_bias_late and KIT.is_sealed(block.time_emb_proj)
    x, bias = split_conv_bias(block.conv1, x) if is_bias_late else (convolve(block.conv1, x), None)
    time: Any = temb if isinstance(block, resnet.ResnetBlock2D) else None  # for a block with no projection
    if block.time_emb_proj is not None:
        time = block.time_emb_proj(temb if getattr(block, "skip_time_act", False) else block.nonlinearity(temb))
        time = (time if bias is None else time + bias).movedim(-1, 1)[..., None, None]
    use = _use_of_time(block)
    if use == "default" and time is not None:
        x = x + time
    if use == "scale_shift":
        scale, shift = torch.chunk(time, 2, dim=1)
        x = block.nonlinearity(block.norm2(x) * (1 + scale) + shift)
    elif is_still(block.norm2, GROUP_NORM) and is_still(block.nonlinearity, _SILU):
        x = normalise_and_silu(block.norm2, x)
    else:
        x = block.nonlinearity(block.norm2(x))
    if not is_still(block.dropout, DROPOUT) or drop_rate(block.dropout):
        x = block.dropout(x)
    if not has_rows(image):
        total: Tensor = block.conv2(x) + (image if block.conv_shortcut is None else block.conv_shortcut(image))
        return total
    is_bias_late = block.conv_shortcut is None or KIT.is_sealed(block.conv_shortcut)
    y, bias = split_conv_bias(block.conv2, x) if is_bias_late else (convolve(block.conv2, x), None)
    rows = image.movedim(1, -1)
    rows = rows if block.conv_shortcut is None else project_rows(block.conv_shortcut, rows)
    return add_residual(y.movedim(1, -1), bias, rows, 0.0).movedim(-1, 1)


def _use_of_time(block: Any) -> str:
    return getattr(block, "time_embedding_norm", "default")


def _image_blocks() -> Iterator[Case]:
    wider = {"out_channels": 8, "skip_time_act": True, "output_scale_factor": 2.0}
    for options in ({}, wider, {"time_embedding_norm": "scale_shift"}):
        block = resnet.ResnetBlock2D(in_channels=4, groups=2, temb_channels=3, **options)
        yield call(block, image(2, 4, 3, 2), noise(2, 3))
    timeless = resnet.ResnetBlock2D(in_channels=4, groups=2, temb_channels=None, time_embedding_norm="group")
    yield call(timeless, noise(2, 4, 3, 2), None)


def _temporal_blocks() -> Iterator[Case]:
    yield call(resnet.TemporalResnetBlock(32, 64, 3), image(2, 32, 3, 2, 2), noise(2, 3, 3))
    yield call(resnet.TemporalResnetBlock(32, 32, None), image(2, 32, 3, 2, 2), None)


def _video_blocks() -> Iterator[Case]:
    yield call(resnet.SpatioTemporalResBlock(32, 32, 3), image(2, 32, 2, 2), noise(2, 3), torch.zeros(1, 2))


def _blenders() -> Iterator[Case]:
    for strategy in resnet.AlphaBlender.strategies:
        blender = resnet.AlphaBlender(0.3, strategy, switch_spatial_to_temporal_mix=strategy == "learned")
        yield call(blender, noise(1, 3, 2, 2, 2), noise(1, 3, 2, 2, 2), torch.tensor([[0, 1]]))


def _upsamplers() -> Iterator[Case]:
    for use_conv, name, size in ((False, "conv", None), (True, "conv", (5, 3)), (True, "other", None)):
        yield call(upsampling.Upsample2D(4, use_conv, name=name), image(2, 4, 3, 2), size)


@rule(_RESIDUAL_FUSION, _image_blocks, parts=_PARTS, reads=CONVOLUTIONS)
class ResnetBlock2D(resnet.ResnetBlock2D):
    def objection(self) -> str | None:
        return None if self.upsample is None and self.downsample is None else "it resamples"

    def forward(self, input_tensor: Tensor, temb: Any, *args: Any, **kwargs: Any) -> Tensor:
        lacks_time = temb is None and self.time_embedding_norm == "scale_shift"  # which the stock code refuses
        if args or kwargs or lacks_time or not has_kernels(input_tensor):
            return super().forward(input_tensor, temb, *args, **kwargs)
        y = _residual_block(self, input_tensor, temb)
        return y if self.output_scale_factor == 1 else y / self.output_scale_factor


@rule(_RESIDUAL_FUSION, _temporal_blocks, parts=_PARTS, reads=CONVOLUTIONS)
class TemporalResnetBlock(resnet.TemporalResnetBlock):
    def forward(self, input_tensor: Tensor, temb: Tensor) -> Tensor:
        if not has_kernels(input_tensor):
            return super().forward(input_tensor, temb)
        return _residual_block(self, input_tensor, temb)


@rule("channels_last at any frame count", _video_blocks, passes_on=True)
class SpatioTemporalResBlock(resnet.SpatioTemporalResBlock):
    def forward(self, hidden_states: Tensor, temb: Any = None, image_only_indicator: Any = None) -> Tensor:
        y: Tensor = super().forward(hidden_states, temb, image_only_indicator)
        return plainly_channels_last(y) if has_rows(y) else y


@rule("the blend in one pass", _blenders)
class AlphaBlender(resnet.AlphaBlender):
    def forward(self, x_spatial: Tensor, x_temporal: Tensor, image_only_indicator: Any = None) -> Tensor:
        if x_spatial.dtype != x_temporal.dtype:
            return super().forward(x_spatial, x_temporal, image_only_indicator)
        alpha = self.get_alpha(image_only_indicator, x_spatial.ndim).to(x_spatial.dtype)
        start, end = (x_spatial, x_temporal) if self.switch_spatial_to_temporal_mix else (x_temporal, x_spatial)
        return torch.lerp(start, end, alpha)


@rule("channels_last at any batch size", _upsamplers, reads=CONVOLUTIONS)
class Upsample2D(upsampling.Upsample2D):
    def objection(self) -> str | None:
        return None if self.interpolate and self.norm is None and not self.use_conv_transpose else ""

    def forward(self, hidden_states: Tensor, output_size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        batch, channels, height, width = hidden_states.shape
        size = (2 * height, 2 * width) if output_size is None else output_size
        fits = channels == self.channels and batch * channels * size[0] * size[1] <= _MOST_UPSAMPLED_ELEMENTS
        if args or kwargs or not fits or not has_rows(hidden_states):
            return super().forward(hidden_states, output_size, *args, **kwargs)
        y: Tensor = F.interpolate(plainly_channels_last(hidden_states), size=size, mode="nearest")
        if self.use_conv:
            y = convolve(self.conv if self.name == "conv" else self.Conv2d_0, y)
        return y
