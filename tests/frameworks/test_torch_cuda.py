"""Streams, CUDA graphs and sizes that only a GPU has."""

import pytest
import torch

import lightop.torch as ops
from harness import philox

pytestmark = pytest.mark.cuda


def test_a_side_stream_sees_earlier_work(device):
    x = torch.zeros(64, 512, device=device)
    ones = torch.ones_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.copy_(ones)
        y = ops.rmsnorm(x, eps=0.0)
    torch.cuda.synchronize()
    torch.testing.assert_close(y, ones)


@pytest.mark.parametrize("width", [100, 4096, 16384, 100_000])
def test_graph_replays_draw_fresh_masks_and_reseeding_repeats_them(device, width):
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(40, width, device=device, dtype=torch.bfloat16, requires_grad=True)
        weight = torch.ones(width, device=device, requires_grad=True)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            _, total = ops.ln_add_dropout(x, torch.zeros_like(x), weight, p=0.5, return_sum=True)
            grad, _ = torch.autograd.grad(total, (x, weight), torch.ones_like(total))
            fixed = ops.rn_dropout(x, p=0.5, seed=9)

        def replay():
            graph.replay()
            assert torch.equal(grad, total)
            assert (fixed.ne(0).cpu().numpy() == philox.kept(x.shape, 0.5, 9)).all()
            return total.clone()

        torch.manual_seed(0)
        first, second = replay(), replay()
        torch.manual_seed(0)
        assert torch.equal(replay(), first)
        assert not torch.equal(first, second)


def test_reduce_overhead_mode(device):
    x = torch.randn(8, 300, device=device)
    compiled = torch.compile(lambda x: ops.layernorm(x) * 2, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        torch.testing.assert_close(compiled(x).clone(), ops.layernorm(x) * 2)


@pytest.mark.parametrize(("rows", "width"), [(524289, 4096), (21475, 100_003)])
def test_offsets_past_32_bits(device, rows, width):
    x = torch.zeros(rows, width, device=device, dtype=torch.bfloat16)
    x[-1] = 1
    y = ops.rmsnorm(x.requires_grad_())
    assert y[-1].eq(1).all()
    assert not y[:-1].any()

    y = ops.rn_dropout(x, p=0.5, seed=1)
    kept = torch.from_numpy(philox.kept((width,), 0.5, 1, first=(rows - 1) * width)).to(device)
    assert torch.equal(y[-1] != 0, kept)
    incoming = torch.zeros_like(y)
    incoming[-1, ::2] = 1
    (grad,) = torch.autograd.grad(y, x, incoming)
    assert torch.equal(grad[-1] != 0, kept)
    assert not grad[:-1].any()


def test_tensors_on_different_devices_are_refused(device):
    with pytest.raises(ValueError, match=r"lightop\.layernorm: weight must be on cuda:0 .* got cpu"):
        ops.layernorm(torch.ones(2, 4, device=device), torch.ones(4))
