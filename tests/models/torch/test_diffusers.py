"""`optimize` on diffusers' UNets, VAEs and Stable Video Diffusion."""

import copy
import json

import diffusers
import pytest
import torch
from diffusers.models import attention, attention_processor, resnet
from diffusers.models.transformers.transformer_temporal import TransformerSpatioTemporalModel
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.blocks import counted_ops
from tests.models.torch.family import Family, FamilyChecks, assert_same_results, report_of
from tests.models.torch.layout_copies import layout_copies


@pytest.fixture(autouse=True)
def one_thread_and_exact_float32():
    """On models this small, threads only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.set_num_threads(threads)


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
TRANSFORMING = CONVOLUTIONAL | {"layernorm", "ln_add_dropout", "bias_glu"}
UNET = Family("unet", make_unet, run_unet, TRANSFORMING)
PLAIN_UNET = Family("plain_unet", make_plain_unet, run_plain_unet, CONVOLUTIONAL)
VAE = Family("vae", make_vae, run_vae, CONVOLUTIONAL)
VIDEO_UNET = Family("video_unet", make_video_unet, run_video_unet, TRANSFORMING)
VIDEO_VAE = Family("video_vae", make_video_vae, run_video_vae, CONVOLUTIONAL)
FAMILIES = [UNET, PLAIN_UNET, VAE, VIDEO_UNET, VIDEO_VAE]


def convert_weights(model):
    """As its user may. `to` cannot, where convolutions have both two and three axes."""
    for name, weight in model.named_parameters():
        if weight.dim() > 3 and "time_conv_out" not in name:  # that one is given a contiguous video
            weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)


def variant(family, **options):
    return Family(family.name, lambda: family.make(**options), family.run, family.ops)


def assert_same_training_step(family, stock, fused, device):
    assert_same_results(family.results(fused, device), family.results(stock, device))


@pytest.mark.parametrize("family", FAMILIES, ids=str)
class TestFamilies(FamilyChecks):
    def test_gradient_checkpointing(self, family, device):
        stock, fused = family.pair(device)
        fused.enable_gradient_checkpointing()
        assert_same_training_step(family, stock, fused, device)

    def test_saving_and_loading(self, family, device, tmp_path):
        stock, fused = family.pair(device)
        assert repr(type(fused)) == repr(type(stock))  # pipelines record its module and its name
        fused.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == type(stock).__name__
        loaded = type(stock).from_pretrained(tmp_path).to(device)
        assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)

        halved = {name: value / 2 for name, value in stock.state_dict().items()}
        fused.load_state_dict(halved)
        assert_close(ops.optimize(fused).state_dict(), halved, rtol=0, atol=0)


def test_the_counter_finds_only_copies_that_rearrange():
    x, weight = torch.randn(2, 3, 4, 5), torch.randn(6, 3, 3, 3)
    channels_last = x.contiguous(memory_format=torch.channels_last)
    assert layout_copies(channels_last.contiguous) == [((2, 3, 4, 5), "aten::contiguous")]
    assert layout_copies(lambda: torch.conv2d(channels_last, weight)) == [((6, 3, 3, 3), "aten::conv2d")]
    assert not layout_copies(lambda: (x.clone(), channels_last.half(), x[0].expand(x.shape).contiguous()))


IMAGES = [{"size": (8, 8)}, {"size": (7, 5), "batch": 1}, {"size": (2, 2)}, {"size": (1, 6)}, {"batch": 64}]
VIDEOS = [*IMAGES[:4], {"frames": 1}, {"frames": 1, "batch": 1, "size": (2, 2)}, {"frames": 32}]


@pytest.mark.parametrize(
    ("family", "inputs", "most"),
    [
        (UNET, IMAGES, 2),
        (PLAIN_UNET, [IMAGES[0], IMAGES[2], IMAGES[4]], 1),  # it takes only even sizes
        (VAE, [*IMAGES[:3], IMAGES[4]], 4),  # each half has two ends
        (VIDEO_UNET, VIDEOS, 2),
        (VIDEO_VAE, VIDEOS, 4),  # its last layer, after conv_out, makes two as before
    ],
    ids=[str(family) for family in FAMILIES],
)
@torch.no_grad()
def test_only_inputs_and_results_change_layout(family, inputs, most, device):
    stock, fused = (model.eval() for model in family.pair(device))
    assert len(layout_copies(lambda: family.run(stock))) > 3 * most
    convert_weights(fused)
    for options in inputs:
        copies = layout_copies(lambda options=options: family.run(fused, **options))
        assert len(copies) <= most, options
        got, want = family.run(fused, **options), family.run(stock, **options)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert got.is_contiguous() or not want.is_contiguous()


def test_a_model_optimised_in_inference_mode_still_trains(device):
    stock, fused = (UNET.pair(device)[0] for _ in range(2))
    with torch.inference_mode():
        ops.optimize(fused)
    assert_same_training_step(UNET, stock, fused, device)


@pytest.mark.parametrize("family", [UNET, VIDEO_UNET], ids=str)
def test_blocks_outside_a_known_model_stay_contiguous(family, device):
    stock, fused = (family.pair(device)[0] for _ in range(2))
    layouts = []
    ops.optimize(fused.down_blocks).get_submodule("0").register_forward_hook(
        lambda _, __, outputs: layouts.extend(image.is_contiguous() for image in outputs[1])
    )
    assert_same_training_step(family, stock, fused, device)
    assert layouts == [True, True]


@pytest.mark.parametrize(
    "options",
    [
        {"use_linear_projection": True, "transformer_layers_per_block": 2},
        {"only_cross_attention": True, "resnet_skip_time_act": True, "resnet_out_scale_factor": 2.0},
        {"resnet_time_scale_shift": "scale_shift"},
    ],
    ids=["linear", "cross only", "scale and shift"],
)
def test_other_configurations_are_fused(options, device):
    stock, fused = variant(UNET, **options).pair(device)
    assert_same_training_step(UNET, stock, fused, device)
    assert "left: its" not in report_of(stock)


def test_dropout_stays():
    stock, fused = VAE.pair("cpu")
    for model in (stock, fused):
        for layer in model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 1.0
    assert_same_training_step(VAE, stock, fused, "cpu")


@torch.no_grad()
def test_masks_controlnet_residuals_and_freeu(device):
    stock, fused = UNET.pair(device)
    options = {
        "encoder_attention_mask": torch.tensor([[1, 1, 0], [0, 1, 1]], device=device),
        "down_block_additional_residuals": [
            noise(stock, 2, *shape) for shape in [(8, 6, 4), (8, 6, 4), (8, 3, 2), (16, 3, 2)]
        ],
        "mid_block_additional_residual": noise(stock, 2, 16, 3, 2),
    }
    convert_weights(fused)
    assert len(layout_copies(lambda: run_unet(fused, **options))) == 2
    for model in (stock, fused):
        model.enable_freeu(s1=0.9, s2=0.2, b1=1.2, b2=1.4)
    assert_close(run_unet(fused, **options), run_unet(stock, **options), rtol=1e-4, atol=1e-4)


class Adapted(torch.nn.Module):
    """Wraps a layer as a LoRA does, and exposes its weight as PEFT's do."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return 1.1 * self.base(x)


