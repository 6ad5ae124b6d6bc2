"""Backward passes that no kernel has, over a forward pass that ran on one."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import lightop.torch as ops
from lightop._ops import FORWARD_OPS, OP_FORMULAS
from tests.frameworks.torch.transformed import (
    EMPTY,
    FORMS,
    FUNCTIONS,
    LOSSES,
    VARIANTS,
    assert_near,
    example_calls,
    noise_like,
    of_example,
)


def leaves(inputs):
    return [x.detach().requires_grad_() for x in inputs]


def derivatives(function, inputs, order=2, varied=slice(None)):
    """Each order's gradients, of a sum that is not linear in the order before."""
    inputs = list(inputs)
    wanted = inputs[varied] = leaves(inputs[varied])
    values, found = function(*inputs), []
    for step in range(order):
        total = sum(
            (y * weight + (y * weight).square() / 8).sum() for y, weight in zip(values, noise_like(values), strict=True)
        )
        values = torch.autograd.grad(total, wanted, create_graph=step < order - 1, materialize_grads=True)
        found += values
    return found


def test_every_op_with_a_gradient_has_a_formula_and_all_but_the_losses_a_second_derivative():
    differentiable = [op for op in FORWARD_OPS if op.backward]
    assert [op.name for op in differentiable if op.name not in OP_FORMULAS] == []
    assert {op.kernel for op in differentiable if not op.is_restorable} == {"ctc", "rnnt"}


@pytest.mark.parametrize("make", VARIANTS)
def test_second_derivatives(device, make):
    call = make(device)
    assert_near(derivatives(call, call.inputs), derivatives(call.exact, call.inputs))


@pytest.mark.parametrize("make", FUNCTIONS)
@pytest.mark.parametrize("varied", [slice(1), slice(-1, None)], ids=["first", "last"])
def test_third_derivatives_when_one_input_wants_them(device, make, varied):
    call = make(device)
    assert_near(derivatives(call, call.inputs, 3, varied), derivatives(call.exact, call.inputs, 3, varied), 1e-4)


@pytest.mark.parametrize("make", FUNCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_differentiable_backward_has_the_kernels_mask_and_dtypes(device, make, dtype):
    call = make(device)
    call.arguments.pop("seed", None)
    inputs = leaves(x.to(dtype) for x in call.inputs)
    outputs = call(*inputs)
    recorded = torch.autograd.grad(outputs, inputs, noise_like(outputs), create_graph=True)
    assert [grad.dtype for grad in recorded] == [dtype] * len(inputs)
    by_kernel = torch.autograd.grad(outputs, inputs, noise_like(outputs))
    assert_near(recorded, by_kernel, 2e-5 if dtype == torch.float32 else 2**-6)


@pytest.mark.parametrize("make", EMPTY)
def test_a_differentiable_backward_of_an_empty_call_is_the_kernels(device, make):
    call = make(device)
    torch.testing.assert_close(derivatives(call, call.inputs)[: len(call.inputs)], derivatives(call, call.inputs, 1))


@pytest.mark.parametrize("wrap", [lambda f, *xs: f(*xs), lambda f, *xs: checkpoint(f, *xs, use_reentrant=False)])
def test_inputs_that_are_one_tensor_or_made_from_each_other(device, wrap):
    def fused(x, weight):
        return (ops.ln_add_dropout(x * weight, x, weight, weight, p=0.0), ops.swiglu(x, x))

    def stock(x, weight):
        y = x * weight + x
        return (torch.layer_norm(y, y.shape[1:], weight, weight), torch.nn.functional.silu(x) * x)

    inputs = noise_like([torch.empty(3, 8, device=device), torch.empty(8, device=device)])
    exact = derivatives(stock, [x.double() for x in inputs])
    assert_near(derivatives(lambda *xs: wrap(fused, *xs), inputs), exact)


@pytest.mark.parametrize("make", [*FORMS, *example_calls(*LOSSES)])
def test_batched_gradients_and_gradients_with_a_tangent(device, make):
    call = make(device)
    inputs = leaves(call.inputs)
    outputs = call(*inputs)
    batch = noise_like(outputs, 2)

    def backward(*incoming, **options):
        return torch.autograd.grad(outputs, inputs, incoming, retain_graph=True, **options)

    each = [backward(*incoming) for incoming in zip(*batch, strict=True)]
    stacked = [torch.stack(grads) for grads in zip(*each, strict=True)]
    assert_near(backward(*batch, is_grads_batched=True), stacked)
    assert_near(torch.vmap(backward)(*batch), stacked)
    with forward_ad.dual_level():
        incoming = [forward_ad.make_dual(*pair.clone().unbind()) for pair in batch]
        duals = backward(*incoming, create_graph="loss" not in call.formula.name)  # as PyTorch's SiLU needs
        assert_near([torch.stack(forward_ad.unpack_dual(dual)) for dual in duals], stacked)


@pytest.mark.parametrize("name", LOSSES)
def test_a_second_derivative_of_a_loss_is_refused(device, name):
    call = of_example(name, device)
    with pytest.raises(RuntimeError, match=f"{name}_backward has no gradient: double backward is not supported"):
        derivatives(call, call.inputs)


def test_a_shard_has_a_second_derivative_unless_it_drops(device):
    def on_shard(p):
        op, shard = torch.ops.lightop_shard.rn_dropout, [6, 8, 3, 0]
        return lambda x: op(x, None, None, p, output_shard=shard, input_shard=shard)[:1]

    inputs = noise_like([torch.empty(3, 8, device=device)])
    assert_near(derivatives(on_shard(0.0), inputs), derivatives(lambda x: [torch.rms_norm(x, [8], eps=1e-5)], inputs))
    with pytest.raises(RuntimeError, match="double backward is not supported"):
        derivatives(on_shard(0.5), inputs)


def test_compiled_autograd_takes_every_op_in_one_graph(device):
    calls = [each.values[0](device) for each in (*FUNCTIONS, *example_calls(*LOSSES))]
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def gradients(scale, backward):
        inputs = [leaves(x * scale for x in call.inputs) for call in calls]
        outputs = [y for call, own in zip(calls, inputs, strict=True) for y in call(*own)]
        backward(outputs, noise_like(outputs))
        return [x.grad for own in inputs for x in own]

    def compiled(outputs, incoming):
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend, fullgraph=True), dynamic=False):
            torch.autograd.backward(outputs, incoming)

    torch.compiler.reset()
    for scale in (1.0, 0.5):
        torch.testing.assert_close(gradients(scale, compiled), gradients(scale, torch.autograd.backward))
    assert len(graphs) == 1


def test_compiled_autograd_tells_options_apart_and_follows_a_drawn_mask(device):
    x = torch.randn(4, 6, 8, device=device, requires_grad=True)

    def gradient(p, backward):
        torch.manual_seed(0)
        y = ops.attention(x[None], x[None], x[None], layout="BSHD", p=p).mul_(2)
        x.grad = None
        backward(checkpoint(ops.rmsnorm, y, use_reentrant=False).sin().sum())
        return x.grad

    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled = torch.compile(lambda loss: loss.backward(), backend="aot_eager")
        for p in (0.25, 0.5):
            torch.testing.assert_close(gradient(p, compiled), gradient(p, torch.Tensor.backward))
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] >= 2


def test_compiled_autograd_works_once_a_model_is_optimized(device):
    """optimize leaves a hook that sees every new module, the compiler's too."""
    model = ops.optimize(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).to(device))
    x = torch.randn(4, 8, device=device, requires_grad=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(model(x).sin().sum())
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).sin().sum(), x)[0])
