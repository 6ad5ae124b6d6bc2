"""Runs diffusers' UNets and VAE halves channels last, from their first convolution to their last.

The blocks between keep the layout they are given. These models keep their classes, whose modules pipelines record.
"""

import functools
from typing import Any

import torch
from diffusers.models.autoencoders.autoencoder_kl_temporal_decoder import TemporalDecoder
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.unets.unet_2d import UNet2DModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel
from diffusers.models.unets.unet_spatio_temporal_condition import UNetSpatioTemporalConditionModel
from torch.nn import Module

from lightop._core.abi import device_kind
from lightop._core.break_evens import break_even
from lightop._fuse.rules import Swap, become, qualified_name

from .common.channels_last import FirstConv2d, LastConv2d, store_weights_channels_last
from .common.rule import SWAPS, objection_to_code

# These only chain their layers, so they take any layout.
_BLOCKS = frozenset(
    f"diffusers.models.unets.{name}"
    for name in (
        *(f"unet_2d_blocks.{kind}{way}Block2D" for kind in ("", "Attn", "CrossAttn") for way in ("Down", "Up")),
        *(f"unet_3d_blocks.{kind}{way}BlockSpatioTemporal" for kind in ("", "CrossAttn") for way in ("Down", "Up")),
        "unet_2d_blocks.UNetMidBlock2D",
        "unet_2d_blocks.UNetMidBlock2DCrossAttn",
        "unet_2d_blocks.DownEncoderBlock2D",
        "unet_2d_blocks.UpDecoderBlock2D",
        "unet_3d_blocks.UNetMidBlockSpatioTemporal",
        "unet_3d_blocks.MidBlockTemporalDecoder",
        "unet_3d_blocks.UpBlockTemporalDecoder",
    )
)


def _blocks(model: Any) -> list[Module]:
    blocks = *getattr(model, "down_blocks", ()), model.mid_block, *getattr(model, "up_blocks", ())
    return [block for block in blocks if block is not None]


def _objection(digests: str, model: Any) -> str | None:
    if any(type(layer) is FirstConv2d for layer in model.conv_in.modules()):
        return ""
    for name in ("conv_in", "conv_out"):
        conv = getattr(model, name)
        if type(conv) is not torch.nn.Conv2d or "forward" in vars(conv):
            return f"its {name} is not a plain Conv2d"
    for block in _blocks(model):
        if qualified_name(type(block)) not in _BLOCKS:
            return f"its {type(block).__name__} may need contiguous images"
    widths = (layer.out_channels for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    device = device_kind(model.conv_in.weight.device)
    if max(widths) >= break_even("contiguous_images", "torch", device, training=model.training):
        return "convolutions this wide train faster contiguous on the CPU"
    return objection_to_code(digests, type(model).forward)


def _run_channels_last(model: Any) -> None:
    for part in (model.conv_in, *_blocks(model), model.conv_out):
        store_weights_channels_last(part)
    become(FirstConv2d)(model.conv_in)
    become(LastConv2d)(model.conv_out)


for _stock, _digests in (
    (UNet2DConditionModel, "383d0391"),
    (UNet2DModel, "2ed95e31"),
    (UNetSpatioTemporalConditionModel, "d827da20"),
    (Encoder, "9a0b7be9"),
    (Decoder, "f94aee7e"),
    (TemporalDecoder, "43e64b15"),
):
    SWAPS[qualified_name(_stock)] = Swap(
        _run_channels_last,
        "channels_last",
        functools.partial(_objection, _digests),
        is_applied=lambda model: type(model.conv_in) is FirstConv2d,
    )
