"""`optimize` on diffusers' UNets, VAEs and Stable Video Diffusion."""

import diffusers
import pytest
import torch
from harness.models import Family, FamilyChecks


def noise(model, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(model.device, model.dtype)


def make_unet(**options):
    config = {
        "block_out_channels": (8, 16),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "cross_attention_dim": 12,
        "attention_head_dim": 2,
    }
    return diffusers.UNet2DConditionModel(**config | options)


def run_unet(model, device=None, batch=2, size=(6, 4), **options):
    return model(noise(model, batch, 4, *size), 10, noise(model, batch, 3, 12), **options).sample


def make_plain_unet(**options):
    config = {
        "in_channels": 1,
        "block_out_channels": (8, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 2,
        "mid_block_scale_factor": 2,
    }
    return diffusers.UNet2DModel(**config | options)


def run_plain_unet(model, device=None, batch=2, size=(6, 4)):
    return model(noise(model, batch, 1, *size), 10).sample


def make_vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    return diffusers.AutoencoderKL(**blocks, block_out_channels=(8, 16), norm_num_groups=2)


def run_vae(model, device=None, batch=2, size=(6, 4)):
    return model(noise(model, batch, 3, *size)).sample


def make_video_unet():
    return diffusers.UNetSpatioTemporalConditionModel(
        block_out_channels=(64, 64),
        down_block_types=("CrossAttnDownBlockSpatioTemporal", "DownBlockSpatioTemporal"),
        up_block_types=("UpBlockSpatioTemporal", "UpBlockSpatioTemporal"),
        layers_per_block=1,
        cross_attention_dim=12,
        num_attention_heads=2,
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
    )


def run_video_unet(model, device=None, batch=2, size=(4, 2), frames=3):
    return model(noise(model, batch, frames, 8, *size), 10, noise(model, batch, 2, 12), noise(model, batch, 3)).sample


def make_video_vae():
    return diffusers.AutoencoderKLTemporalDecoder(
        down_block_types=("DownEncoderBlock2D",) * 2, block_out_channels=(32, 32), layers_per_block=2
    )


def run_video_vae(model, device=None, batch=2, size=(3, 2), frames=3):
    return model.decode(noise(model, batch * frames, 4, *size), frames).sample


CONVOLUTIONAL = frozenset({"gn_silu", "groupnorm", "bias_dropout_add"})
TRANSFORMING = CONVOLUTIONAL | {"layernorm", "ln_add_dropout", "geglu"}
UNET = Family("unet", make_unet, run_unet, TRANSFORMING)
PLAIN_UNET = Family("plain_unet", make_plain_unet, run_plain_unet, CONVOLUTIONAL)
VAE = Family("vae", make_vae, run_vae, CONVOLUTIONAL)
VIDEO_UNET = Family("video_unet", make_video_unet, run_video_unet, TRANSFORMING)
VIDEO_VAE = Family("video_vae", make_video_vae, run_video_vae, CONVOLUTIONAL)
FAMILIES = [UNET, PLAIN_UNET, VAE, VIDEO_UNET, VIDEO_VAE]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
class TestFamilies(FamilyChecks):
    pass
