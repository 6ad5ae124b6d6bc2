"""optimize finds a handwritten attention in its usual spellings, and leaves its near misses."""

import math
import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu
SHAPE = (2, 3, 20, 8)


@pytest.fixture
def host(eager_framework, monkeypatch):
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)
    blocks.fuse_attention_at_any_size(monkeypatch)
    return eager_framework


def spellings(lib):
    """Each name's forward, which gets a bias and a boolean mask that keeps keys, and whether it is attention."""
    F = lib.nn.functional

    def swapped(x):
        return x.transpose([0, 1, 3, 2]) if is_paddle(lib) else x.transpose(2, 3)

    def plain(self, q, k, v, bias, keep):
        return lib.matmul(F.softmax(lib.matmul(q, swapped(k)) / math.sqrt(q.shape[-1]), -1), v)

    def with_layers(self, q, k, v, bias, keep):
        keys = swapped(k)
        return self.dropout(self.softmax((q * self.scale) @ keys + bias)) @ v

    def transposed_by_the_product(self, q, k, v, bias, keep):
        if self.framework == "paddle":
            scores = lib.matmul(q, k, transpose_y=True)
        elif self.framework == "oneflow":
            scores = lib.matmul(q, k, transpose_b=True)
        else:
            scores = q.matmul(k.mT)
        return lib.matmul(F.softmax(scores * self.scale, 3), v)

    def capped(self, q, k, v, bias, keep):
        scores = lib.tanh(q @ swapped(k) * self.scale / 2.0) * 2.0
        return F.softmax(scores + bias, -1) @ v

    def masked_if_given(self, q, k, v, bias=None, keep=None):
        scores = q @ swapped(k) * self.scale
        if keep is not None:
            scores = scores.masked_fill(keep == 0, -1e9)
        return F.softmax(scores, -1) @ v

    def biased_if_given(self, q, k, v, bias=None, keep=None):
        scores = q @ swapped(k) * self.scale
        if bias is not None:
            scores = scores + bias
        return F.softmax(scores, -1) @ v

    def with_a_fill_above_the_bias(self, q, k, v, bias, keep):
        far_below = bias - 1e30
        return F.softmax((q @ swapped(k) + far_below).masked_fill(keep == 0, -1e9), -1) @ v

    def infinitely_masked(self, q, k, v, bias, keep):
        hidden = lib.logical_not(keep[:, :, 1:2])
        return F.softmax((q @ swapped(k)).masked_fill(hidden, -math.inf), -1) @ v

    def in_batches(self, q, k, v, bias, keep):
        keys, q, v = swapped(k).flatten(0, 1), q.flatten(0, 1), v.flatten(0, 1)
        return lib.bmm(F.softmax(lib.bmm(q, keys), -1), v)

    def over_the_queries(self, q, k, v, bias, keep):
        return F.softmax(q @ swapped(k), 2) @ v

    def with_its_weights(self, q, k, v, bias, keep):
        weights = F.softmax(q @ swapped(k), -1)
        return weights @ v + weights[..., :8]

    def mildly_masked(self, q, k, v, bias, keep):
        return F.softmax((q @ swapped(k)).masked_fill(keep, -3.0), -1) @ v

    def scaled_by_a_tensor(self, q, k, v, bias, keep):
        return F.softmax(q @ swapped(k) * bias, -1) @ v

    def with_shared_keys(self, q, k, v, bias, keep):
        keys = swapped(k)[:1]
        return F.softmax(q @ keys, -1) @ v

    found = [plain, with_layers, transposed_by_the_product, capped, infinitely_masked, in_batches]
    found += [masked_if_given, biased_if_given]
    missed = [over_the_queries, with_its_weights, mildly_masked, scaled_by_a_tensor, with_shared_keys]
    missed += [with_a_fill_above_the_bias]
    return {each.__name__: (each, each in found) for each in (*found, *missed)}


def twins(host, forward):
    nn = blocks.layers_of(host.library)
    cls = type(forward.__name__, (nn.Module,), {"forward": forward})
    parts = {"scale": 0.4, "framework": host.framework}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found nothing")
        stock, model = (blocks.block(cls, softmax=nn.Softmax(-1), dropout=nn.Dropout(0.0), **parts) for _ in range(2))
        return stock, host.api.optimize(model)


def step(library, model, masks=True):
    """The result and the gradients. The first query keeps no key."""
    inputs = [random_tensor(library, SHAPE, seed) for seed in range(3)] + [random_tensor(library, (1, 3, 20, 20), 3)]
    for each in inputs:
        setattr(each, *(("stop_gradient", False) if is_paddle(library) else ("requires_grad", True)))
    keep = np.random.default_rng(0).random((2, 1, 20, 20)) < 0.7 * (np.arange(20)[:, None] > 0)
    y = model(*inputs, blocks.tensor(library, keep)) if masks else model(*inputs[:3])
    (y * random_tensor(library, tuple(y.shape), 4)).sum().backward()
    return [y.detach(), *(each.grad for each in inputs if each.grad is not None)]


