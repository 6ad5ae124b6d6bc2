"""What only PyTorch asks of `lora_linear`, whose backward there is a function of its own."""

import pytest
import torch

import lightop.torch as ops
from lightop._ops import FORMULAS

OPTIONS = {"scale": 0.5, "p": 0.25, "seed": 3}


def inputs(device, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape, device=device, dtype=dtype) for shape in ((2, 5, 16), (8, 16)))
    a, b = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 16), (8, 3)))
    return x.requires_grad_(), weight, a, b


def penalty(function, x, weight, a, b):
    grads = torch.autograd.grad(function(x, weight, a, b, **OPTIONS).square().sum(), (x, a, b), create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, a, b))


def batched(function, x, weight, a, b):
    y = function(x, weight, a, b, scale=0.5)
    incoming = torch.arange(2 * y.numel(), device=y.device).view(2, *y.shape).sin()
    return torch.autograd.grad(y, (x, a, b), incoming, is_grads_batched=True)


def edited(function, x, weight, a, b):
    return torch.autograd.grad(function(x, weight, a, b, **OPTIONS).relu_().sum(), (x, a, b))


@pytest.mark.cpu
@pytest.mark.parametrize("use", [penalty, batched, edited])
def test_it_is_the_formula_under(device, use):
    for got, want in zip(
        *(use(each, *inputs(device)) for each in (ops.lora_linear, FORMULAS["lora_linear"])), strict=True
    ):
        torch.testing.assert_close(got, want, rtol=0, atol=1e-5 * want.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_x_once_in_16_bits_and_the_adapters_gradients_in_float32(device, dtype):
    tensors, saved = inputs(device, dtype), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    with hooks, torch.autocast(device, torch.bfloat16):
        y = ops.lora_linear(*tensors, **OPTIONS)
    y.sum().backward()
    assert [tensor.dtype for tensor in saved if tensor.shape == tensors[0].shape] == [y.dtype] == [torch.bfloat16]
    assert [tensors[at].grad.dtype for at in (0, 2, 3)] == [dtype, torch.float32, torch.float32]