def adapt(model):
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d) and name != "linear_1":
                setattr(parent, name, Adapted(layer))


class HalvingProcessor(attention_processor.AttnProcessor2_0):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) / 2


def chunk(model):
    for layer in model.modules():
        if hasattr(layer, "set_chunk_feed_forward"):
            layer.set_chunk_feed_forward(1, dim=0)


@pytest.mark.parametrize("family", [UNET, VIDEO_UNET], ids=str)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (adapt, "its conv_in is not a plain Conv2d"),
        (lambda model: model.set_attn_processor(HalvingProcessor()), "its processor is a HalvingProcessor"),
        (chunk, None),
    ],
    ids=["adapters", "processor", "chunks"],
)
def test_changes_before_or_after_take_effect(family, change, reason, device):
    stock, fused_first = family.pair(device)
    change(stock), change(fused_first)
    changed_first = copy.deepcopy(stock)
    assert (f"left: {reason}" if reason else "residual + layer norm") in report_of(changed_first)
    want = family.results(stock, device)
    for model in (fused_first, changed_first):
        assert_same_results(family.results(model, device), want)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        (variant(UNET, act_fn="mish"), "its nonlinearity is a Mish"),
        (variant(PLAIN_UNET, downsample_type="resnet", upsample_type="resnet"), "it resamples"),
        (
            variant(UNET, mid_block_type="UNetMidBlock2DSimpleCrossAttn"),
            "its UNetMidBlock2DSimpleCrossAttn may need contiguous images",
        ),
    ],
    ids=["mish", "resampling", "unknown block"],
)
def test_unknown_options_are_left_and_reported(family, reason, device):
    stock, fused = family.pair(device)
    assert_same_training_step(family, stock, fused, device)
    assert f"left: {reason}" in report_of(stock)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: attention_processor.Attention(8, qk_norm="layer_norm"), "it has a norm_q"),
        (lambda: attention.BasicTransformerBlock(8, 2, 4, norm_type="ada_norm_single"), "its norm_type is"),
        (lambda: make_unet(block_out_channels=(8, 160)), "convolutions this wide train faster contiguous on the CPU"),
    ],
    ids=["query norm", "adaptive norm", "wide"],
)
def test_layers_that_are_left_are_reported(make, reason):
    assert f"left: {reason}" in report_of(make())


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("name", ["Flux", "HunyuanVideo", "CogVideoX", "Cosmos"])
def test_the_rotary_embedding_in_a_processor(name, autocasts, device):
    """They spell it in pairs or in halves, behind an import, or on a slice that they then overwrite."""
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "in_channels": 4}
    axes, video = (4, 4, 8), {"hidden_states": (2, 4, 1, 4, 4)}
    settings, shapes = {
        "Flux": (
            {"num_single_layers": 0, "joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": axes},
            {"hidden_states": (2, 4, 4), "pooled_projections": (2, 8), "img_ids": (4, 3), "txt_ids": (3, 3)},
        ),
        "HunyuanVideo": (
            {"num_single_layers": 0, "text_embed_dim": 8, "pooled_projection_dim": 8, "rope_axes_dim": axes},
            video | {"pooled_projections": (2, 8), "guidance": (2,), "encoder_attention_mask": (2, 3)},
        ),
        "CogVideoX": (
            {"time_embed_dim": 8, "text_embed_dim": 8, "use_rotary_positional_embeddings": True},
            {"hidden_states": (2, 1, 4, 4, 4), "image_rotary_emb": (2, 4, 16)},
        ),
        "Cosmos": ({"text_embed_dim": 8, "adaln_lora_dim": 4, "concat_padding_mask": False}, video),
    }[name]
    torch.manual_seed(0)
    stock = getattr(diffusers, f"{name}Transformer{2 if name == 'Flux' else 3}DModel")(**heads, **settings).to(device)
    shapes |= {"encoder_hidden_states": (2, 3, 8), "timestep": (2,)}
    batch = {key: torch.rand(shape, device=device) + ("mask" in key) for key, shape in shapes.items()}
    model, results = ops.optimize(copy.deepcopy(stock)), []
    for each in (stock, model, model):  # the first step runs on copies
        each.zero_grad()
        with torch.autocast(device, torch.bfloat16, autocasts), counted_ops(ops) as counts:
            y = each(**batch).sample
        y.square().sum().backward()
        results.append([y, torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])])
    assert counts["rope_bshd"] + counts["rope_bhsd"] == 2
    for own, want in zip(results[-1], results[0], strict=True):
        assert_close(own, want, rtol=0, atol=(4e-2 if autocasts else 1e-4) * float(want.detach().abs().max()))


