"""Where attention cannot be fused whole, optimize fuses its softmax with what is next to it."""

import math
import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu
SHAPE = (2, 3, 12, 20)
OP = "scale_mask_softmax_dropout"


def spellings(lib):
    """Each name's forward, and whether it is fused without dropout. The mask hides all keys of the first query."""
    F = lib.nn.functional

    def scaled_and_biased(self, x, bias, hidden):
        return self.dropout(F.softmax(x / math.sqrt(x.shape[-1]) + bias, -1))

    def biased_if_given(self, x, bias, hidden):
        scores = x * 0.3
        if bias is not None:
            scores += bias
        return self.dropout(self.softmax(scores))

    def with_the_lowest_bias(self, x, bias, hidden):
        return self.dropout(F.softmax(x + (bias.detach() * 0).masked_fill(hidden, -3.4e38), -1))

    def infinitely_filled(self, x, bias, hidden):
        return self.dropout(F.softmax((x + bias).masked_fill(hidden[:, :, 1:2], -math.inf), 3))

    def cast_like_another_tensor(self, x, bias, hidden):
        weights, values = F.softmax(x * 0.3, -1), bias * 2
        return self.dropout(weights.to(values.dtype)) * values

    def finitely_filled(self, x, bias, hidden):
        return self.dropout(F.softmax((x + bias).masked_fill(hidden, -1e30), -1))

    def scaled_by_a_tensor(self, x, bias, hidden):
        return self.dropout(F.softmax(x * bias, -1))

    def with_a_larger_bias(self, x, bias, hidden):
        first = x[:1, :1]
        return self.dropout(F.softmax(first + bias, -1))

    def with_its_scores(self, x, bias, hidden):
        scores = x * 0.3 + bias
        return self.dropout(F.softmax(scores, -1)) * scores

    def alone(self, x, bias, hidden):
        return self.dropout(F.softmax(x, -1))

    def over_the_queries(self, x, bias, hidden):
        return self.dropout(F.softmax(x + bias, 2))

    def written_to(self, x, bias, hidden):
        weights = self.dropout(F.softmax(x + bias, -1)) * 1
        weights[0] = 0
        return weights

    found = [scaled_and_biased, biased_if_given, with_the_lowest_bias, infinitely_filled, written_to]
    found += [cast_like_another_tensor]
    missed = [finitely_filled, scaled_by_a_tensor, with_a_larger_bias, with_its_scores, alone, over_the_queries]
    return {each.__name__: (each, each in found) for each in (*found, *missed)}


NAMES = list(spellings(blocks.Anything()))


@pytest.fixture
def host(eager_framework, monkeypatch):
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)
    return eager_framework


@pytest.fixture
def as_on_a_gpu(host, monkeypatch):
    """Paddle's softmax is left alone on the CPU, where it gives weights to a row that is all minus infinity."""
    monkeypatch.setattr(type(host.api._backend.stock), "weighs_infinite_rows", lambda *_: False)


def twins(host, name, p):
    nn = blocks.layers_of(host.library)
    cls = type(name, (nn.Module,), {"forward": spellings(host.library)[name][0]})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found nothing")
        stock, model = (blocks.block(cls, softmax=nn.Softmax(-1), dropout=nn.Dropout(p)) for _ in range(2))
        return stock, host.api.optimize(model)


def step(library, model, weights=1):
    """The result, and the gradients of the scores and the bias."""
    inputs = [random_tensor(library, SHAPE), random_tensor(library, (1, *SHAPE[1:]), 2)]
    for each in inputs:
        setattr(each, *(("stop_gradient", False) if is_paddle(library) else ("requires_grad", True)))
    hidden = np.random.default_rng(0).random((2, 1, *SHAPE[2:])) > 0.7 * (np.arange(SHAPE[2])[:, None] > 0)
    y = model(*inputs, blocks.tensor(library, hidden))
    (y * weights * random_tensor(library, tuple(y.shape), 4)).sum().backward()
    return [y.detach(), *(each.grad for each in inputs if each.grad is not None)]


@pytest.mark.parametrize("name", NAMES)
def test_a_spelling_or_its_near_miss(host, as_on_a_gpu, name):
    stock, model = twins(host, name, 0.0)
    with counted_ops(host.api) as counts:
        results = step(host.library, model)
    for got, want in zip(results, step(host.library, stock), strict=True):
        assert_close(got, want)
    assert (OP in counts) == spellings(host.library)[name][1]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "over_the_queries"])
def test_dropout_is_fused_whatever_made_the_scores(host, as_on_a_gpu, name):
    """The stock model is given the mask that was drawn."""
    with counted_ops(host.api) as counts:
        y, *gradients = step(host.library, twins(host, name, 0.25)[1])
    assert OP in counts
    kept = blocks.tensor(host.library, np.float32(y.numpy() != 0) / 0.75)
    undropped, *wanted = step(host.library, twins(host, name, 0.0)[0], kept)
    assert 0.65 < (y.numpy() != 0)[abs(undropped.numpy()) > 1e-6].mean() < 0.85
    for got, want in zip([y, *gradients], [undropped * kept, *wanted], strict=True):
        assert_close(got, want)


def test_a_row_with_no_key_gets_the_stock_result_where_that_is_a_number(host):
    x, bias = random_tensor(host.library, SHAPE), blocks.tensor(host.library, np.full(SHAPE, -np.inf, np.float32))
    want, got = (model(x, bias, None).numpy() for model in twins(host, "scaled_and_biased", 0.0))
    np.testing.assert_allclose(np.nan_to_num(got), np.nan_to_num(want))


def test_a_bias_that_the_caller_writes_to_between_steps(host, as_on_a_gpu):
    """As a decoder that picks each item once does."""

    def gradient(model):
        x, bias, total = random_tensor(host.library, SHAPE), random_tensor(host.library, SHAPE, 2), 0
        setattr(x, *(("stop_gradient", False) if is_paddle(host.library) else ("requires_grad", True)))
        for picked in range(3):
            total = total + (model(x, bias, None) * random_tensor(host.library, SHAPE, 3)).sum()
            bias[..., picked] = -1e4
        total.backward()
        return x.grad

    stock, model = twins(host, "biased_if_given", 0.0)
    for _ in range(2):
        with counted_ops(host.api) as counts:
            assert_close(gradient(model), gradient(stock))
        assert counts[OP] == 3
