"""What PyTorch's own operators allow to be written between forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import lightop.torch as ops
from tests.frameworks.torch.transformed import FORMS, assert_near, noise_like


def gradients_after_an_edit(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = [y for y in function(*inputs) if y.requires_grad]
    return torch.autograd.grad([y.mul_(2).add_(1) for y in results], inputs, noise_like(results))


@pytest.mark.parametrize("make", FORMS)
def test_a_result_may_be_edited_unless_it_is_that_of_a_softmax_or_a_relu(device, make):
    call = make(device)
    if call.formula.name in ("bias_relu", "bn_add_relu", "channel_affine_relu") or (
        "softmax" in call.formula.name and not call.arguments.get("p")
    ):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # as PyTorch's own raise
            gradients_after_an_edit(call, call.inputs)
    else:
        edited = slice(1 if call.arguments.get("return_sum") else None)  # PyTorch's norms keep their input too
        exact = gradients_after_an_edit(lambda *inputs: [y.clone() for y in call.exact(*inputs)[edited]], call.inputs)
        assert_near(gradients_after_an_edit(lambda *inputs: call(*inputs)[edited], call.inputs), exact)


def test_attention_may_be_edited_inside_a_checkpoint(device):
    def block(q):
        return ops.attention(q, q, q, layout="BSHD").add_(q).sin()

    q = torch.randn(2, 8, 2, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    got, want = (torch.autograd.grad(y.sum(), q) for y in (checkpoint(block, q, use_reentrant=False), block(q)))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("first_is_fused", [False, True])
@pytest.mark.parametrize("first_trains", [False, True])
def test_training_may_update_statistics_that_a_pending_batch_norm_used(device, first_is_fused, first_trains):
    def fused(x, *running, training):
        return ops.bn_relu(x, *running, training=training)

    def stock(x, *running, training):
        return F.batch_norm(x, *running, training=training).relu()

    def gradient(first, second):
        (x,) = noise_like([torch.empty(4, 3, 5, device=device)])
        running = torch.zeros(3, device=device), torch.ones(3, device=device)
        # PyTorch's evaluation reads the statistics as backward finds them, and lightop's as forward did.
        used = [each.clone() for each in running] if first is stock and second is stock and first_is_fused else running
        y = first(x.requires_grad_(), *used, training=first_trains) + second(x * 2, *running, training=True)
        return torch.autograd.grad(y.square().sum(), x)

    assert_near(gradient(fused if first_is_fused else stock, fused), gradient(stock, stock))


@pytest.mark.parametrize("function", [ops.ln_add_dropout, ops.rn_add_dropout])
def test_a_norms_weight_has_no_gradient_if_only_the_sum_is_used(device, function):
    x, residual, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (3, 8), 8))
    function(x, residual, weight, p=0.0, return_sum=True)[1].sum().backward()
    assert weight.grad is None
    assert torch.equal(x.grad, torch.ones_like(x))
