"""Linear layers whose width is no multiple of 8 multiply padded copies, and give what the stock ones do."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import lightop.torch as ops
from lightop._fuse import classes
from lightop._ops.mlp import verdicts
from lightop.torch import _padded_linear
from lightop.torch._padded_linear import padded_linear


@pytest.fixture
def padded_widths(monkeypatch):
    """As on a Hopper card at full size, with a result that is made in pieces. It lists each call's width."""
    widths = []
    monkeypatch.setattr(verdicts, "has_fast_kernels", lambda: True)
    monkeypatch.setattr(classes, "_classes", {})
    monkeypatch.setattr(_padded_linear, "pays", lambda x, weight, dtype: widths.append(len(weight)) or True)
    monkeypatch.setattr(_padded_linear, "_MOST_PADDED_ELEMENTS", 64)
    torch.manual_seed(0)
    return widths


@pytest.mark.parametrize("wanted", ["x weight bias", "x", "weight", "bias"])
@pytest.mark.parametrize("width", [1, 13, 22])
def test_first_and_second_derivatives(device, padded_widths, width, wanted):
    shapes = {"x": (3, 2, 8), "weight": (width, 8), "bias": (width,)}
    x, weight, bias = (
        torch.randn(shape, dtype=torch.float64, device=device, requires_grad=name in wanted)
        for name, shape in shapes.items()
    )

    def layer(x, weight, bias):
        return padded_linear(torch.float64, x.transpose(0, 1), weight, bias)

    assert_close(layer(x, weight, bias), torch.nn.functional.linear(x.transpose(0, 1), weight, bias))
    assert layer(x, weight, bias).is_contiguous()
    assert torch.autograd.gradcheck(layer, (x, weight, bias), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, (x, weight, bias), fast_mode=True)


@pytest.mark.parametrize(
    ("x", "weight", "bias"),
    [
        ((2, 8), (16, 8), None),
        ((8,), (3, 8), None),
        ((2, 16), (3, 8), None),
        ((2, 8), (3, 8), (2, 3)),
        ((2, 8), (8,), None),
    ],
)
def test_other_calls_are_left(device, padded_widths, x, weight, bias):
    assert (
        padded_linear(torch.float32, *(each and torch.ones(each, device=device) for each in (x, weight, bias))) is None
    )


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_head(device, padded_widths, name, autocasts):
    cls = getattr(transformers, name)
    config = cls.config_class(vocab_size=51, hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
    stock, ids = cls(config).to(device).eval(), torch.randint(51, (2, 7), device=device)
    model, results = ops.optimize(copy.deepcopy(stock)), []
    for each in (stock, model, model, model):  # later calls may be replayed
        each.zero_grad()
        with torch.autocast(device, torch.bfloat16, autocasts):
            output = each(ids, labels=ids)
        output.loss.backward()
        results.append([output.logits, each.get_input_embeddings().weight.grad])
    assert padded_widths == [51] * 3
    for got in results[1:]:
        for own, want in zip(got, results[0], strict=True):
            tolerance = (2e-2 if autocasts else 1e-4) * float(want.detach().abs().max())
            assert_close(own, want, rtol=0, atol=tolerance, check_stride=True)


@pytest.mark.cuda
def test_the_sizes_from_which_it_pays(device):
    def pays(rows, depth, width, dtype=torch.bfloat16):
        x, weight = (torch.empty(1, device=device).expand(count, depth) for count in (rows, width))
        return _padded_linear.pays(x, weight, dtype)

    assert pays(8192, 768, 50257)
    assert not any([pays(1, 4096, 128257), pays(8192, 768, 10), pays(8192, 768, 50257, torch.float32)])
