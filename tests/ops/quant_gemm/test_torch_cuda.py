"""The quantised ops in CUDA graphs, on side streams, on the mma.sync kernels, and at sizes that only a GPU has."""

import pytest
import torch

import lightop.torch as ops
from tests import drivers
from tests.ops.quant_gemm.checkpoints import Experts, block

pytestmark = pytest.mark.cuda

HIDDEN, INNER, EXPERTS = 256, 128, 6
CPU = drivers.make(drivers.Key("torch", "eager", "cpu"))
each_form = pytest.mark.parametrize(("bits", "activation_bits"), [(4, 16), (4, 8), (8, 8)])
each_size = pytest.mark.parametrize("tokens", [3, 300])


def weights_of_a_block(bits):
    options = {"group": 64, "asymmetric": True} if bits == 4 else {}
    return [Experts.random((EXPERTS, *shape), bits, **options) for shape in [(2 * INNER, HIDDEN), (HIDDEN, INNER)]]


def layer_and_inputs(device, bits, activation_bits, tokens):
    torch.manual_seed(0)
    layer = ops.nn.FusedExperts(*(each.packed(CPU) for each in weights_of_a_block(bits)), activation_bits)
    x, ids = torch.randn(tokens, HIDDEN, dtype=torch.float16), torch.randint(EXPERTS, (tokens, 2))
    return layer.to(device), x.to(device), torch.rand(tokens, 2, device=device), ids.to(device)


@each_form
@each_size
def test_replays_may_route_differently(device, bits, activation_bits, tokens):
    layer, x, weights, ids = layer_and_inputs(device, bits, activation_bits, tokens)
    linear = ops.nn.W8A8Linear.from_float(torch.nn.Linear(HIDDEN, HIDDEN, device=device))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(linear(x), weights, ids)
    for routing in (
        torch.randint_like(ids, -1, EXPERTS),
        torch.full_like(ids, 4),
        torch.full_like(ids, -1),
        ids.clone(),
    ):
        ids.copy_(routing)
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(linear(x), weights, ids))
    assert y.any()


def test_numbers_as_scales_are_captured(device):
    a = torch.ones(4, 64, dtype=torch.int8, device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.gemm_w8a8(a, a.T, 0.5, 3, out_dtype=torch.float32)
    a.fill_(2)
    graph.replay()
    assert y.eq(384).all()


@each_form
def test_a_side_stream_sees_earlier_work(device, bits, activation_bits):
    layer, x, weights, ids = layer_and_inputs(device, bits, activation_bits, 40)
    wanted, late_x, late_ids = layer(x, weights, ids), torch.zeros_like(x), torch.full_like(ids, -1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        y = layer(late_x.copy_(x), weights, late_ids.copy_(ids))
    torch.cuda.synchronize()
    assert torch.equal(y, wanted)


@each_form
@each_size
@pytest.mark.parametrize("forced", ["0", "1"])
def test_the_block_with_and_without_mma_sync(device, monkeypatch, bits, activation_bits, tokens, forced):
    monkeypatch.setenv("LIGHTOP_FORCE_MMA_SYNC", forced)
    layer, *inputs = layer_and_inputs(device, bits, activation_bits, tokens)
    x, weights, ids = (tensor.cpu().numpy() for tensor in inputs)
    wanted = torch.from_numpy(block(x, *(each.dequantized() for each in weights_of_a_block(bits)), weights, ids))
    # The reference rounds nothing. 8 bits cost the inner rows about 2% of their norm, and float16 each step 0.03%.
    assert (layer(*inputs).cpu() - wanted).norm() < (0.04 if activation_bits == 8 else 0.002) * wanted.norm()


@pytest.mark.parametrize("tokens", [3, 100, 1000])
@pytest.mark.parametrize("forced", ["0", "1"])
def test_sums_are_exact_with_and_without_mma_sync(device, monkeypatch, tokens, forced):
    monkeypatch.setenv("LIGHTOP_FORCE_MMA_SYNC", forced)
    a, weight = (torch.randint(-128, 128, (rows, 1024), dtype=torch.int8, device=device) for rows in (tokens, 520))
    y = ops.gemm_w8a8(a, weight.T, 1.0, 1.0, out_dtype=torch.float32)
    assert torch.equal(y.double(), a.double() @ weight.double().T)


def last_row_set(rows, width, device):
    matrix = torch.zeros(rows, width, dtype=torch.int8, device=device)
    matrix[-1].random_(-8, 8)
    return matrix


@pytest.mark.parametrize(("m", "n", "k"), [(524_300, 64, 4096), (3, 524_304, 4096), (65_600, 32_768, 128)])
def test_a_dense_product_past_32_bits(device, m, n, k):
    """Of the rows, the weight and the result in turn."""
    a, weight = last_row_set(m, k, device), last_row_set(n, k, device)
    weight[-1] = a[-1]
    y = ops.gemm_w8a8(a, weight.T, 1.0, 1.0, out_dtype=torch.float32)
    assert y[-1, -1] == a[-1].float().square().sum()
    y[-1, -1] = 0
    assert not y.any()


def test_quantising_past_32_bits(device):
    x = last_row_set(524_300, 4096, device).bfloat16()
    rows, scale = ops.quantize_per_token(x)
    torch.testing.assert_close((rows[-1:], scale[-1:]), ops.quantize_per_token(x[-1:].clone()), rtol=0, atol=0)
    assert rows[-1].any()
    assert not rows[:-1].any()


@each_form
@pytest.mark.parametrize(("m", "n", "k"), [(524_300, 16, 4096), (262_200, 4096, 128)])
def test_routed_rows_past_32_bits(device, bits, activation_bits, m, n, k):
    """Of the rows and the result in turn."""
    layer = ops.nn.MoEGemm(Experts.random((2, n, k), bits).packed(CPU), activation_bits).to(device)
    x, ids = last_row_set(m, k, device).half(), torch.tensor([1, 0], device=device).repeat(m, 1)
    y, wanted = layer(x, ids), layer(x[-1:], ids[-1:])
    torch.testing.assert_close(y[-1:], wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())
    assert y[-1].any()
    assert not y[:-1].any()


@each_form
@each_size
def test_experts_past_32_bits(device, bits, activation_bits, tokens):
    one = ops.nn.MoEGemm(Experts.random((1, 4096, 4096), bits).packed(CPU), activation_bits).to(device)
    count = 2**32 // one.weight.numel() + 1
    with torch.device(device):
        many = ops.nn.MoEGemm(ops.ExpertWeights.empty(count, 4096, 4096, bits=bits), activation_bits)
        x, ids = torch.randn(tokens, 4096, dtype=torch.float16), torch.zeros(tokens, 1, dtype=torch.int32)
    many.weight[-1], many.scales[-1] = one.weight[0], one.scales[0]
    wanted = one(x, ids)
    torch.testing.assert_close(many(x, ids + count - 1), wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())
