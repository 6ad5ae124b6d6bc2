"""The adapter repeats a step's call without running it, but only where the step would have done the same."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.blocks import counted_ops
from tests.models.torch.family import called_ops

pytestmark = pytest.mark.usefixtures("pytorch")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout, self.norm = nn.Linear(8, 8), nn.Dropout(0.0), nn.LayerNorm(8)

    def forward(self, x, residual):
        return self.norm(self.dropout(self.linear(x)) + residual)


class Sum(nn.Module):
    def forward(self, x, residual):
        return F.layer_norm(x + residual, (8,))


def twins(stock, device):
    return stock.to(device), ops.optimize(copy.deepcopy(stock))


def step(model, *inputs):
    y = model(*inputs)
    return y, torch.autograd.grad(y.sin().sum(), list(model.parameters())) if y.requires_grad else ()


def test_later_calls_run_the_op_and_none_of_the_step(device):
    (_, fused), x = twins(Block(), device), torch.randn(3, 8, device=device)
    for _ in range(2):
        step(fused, x, x * 2)
    with counted_ops(ops) as counts:
        assert "ln_add_dropout_bias" in called_ops(lambda: step(fused, x, x * 2))
    assert not counts


def test_every_change_between_calls_takes_effect(device):
    pair, x = twins(Block(), device), torch.randn(3, 8, device=device)

    def check(residual=x * 2, tolerance=1e-4):
        for _ in range(3):
            assert_close(
                *(step(model, x.to(model.norm.bias.dtype), residual) for model in pair), rtol=tolerance, atol=tolerance
            )

    check()
    check(x[:1])
    check(x.T.contiguous().T)
    with torch.no_grad():
        check()
    with torch.autocast(device, torch.bfloat16):
        check(tolerance=0.1)
        check(x.bfloat16(), tolerance=0.1)
    for change in (
        lambda model: setattr(model.norm, "eps", 0.5),
        lambda model: setattr(model.dropout, "p", 1.0),
        lambda model: model.dropout.eval(),
        lambda model: setattr(model.norm, "weight", nn.Parameter(model.norm.weight * 2)),
    ):
        for model in pair:
            change(model)
        check()
    for model in pair:
        model.double()
    check(x.double())


def test_a_tensor_that_was_given_twice_need_not_be_again(device):
    (stock, fused), (x, other) = twins(Sum(), device), torch.randn(2, 3, 8, device=device).unbind()
    for residual in (x, x, other, other, x):
        assert_close(fused(x, residual), stock(x, residual))


def test_each_call_draws_a_mask_from_the_generator(device):
    fused, x = twins(Block(), device)[1], torch.randn(64, 8, device=device)
    fused.dropout.p = 0.5

    def calls():
        torch.manual_seed(0)
        return [step(fused, x, x * 2)[0] for _ in range(4)]

    first = calls()
    assert not torch.equal(first[2], first[3])
    assert all(map(torch.equal, first, calls()))


def test_a_part_is_found_as_python_would_find_it(device):
    pair, x = twins(Block(), device), torch.randn(3, 8, device=device)
    for model in pair:
        model(x, x)
        vars(model.norm)["weight"] = torch.full((8,), 3.0, device=device)
    assert_close(*(model(x, x) for model in pair))


def test_autocast_does_not_cast_a_bias_that_a_kernel_adds(device):
    fused, x = twins(Block(), device)[1], torch.randn(3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        sources = [node for node, _ in fused(x, x).grad_fn.next_functions]
    assert any(getattr(node, "variable", None) is fused.linear.bias for node in sources)


def test_explain_says_what_has_declined(device):
    fused, x = twins(Sum(), device)[1], torch.randn(3, 8, device=device)
    assert [(entry.fused, entry.detail) for entry in ops.explain(fused)] == [(True, "residual + norm")]
    fused(x, x[:1])
    assert [(entry.fused, entry.detail) for entry in ops.explain(fused)] == [
        (True, "norm"),
        (False, "residual + norm: no gain or no kernel for its calls so far"),
    ]
    fused(x, x * 2)
    assert [entry.fused for entry in ops.explain(fused)] == [True]
