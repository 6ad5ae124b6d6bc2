"""The blocks beside PyTorch's own code: their errors, what they keep, autocast and the choice of kernels."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import lightop.torch as ops
from lightop._ops import FORMULAS
from tests.ops.mlp.cases import FORCING, GPT_OSS

WIDTH, INNER = 384, 392


def arguments(name, device, tokens, dtype=torch.bfloat16, **options):
    def normal(*shape, std=1.0):
        return (torch.randn(shape, device=device) * std).bfloat16().to(dtype).requires_grad_()

    def weight(*shape):
        stored = (*shape[:-2], shape[-1], shape[-2]) if options.get("weight_layout") == "in_out" else shape
        return normal(*stored, std=shape[-1] ** -0.5)

    torch.manual_seed(0)
    x = normal(tokens, WIDTH)
    if name == "mlp":
        return {
            "x": x,
            "w1": weight(INNER, WIDTH),
            "b1": normal(INNER),
            "w2": weight(WIDTH, INNER),
            "b2": normal(WIDTH),
            "act": "gelu",
        }
    if name == "gated_mlp":
        return {"x": x, "gate": weight(INNER, WIDTH), "up": weight(INNER, WIDTH), "down": weight(WIDTH, INNER)}
    routing = {"topk_weights": normal(tokens, 2), "topk_ids": torch.rand(tokens, 4, device=device).topk(2).indices}
    biases = {"b1": normal(4, 2 * INNER), "b2": normal(4, WIDTH)} if options else {}
    return {"x": x, "w1": weight(4, 2 * INNER, WIDTH), "w2": weight(4, WIDTH, INNER), **routing, **biases, **options}


def results(function, given):
    y = function(**given)
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return y, *torch.autograd.grad(
        y, [each for each in given.values() if getattr(each, "requires_grad", False)], incoming
    )


def on_own_kernels(device):
    """What forces the op, and enough tokens to average an error over."""
    return mock.patch(FORCING, return_value=True), 2048 if device == "cuda" else 96


each_block = pytest.mark.parametrize("name", ["mlp", "gated_mlp", "fused_experts"])


@pytest.mark.parametrize(
    ("name", "options"),
    [("mlp", {}), ("gated_mlp", {}), ("fused_experts", {}), ("fused_experts", GPT_OSS | {"limit": 7.0})],
)
@pytest.mark.parametrize("is_forced", [True, False])
def test_errors_are_no_larger_than_the_stock_formulas(device, name, options, is_forced):
    """Where both round at the same steps they differ by chance, which 2% allows for."""
    forcing, tokens = on_own_kernels(device)
    with forcing if is_forced else contextlib.nullcontext():
        own = results(getattr(ops, name), arguments(name, device, tokens, **options))
    stock, exact = (
        results(FORMULAS[name], arguments(name, device, tokens, dtype, **options))
        for dtype in (torch.bfloat16, torch.float64)
    )
    for index, (got, peer, wanted) in enumerate(zip(own, stock, exact, strict=True)):
        assert (got - wanted).norm() <= 1.02 * (peer - wanted).norm(), index


@each_block
def test_backward_keeps_less_than_the_stock_code(device, name):
    def activations_kept(function):
        given, kept = arguments(name, device, tokens), {}
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.setdefault(t.untyped_storage().data_ptr(), t), lambda t: t
        ):
            function(**given)
        inputs = {each.data_ptr() for each in given.values() if torch.is_tensor(each)}
        return sum(t.untyped_storage().nbytes() for address, t in kept.items() if address not in inputs)

    forcing, tokens = on_own_kernels(device)
    with forcing:
        own = activations_kept(getattr(ops, name))
    assert own == 2 * tokens * INNER * {"mlp": 1, "gated_mlp": 2, "fused_experts": 4}[name]
    assert 2 * own <= activations_kept(FORMULAS[name])


@each_block
@pytest.mark.parametrize("is_forced", [True, False])
def test_autocast(device, name, is_forced):
    forcing, tokens = on_own_kernels(device)
    with forcing if is_forced else contextlib.nullcontext(), torch.autocast(device, torch.bfloat16):
        y, *grads = results(getattr(ops, name), arguments(name, device, tokens, torch.float32))
    wanted, *wanted_grads = results(FORMULAS[name], arguments(name, device, tokens, torch.float64))
    assert y.dtype == torch.bfloat16
    assert {grad.dtype for grad in grads} == {torch.float32}
    for got, want in zip((y, *grads), (wanted, *wanted_grads), strict=True):
        assert (got - want).norm() < 2**-6 * want.norm()


def ops_run(function, given):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(**given)
    return {event.name.removeprefix("lightop::") for event in profile.events() if event.name.startswith("lightop::")}


@pytest.mark.parametrize(
    ("name", "fused", "composed"),
    [("mlp", "mlp", "bias_act"), ("gated_mlp", "gated_mlp", "glu"), ("fused_experts", "float_experts", "bias_glu")],
)
def test_only_hoppers_tensor_cores_run_the_fused_kernels(device, name, fused, composed):
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    function, tokens = getattr(ops, name), 1 << 17 if device == "cuda" else 8
    assert ops_run(function, arguments(name, device, tokens)) == {fused if is_hopper else composed}
    assert ops_run(function, arguments(name, device, tokens, torch.float32)) == {composed}


@pytest.mark.cuda
def test_experts_never_wait_for_the_host(device):
    given = arguments("fused_experts", device, 512)
    with on_own_kernels(device)[0]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            ops.fused_experts(**given).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert given["w1"].grad.isfinite().all()


def test_a_gradient_is_laid_out_as_its_weight_is(device):
    given = arguments("fused_experts", device, 16, **GPT_OSS)
    with on_own_kernels(device)[0]:
        assert all(grad.is_contiguous() for grad in results(ops.fused_experts, given))


def test_packed_experts_refuse_the_options_of_float_ones():
    x, weights, ids = torch.ones(2, 32), torch.ones(2, 1), torch.zeros(2, 1, dtype=torch.int64)
    w1, w2 = (ops.pack_experts(torch.ones(1, n, 32, dtype=torch.int8), torch.ones(1, n, 1), bits=8) for n in (64, 32))
    for name, value in {"b1": torch.ones(1, 64), "act": "gelu", "limit": 7.0, "interleaved": True}.items():
        with pytest.raises(ValueError, match=f"fused_experts: {name} must be .* for packed experts"):
            ops.fused_experts(x, w1, w2, weights, ids, **{name: value})
    with pytest.raises(ValueError, match="activation_bits must be None for float weights, got 8"):
        ops.fused_experts(x, torch.ones(1, 64, 32), torch.ones(1, 32, 32), weights, ids, activation_bits=8)
    with pytest.raises(TypeError, match="w2 must be a tensor, got ExpertWeights"):
        ops.fused_experts(x, torch.ones(1, 64, 32), w2, weights, ids)
    with pytest.raises(ValueError, match="w1 must have 64 output channels, twice w2's input, got 32"):
        ops.fused_experts(x, torch.ones(1, 32, 32), torch.ones(1, 32, 32), weights, ids)


def test_the_halves_of_one_weight_serve_as_gate_and_up(device):
    given = arguments("gated_mlp", device, 1 << 17 if device == "cuda" else 8)
    both = torch.cat([given.pop("gate"), given.pop("up")]).detach().requires_grad_()

    def stock(x, both, down):
        gate, up = F.linear(x, both).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    got = results(lambda x, both, down: ops.gated_mlp(x, *both.chunk(2), down), given | {"both": both})
    for own, wanted in zip(got, results(stock, given | {"both": both}), strict=True):
        assert (own - wanted).float().norm() < 2**-6 * wanted.float().norm()
