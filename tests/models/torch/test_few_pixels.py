"""Wide diffusion blocks on small images, whose weights the CPU reads in place."""

import copy

import pytest
import torch
from diffusers.models import resnet, upsampling
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.torch.layout_copies import layout_copies

WIDTH = 704


def pair(stock, layout=torch.contiguous_format):
    return stock.eval(), ops.optimize(copy.deepcopy(stock)).to(memory_format=layout)


def image(batch, height, width, channels=WIDTH):
    return torch.randn(batch, height, width, channels).movedim(-1, 1)


def repacked_weights(step):
    """How many weights of several taps reach PyTorch's convolution as filters."""
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    return sum(event.input_shapes[1][2:] != [1, 1] for event in profile.events() if event.name == "aten::convolution")


@pytest.fixture(scope="module", params=[torch.contiguous_format, torch.channels_last], ids=str)
def blocks(request):
    torch.manual_seed(0)
    return pair(resnet.ResnetBlock2D(in_channels=WIDTH + 32, out_channels=WIDTH, temb_channels=8), request.param)


@pytest.fixture(params=[1, 2], ids="{} threads".format)
def threads(request):
    """PyTorch gives a pointwise convolution to oneDNN only when it has several."""
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "repacked"),
    [((1, 4, 4), 0), ((3, 5, 7), 0), ((2, 1, 1), 0), ((1, 1, 1), 0), ((1, 1, 6), 0), ((1, 11, 16), 0), ((1, 3, 59), 2)],
    ids=str,
)
@torch.no_grad()
def test_a_residual_block_gives_the_stock_result(blocks, threads, shape, repacked):
    stock, fused = blocks
    inputs = image(*shape, WIDTH + 32), torch.randn(shape[0], 8)
    got = fused(*inputs)
    assert_close(got, stock(*inputs), rtol=1e-4, atol=1e-4)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert repacked_weights(lambda: fused(*inputs)) == repacked
    if not repacked:
        assert all(torch.Size(found.shape).numel() < 9 * WIDTH**2 for found in layout_copies(lambda: fused(*inputs)))


@pytest.mark.parametrize(
    ("options", "repacked"),
    [({}, 0), ({"bias": False}, 0), ({"padding": 0}, 1), ({"kernel_size": 5}, 1), ({"name": "other"}, 0)],
    ids=str,
)
@pytest.mark.parametrize("batch", [0, 2])
@torch.no_grad()
def test_an_upsampler_gives_the_stock_result(options, repacked, batch):
    stock, fused = pair(upsampling.Upsample2D(WIDTH, use_conv=True, **options))
    x = image(batch, 2, 3)
    assert_close(fused(x), stock(x), rtol=1e-4, atol=1e-4)
    assert repacked_weights(lambda: fused(x)) == (repacked if batch else 1)


@pytest.mark.parametrize(
    "mode",
    [torch.enable_grad, lambda: torch.autocast("cpu", dtype=torch.bfloat16)],
    ids=["gradients", "autocast"],
)
def test_other_modes_keep_the_plain_convolution(blocks, mode):
    with torch.no_grad(), mode():
        assert repacked_weights(lambda: blocks[1](image(1, 2, 2, WIDTH + 32), torch.randn(1, 8))) == 2
