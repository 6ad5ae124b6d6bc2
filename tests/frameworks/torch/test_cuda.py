"""Streams, CUDA graphs and sizes that only a GPU has."""

import pytest
import torch

import lightop.torch as ops
from tests import drivers
from tests.ops import SPECS
from tests.oracle import philox
from tests.oracle.comparison import Result, assert_matches, expected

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
            y, total = ops.ln_add_dropout(x, torch.zeros_like(x), weight, p=0.5, return_sum=True)
            # Zeros through the norm have the weight's reduction captured too, and add nothing to x's gradient.
            grad, _ = torch.autograd.grad((y, total), (x, weight), (torch.zeros_like(y), torch.ones_like(total)))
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


@pytest.mark.parametrize("spec", SPECS.values(), ids=str)
def test_every_op_replays_in_a_graph_on_a_side_stream(device, spec):
    driver = drivers.make(drivers.Key("torch", "eager", device))
    for form in spec.forms:
        case = spec.case_like((6, 64, 2000), "bfloat16", **form)
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = {name: driver.tensor(array, name in case.wanted) for name, array in case.tensors.items()}
            incoming, main = [driver.tensor(grad) for grad in case.grads], tensors[case.main].detach().clone()
            tensors[case.main].data.zero_()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                outputs = spec.function(ops)(**tensors, **case.options)
                outputs = outputs if isinstance(outputs, tuple) else (outputs,)
                grads = torch.autograd.grad(outputs, [tensors[n] for n in case.wanted], incoming) if case.wanted else ()
            tensors[case.main].data.copy_(main)
            graph.replay()
            named = {name: driver.array(grad) for name, grad in zip(case.wanted, grads, strict=True)}
            updated = {name: driver.array(tensors[name]) for name in case.updated}
            assert_matches(Result(list(map(driver.array, outputs)), named, updated), expected(case, device=device))


@pytest.mark.parametrize(("channels", "groups"), [(64, 64), (64, 1), (40, 1)])
def test_a_convolution_past_32_bits_and_in_a_graph(device, channels, groups):
    weight = torch.randn(channels, channels // groups, 3, 3, device=device, dtype=torch.float16) / 8
    x = torch.zeros(2**31 // (64 * 64 * channels) + 8, 64, 64, channels, device=device, dtype=torch.float16)

    def convolve(x):
        return ops.conv2d_bias_act(x, weight, padding=1, groups=groups, act="relu", residual=x, data_format="NHWC")

    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            y = convolve(x)
        x[-1].normal_()
        graph.replay()
        torch.testing.assert_close(y[-1:], convolve(x[-1:]), rtol=2e-3, atol=2e-3)
        assert y[-1].any()
        assert not y[:-1].any()
