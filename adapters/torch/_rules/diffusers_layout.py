"""Runs diffusers' UNets and VAE halves channels last, from their first convolution to their last.

The blocks between keep the layout they are given. The rule gives the model no class of its own.
"""

import functools
from collections.abc import Callable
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
from lightop._fuse.kit import EXCLUDED, stock_class
from lightop._fuse.proof import Proof
from lightop._fuse.rules import Swap, become, qualified_name

from . import SWAPS
from .common.channels_last import FirstConv2d, LastConv2d, note_model
from .common.probes import Case, call, difference, noise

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


def _objection(model: Any) -> str | None:
    for name, fused in (("conv_in", FirstConv2d), ("conv_out", LastConv2d)):
        conv = getattr(model, name)
        if EXCLUDED in vars(conv):
            return f"its {name} is excluded"
        if type(conv) is not fused and (type(conv) is not torch.nn.Conv2d or "forward" in vars(conv)):
            return f"its {name} is not a plain Conv2d"
    for block in _blocks(model):
        if qualified_name(stock_class(type(block))) not in _BLOCKS:
            return f"its {type(block).__name__} may need contiguous images"
    widths = (layer.out_channels for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    device = device_kind(model.conv_in.weight.device)
    if max(widths) >= break_even("contiguous_images", "torch", device, training=model.training):
        return "convolutions this wide train faster contiguous on the CPU"
    return None


def _run_channels_last(model: Any) -> None:
    if not _ends(model):  # a copy has them already
        become(FirstConv2d)(model.conv_in)
        become(LastConv2d)(model.conv_out)
    for conv in _ends(model):
        note_model(model, conv)


def _ends(model: Any) -> list[Module]:
    """An adapter may have wrapped them since."""
    layers = *model.conv_in.modules(), *model.conv_out.modules()
    return [layer for layer in layers if isinstance(layer, FirstConv2d | LastConv2d)]


def _run_as_written(model: Any) -> None:
    for conv in _ends(model):
        become(torch.nn.Conv2d)(conv)


_ONE_LEVEL = {"layers_per_block": 1, "block_out_channels": (4,), "norm_num_groups": 2}
_VIDEO_LEVEL = {"layers_per_block": 1, "block_out_channels": (32,)}


def _conditional_unet() -> Case:
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("CrossAttnUpBlock2D",)}
    model = UNet2DConditionModel(**blocks, **_ONE_LEVEL, cross_attention_dim=3, attention_head_dim=2)
    return call(model, noise(2, 4, 3, 2), 1, noise(2, 2, 3))


def _unet() -> Case:
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",)}
    return call(UNet2DModel(**blocks, **_ONE_LEVEL, attention_head_dim=2), noise(2, 3, 3, 2), 1)


def _video_unet() -> Case:
    blocks = {"down_block_types": ("DownBlockSpatioTemporal",), "up_block_types": ("UpBlockSpatioTemporal",)}
    sizes = {"cross_attention_dim": 3, "addition_time_embed_dim": 2, "projection_class_embeddings_input_dim": 6}
    model = UNetSpatioTemporalConditionModel(**blocks, **_VIDEO_LEVEL, **sizes, num_attention_heads=2)
    return call(model, noise(1, 2, 8, 3, 2), 1, noise(1, 1, 3), noise(1, 3))


def _add_rule(stock: type, case: Callable[[], Case]) -> None:
    proof = Proof("torch", [(stock, "forward")], functools.partial(difference, lambda: [case()], _run_channels_last))
    SWAPS[stock] = Swap(
        _run_channels_last,
        "channels_last",
        _objection,
        proof.objection,
        is_applied=lambda model: bool(_ends(model)),
        undo=_run_as_written,
    )


_add_rule(UNet2DConditionModel, _conditional_unet)
_add_rule(UNet2DModel, _unet)
_add_rule(UNetSpatioTemporalConditionModel, _video_unet)
_add_rule(Encoder, lambda: call(Encoder(**_ONE_LEVEL), noise(2, 3, 3, 2)))
_add_rule(Decoder, lambda: call(Decoder(**_ONE_LEVEL), noise(2, 3, 3, 2)))
_add_rule(TemporalDecoder, lambda: call(TemporalDecoder(**_VIDEO_LEVEL), noise(2, 4, 3, 2), torch.zeros(1, 2), 2))