def test_a_wide_model_runs_channels_last_for_inference():
    assert "fused: channels_last" in report_of(make_unet(block_out_channels=(8, 160)).eval())


@pytest.mark.parametrize("switched", [False, True])
def test_the_blend_keeps_frames_that_are_images(switched):
    stock = resnet.AlphaBlender(0.3, switch_spatial_to_temporal_mix=switched)
    inputs = torch.randn(2, 4, 3, 2, 2), torch.randn(2, 4, 3, 2, 2), torch.tensor([[0, 1, 0], [1, 0, 0]])
    assert_close(ops.optimize(copy.deepcopy(stock))(*inputs), stock(*inputs))


@torch.no_grad()
def test_more_pixels_than_cuda_has_room_for_as_heads(device):
    """The temporal block then permutes as the stock one does."""
    torch.manual_seed(0)
    stock = TransformerSpatioTemporalModel(
        num_attention_heads=64, attention_head_dim=4, in_channels=256, cross_attention_dim=4
    ).to(device)
    fused = ops.optimize(copy.deepcopy(stock))
    for width, permutes in [(31, False), (32, True)]:
        video = torch.randn(2, 256, 32, width, device=device).to(memory_format=torch.channels_last)
        inputs = video, torch.randn(2, 1, 4, device=device), torch.zeros(1, 2, device=device)
        assert bool(layout_copies(lambda inputs=inputs: fused(*inputs))) == permutes
        assert_close(fused(*inputs).sample, stock(*inputs).sample, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["hook", "patch"])
def test_a_users_hook_or_patch_may_view_its_image(kind, device):
    def flattened(image):
        return image.view(image.shape[0], -1).view_as(image) * 2

    stock, fused = UNET.pair(device)
    for model in (stock, fused := copy.deepcopy(fused)):
        block = model.mid_block
        if kind == "hook":
            block.register_forward_hook(lambda layer, inputs, image: flattened(image))
        else:
            block.forward = lambda *inputs, own=block.forward, **options: flattened(own(*inputs, **options))
    assert_same_training_step(UNET, stock, fused, device)
