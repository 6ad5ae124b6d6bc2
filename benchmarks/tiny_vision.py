"""Small models of timm and diffusers, each with a batch."""

from collections.abc import Iterator
from typing import Any

import torch

Batch = dict[str, Any]
_VIT = {"img_size": 32, "embed_dim": 48, "depth": 2, "num_heads": 2}
_STAGES = {"depths": (1, 1, 2, 1)}
TIMM: dict[str, dict[str, Any]] = {
    "beit_base_patch16_224": _VIT,
    "convnext_atto": _STAGES,
    "convnextv2_atto": _STAGES,
    "deit3_small_patch16_224": _VIT,
    "densenet121": {"block_config": (2, 2, 2, 2)},
    "efficientnet_b0": {},
    "eva02_tiny_patch14_224": _VIT | {"img_size": 28},
    "maxvit_pico_rw_256": {"img_size": 64},
    "mixer_s16_224": {"img_size": 32},
    "mobilenetv2_050": {},
    "mobilenetv3_small_050": {},
    "mobilevit_xxs": {},
    "poolformer_s12": {},
    "pvt_v2_b0": {},
    "regnety_002": {},
    "resnet18": {},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "window_size": 2, "embed_dim": 24, "depths": (2, 2, 2, 2)},
    "vit_tiny_patch16_224": _VIT,
}

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}
_IMAGE, _TEXT = (2, 4, 8, 8), {"encoder_hidden_states": (2, 6, 32), "timestep": (2,)}
_POOLED = {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 4}
# Each class's settings, and its inputs' shapes.
DIFFUSERS: dict[str, tuple[dict[str, Any], dict[str, tuple[int, ...]]]] = {
    "AutoencoderKL": (
        _BLOCKS | {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2},
        {"sample": (2, 3, 16, 16)},
    ),
    "AutoencoderKLWan": ({"base_dim": 8, "num_res_blocks": 1}, {"sample": (1, 3, 5, 16, 16)}),
    "CogVideoXTransformer3DModel": (
        _HEADS | {"in_channels": 4, "time_embed_dim": 8, "text_embed_dim": 32, "max_text_seq_length": 6},
        _TEXT | {"hidden_states": (2, 1, 4, 8, 8)},
    ),
    "DiTTransformer2DModel": (
        _HEADS | {"sample_size": 8},
        {"hidden_states": _IMAGE, "timestep": (2,), "class_labels": (2,)},
    ),
    "FluxTransformer2DModel": (
        _HEADS | _POOLED | {"num_single_layers": 2, "axes_dims_rope": (4, 4, 8)},
        _TEXT | {"hidden_states": (2, 16, 4), "pooled_projections": (2, 32), "img_ids": (16, 3), "txt_ids": (6, 3)},
    ),
    "HunyuanVideoTransformer3DModel": (
        _HEADS
        | {"in_channels": 4, "num_single_layers": 2, "text_embed_dim": 32, "pooled_projection_dim": 32}
        | {"rope_axes_dim": (4, 4, 8)},
        _TEXT
        | {"hidden_states": (2, 4, 1, 8, 8), "pooled_projections": (2, 32), "guidance": (2,)}
        | {"encoder_attention_mask": (2, 6)},
    ),
    "PixArtTransformer2DModel": (
        _HEADS | {"sample_size": 8, "cross_attention_dim": 32, "caption_channels": 32},
        _TEXT | {"hidden_states": _IMAGE},
    ),
    "SanaTransformer2DModel": (
        _HEADS
        | {"in_channels": 4, "num_cross_attention_heads": 2, "cross_attention_head_dim": 16}
        | {"cross_attention_dim": 32, "caption_channels": 32, "sample_size": 8},
        _TEXT | {"hidden_states": _IMAGE},
    ),
    "SD3Transformer2DModel": (
        _HEADS | _POOLED | {"sample_size": 8, "caption_projection_dim": 32},
        _TEXT | {"hidden_states": _IMAGE, "pooled_projections": (2, 32)},
    ),
    "UNet2DConditionModel": (
        _BLOCKS
        | {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 32}
        | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        _TEXT | {"sample": _IMAGE},
    ),
    "UNet2DModel": (
        _BLOCKS
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        {"sample": (2, 3, 8, 8), "timestep": (2,)},
    ),
    "WanTransformer3DModel": (
        _HEADS | {"in_channels": 4, "text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 32},
        _TEXT | {"hidden_states": (2, 4, 2, 8, 8)},
    ),
}
_OF_INTEGERS = ("timestep", "class_labels", "encoder_attention_mask")


def of_timm(name: str) -> Iterator[tuple[Any, Iterator[Batch]]]:
    import timm

    size = TIMM[name].get("img_size", 64)
    yield timm.create_model(name, num_classes=10, **TIMM[name]), iter([{"x": torch.randn(4, 3, size, size)}])


def of_diffusers(name: str) -> Iterator[tuple[Any, Iterator[Batch]]]:
    import diffusers

    settings, shapes = DIFFUSERS[name]
    batch = {
        key: torch.ones(shape, dtype=torch.long) if key in _OF_INTEGERS else torch.randn(shape)
        for key, shape in shapes.items()
    }
    yield getattr(diffusers, name)(**settings), iter([batch])
