"""torch.func's transforms and forward-mode differentiation, under which an op runs as its formula."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import lightop.torch as ops
from tests.frameworks.torch.transformed import (
    FORMS,
    FUNCTIONS,
    LOSSES,
    QUANTISED,
    RAGGED_LOSSES,
    VARIANTS,
    assert_near,
    example_calls,
    noise_like,
    of_example,
)

# PyTorch loops over a batch for its own CTC.
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop:UserWarning")


def loss_of(function):
    return lambda *inputs: sum(y.sin().sum() for y in function(*inputs))


def gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss_of(function)(*inputs), inputs)


def stacked(results):
    return [torch.stack(each) for each in zip(*results, strict=True)]


@pytest.mark.parametrize("make", [*VARIANTS, *RAGGED_LOSSES, *example_calls(*QUANTISED)])
def test_vmap_gives_each_samples_results(device, make):
    call = make(device)
    first, *others = call.inputs
    batch = torch.stack([first, first / 2])
    got, want = func.vmap(lambda x: call(x, *others))(batch), stacked(call(x, *others) for x in batch)
    assert [y.dtype for y in got] == [y.dtype for y in want]
    assert_near(got, want)


@pytest.mark.parametrize("make", [*FORMS, *example_calls(*LOSSES)])
def test_per_sample_gradients(device, make):
    call = make(device)
    first, *others = call.inputs
    batch, everything = torch.stack([first, first / 2]), tuple(range(len(call.inputs)))
    got = func.vmap(lambda x: func.grad(loss_of(call), everything)(x, *others))(batch)
    assert_near(got, stacked(gradients(call.exact, (x, *others)) for x in batch), 1e-4)


@pytest.mark.parametrize("make", [*FORMS, *example_calls("loss_rnnt")])
def test_jvp_and_dual_tensors(device, make):
    call = make(device)
    tangents = noise_like(call.inputs)
    exact = func.jvp(call.exact, call.inputs, tangents)[1]
    assert_near(func.jvp(call, call.inputs, tangents)[1], exact)
    with forward_ad.dual_level():
        duals = call(*map(forward_ad.make_dual, call.inputs, tangents))
        assert_near([forward_ad.unpack_dual(y).tangent for y in duals], exact)


@pytest.mark.parametrize("make", FUNCTIONS)
def test_jacrev_and_hessian(device, make):
    call = make(device)
    scales = torch.ones(len(call.inputs), device=device)

    def by_scales(function):
        return lambda scales: loss_of(function)(*(x * scale for x, scale in zip(call.inputs, scales, strict=True)))

    for transform in (func.jacrev, func.hessian):
        assert_near([transform(by_scales(call))(scales)], [transform(by_scales(call.exact))(scales)], 2e-4)


@pytest.mark.parametrize("make", FUNCTIONS)
def test_a_transform_keeps_the_dtypes_strides_and_drawn_mask_under_autocast(device, make):
    call = make(device)
    call.arguments.pop("seed", None)
    first, *others = call.inputs
    first = first.to(torch.bfloat16, memory_format=torch.channels_last if first.ndim == 4 else torch.contiguous_format)
    with torch.autocast(device, torch.bfloat16):
        torch.manual_seed(0)
        got = func.vjp(call, first, *others)[0]
        torch.manual_seed(0)
        want = call(first, *others)
    assert [(y.dtype, y.stride()) for y in got] == [(y.dtype, y.stride()) for y in want]
    assert_near(got, want, 2**-6)


def test_vmap_draws_masks_as_it_is_told(device):
    ones = torch.ones(2, 256, device=device)

    def dropped(randomness):
        return func.vmap(lambda x: ops.add_dropout(x, x * 0, p=0.5), randomness=randomness)(ones)

    assert torch.equal(*dropped("same"))
    assert not torch.equal(*dropped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        dropped("error")


@pytest.mark.parametrize("make", RAGGED_LOSSES)
def test_a_loss_gives_its_kernels_gradient(device, make):
    call = make(device)
    assert_near([func.grad(loss_of(call))(*call.inputs)], gradients(call, call.inputs), 1e-4)


def test_the_transducers_clamp_holds_through_vmap(device):
    call = of_example("loss_rnnt", device)
    call.arguments |= {"clamp": 0.1, "reduction": "mean"}
    (logits,) = call.inputs
    got = func.grad(lambda x: func.vmap(call)(x[None])[0].sum())(logits)
    assert_near([got], torch.autograd.grad(call(logits.requires_grad_()), logits))


@pytest.mark.parametrize("name", [name for name in QUANTISED if name != "quantized_linear"])
def test_a_quantised_op_refuses_derivatives(device, name):
    call = of_example(name, device)
    with pytest.raises(RuntimeError, match="has no gradient"):
        func.grad(lambda x: call(x, *call.inputs[1:])[-1].sum())(call.inputs[0])
    with pytest.raises(NotImplementedError, match="forward-mode"):
        func.jvp(lambda *inputs: call(*inputs)[-1], call.inputs, call.inputs)


def test_bad_arguments_get_the_kernels_message(device):
    x = torch.ones(2, 3, 8, device=device)
    with pytest.raises(ValueError, match=r"lightop\.layernorm: weight must"):
        func.vmap(lambda x: ops.layernorm(x, x[0, :1]))(x)


def test_batch_norm_updates_the_statistics_that_a_transform_captured(device):
    x, weight = torch.randn(4, 3, 5, device=device), torch.ones(3, device=device)
    got, want = ([torch.zeros_like(weight), torch.ones_like(weight)] for _ in range(2))
    func.grad(lambda x: ops.bn_relu(x, *got, weight, weight, training=True).sum())(x)
    ops.bn_relu(x, *want, weight, weight, training=True)
    torch.testing.assert_close(got, want)


def test_per_sample_gradients_of_layers_compile_whole(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), ops.nn.LayerNorm(8)).to(device)
    parameters, x = dict(model.named_parameters()), torch.randn(3, 8, device=device)
    per_sample = func.vmap(func.grad(lambda own, x: func.functional_call(model, own, x).sin().sum()), (None, 0))
    torch.compiler.reset()
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(parameters, x), per_sample(parameters, x))
