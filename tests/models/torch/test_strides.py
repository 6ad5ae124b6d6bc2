"""A diffusion model runs channels last, and its parameters keep their strides, which all these count on."""

import copy

import pytest
import torch
from accelerate import disk_offload
from safetensors.torch import load_file, save_file
from torch.nn.utils import parameters_to_vector, prune
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.torch.family import assert_same_results, called_ops
from tests.models.torch.test_diffusers import UNET

pytestmark = pytest.mark.cpu


def test_the_stock_model_resumes_from_a_fused_optimisers_state(device):
    def step(model, state=None):
        optimiser = torch.optim.AdamW(model.parameters(), eps=1e-3, fused=True)  # eps hides gradients' rounding
        if state:
            optimiser.load_state_dict(state)
        UNET.results(model, device)
        optimiser.step()
        return optimiser.state_dict()

    stock, fused = UNET.pair(device)
    step(stock, step(stock))
    state, resumed = step(fused), UNET.make()
    resumed.load_state_dict(fused.state_dict())
    step(resumed, state)
    assert_close(resumed.state_dict(), stock.state_dict(), rtol=0, atol=1e-5)


def test_safetensors_and_flat_vectors(device, tmp_path):
    stock, fused = UNET.pair(device)
    save_file(fused.state_dict(), tmp_path / "weights")
    assert_close(load_file(tmp_path / "weights"), stock.state_dict(), rtol=0, atol=0)
    assert torch.equal(parameters_to_vector(fused.parameters()), parameters_to_vector(stock.parameters()))


def test_lbfgs(device):
    def trained(model):
        torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2).step(lambda: UNET.results(model, device)[0])
        return model.state_dict()

    assert_close(*map(trained, UNET.pair(device)), rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_inference_permutes_the_weights_unless_their_user_has(device):
    stock, fused = UNET.pair(device)
    want = UNET.run(stock, device)
    for is_converted in (False, True):
        model = fused.to(memory_format=torch.channels_last) if is_converted else fused
        ran = called_ops(lambda model=model: assert_close(UNET.run(model, device), want, rtol=1e-4, atol=1e-4))
        assert ("permute" in ran) != is_converted


def prune_convolutions(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            prune.l1_unstructured(layer, "weight", 0.5)


def edit_data(model):
    for weight in model.parameters():
        weight.data.mul_(0.5)


@pytest.mark.parametrize("change", [prune_convolutions, edit_data])
def test_a_change_of_the_weights_after_a_call_takes_effect(device, change):
    stock, fused = UNET.pair(device)
    UNET.run(fused, device)
    change(stock), change(fused)
    assert_same_results(UNET.results(fused, device), UNET.results(stock, device))


@pytest.mark.parametrize("offload", ["accelerate", "groups"])
@torch.no_grad()
def test_offloading_to_disk(device, tmp_path, offload):
    stock = UNET.pair(device)[0].eval()
    fused, cpu = ops.optimize(copy.deepcopy(stock)), torch.device("cpu")
    if offload == "accelerate":
        disk_offload(fused, tmp_path, cpu)
    else:
        fused.enable_group_offload(cpu, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    assert any(tmp_path.iterdir())
    inputs = torch.randn(2, 4, 6, 4), 10, torch.randn(2, 3, 12)
    assert_close(fused(*inputs).sample, stock(*inputs).sample, rtol=1e-4, atol=1e-4)