def runs_attention_and_agrees(host, stock, model, **options):
    with counted_ops(host.api) as counts:
        results = step(host.library, model, **options)
    for got, want in zip(results, step(host.library, stock, **options), strict=True):
        assert_close(got, want)
    return any("attention" in name for name in counts)


@pytest.mark.parametrize("name", spellings(blocks.Anything()))
def test_a_spelling_or_its_near_miss(host, name):
    forward, is_attention = spellings(host.library)[name]
    assert runs_attention_and_agrees(host, *twins(host, forward)) == is_attention


@pytest.mark.parametrize("name", ["masked_if_given", "biased_if_given"])
def test_without_the_optional_masks(host, name):
    assert runs_attention_and_agrees(host, *twins(host, spellings(host.library)[name][0]), masks=False)


def fused_calls(lib):
    F = lib.nn.functional

    def as_wanted(x):
        return x.transpose([0, 2, 1, 3]) if is_paddle(lib) else x.transpose(1, 2).contiguous().transpose(1, 2)

    def biased(self, q, k, v, bias, keep):
        return F.scaled_dot_product_attention(as_wanted(q), as_wanted(k), as_wanted(v), bias, scale=self.scale)

    def masked(self, q, k, v, bias, keep):
        return F.scaled_dot_product_attention(as_wanted(q), as_wanted(k), as_wanted(v), attn_mask=keep[:, :, 1:2])

    def grouped(self, q, k, v, bias, keep):
        q, k, v = as_wanted(q), as_wanted(k[:, :1]), as_wanted(v[:, :1])
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def causal_from_the_first_key(self, q, k, v, bias, keep):
        return F.scaled_dot_product_attention(as_wanted(q[:, :, :5]), as_wanted(k), as_wanted(v), is_causal=True)

    return {each.__name__: each for each in (biased, masked, grouped, causal_from_the_first_key)}


@pytest.mark.parametrize("name", fused_calls(blocks.Anything()))
def test_the_frameworks_own_attention(host, name):
    if host.framework == "oneflow":
        assert not hasattr(host.library.nn.functional, "scaled_dot_product_attention")
        return
    runs = runs_attention_and_agrees(host, *twins(host, fused_calls(host.library)[name]))
    assert runs == (name != "causal_from_the_first_key")


def test_on_the_cpu_only_a_written_out_softmax_is_replaced(pytorch):
    assert runs_attention_and_agrees(pytorch, *twins(pytorch, spellings(pytorch.library)["plain"][0]))
    assert not runs_attention_and_agrees(pytorch, *twins(pytorch, fused_calls(pytorch.library)["biased"]))


@pytest.mark.parametrize(
    ("order", "reverses_k", "joins"), [("qkv", False, True), ("qvk", False, False), ("qkv", True, False)]
)
def test_the_thirds_of_a_projection_get_one_gradient(pytorch, monkeypatch, order, reverses_k, joins):
    torch = pytorch.library
    blocks.fuse_attention_at_any_size(monkeypatch)

    class Reversed(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.view_as(x)), staticmethod(lambda _, grad: -grad)

    def forward(self, q, k, v, bias, keep):
        qkv = torch.stack([q, k, v]).permute(1, 3, 0, 2, 4).flatten(2) * 1
        parts = dict(zip(order, qkv.reshape(2, 20, 3, 3, 8).permute(2, 0, 3, 1, 4).unbind(0), strict=True))
        k = Reversed.apply(parts["k"]) if reverses_k else parts["k"]
        return torch.nn.functional.scaled_dot_product_attention(parts["q"], k, parts["v"], is_causal=True)

    with counted_ops(pytorch.api) as counts:
        assert runs_attention_and_agrees(pytorch, *twins(pytorch, forward))
    assert ("joined_attention_bshd" in counts) == joins


@pytest.mark.parametrize("name", ["plain", "masked_if_given", "masked"])
def test_the_steps_compile_whole(pytorch, monkeypatch, name):
    torch = pytorch.library
    blocks.fuse_attention_at_any_size(monkeypatch)
    stock, model = twins(pytorch, fused_calls(torch).get(name) or spellings(torch)[name][0])
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for got, want in zip(step(torch, compiled), step(torch, stock), strict=True):
        assert_close(got, want)
    assert "lightop.attention" in graphs[0].code
