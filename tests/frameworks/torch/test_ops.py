"""The ops in PyTorch's dispatcher and autograd."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint

import lightop.torch as ops
from lightop._ops import FORWARD_OPS
from tests import drivers
from tests.ops import SPECS, spec_of
from tests.ops.row_norm import cases as row_norm

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)


def tensors_for(case, device):
    driver = drivers.make(drivers.Key("torch", "eager", device))
    return {name: driver.tensor(array, name in case.wanted) for name, array in case.tensors.items()}


@pytest.mark.parametrize("op", [op for op in FORWARD_OPS if spec_of(op).generic], ids=lambda op: op.name)
@pytest.mark.parametrize("with_optional", [True, False])
@pytest.mark.sampled(2)
def test_opcheck(device, op, with_optional):
    case = spec_of(op).declared_cases[op.name]
    known = tensors_for(case, device) | {"seed": torch.tensor([1, 2], device=device)}
    known |= {tensor.name: None for tensor in op.inputs if tensor.optional and not with_optional}
    values = case.spec.lower(case)[1] | {"return_sum": with_optional, "channels_last": with_optional}
    values["out_dtype"] = None if with_optional else torch.float16

    def arguments(op):
        return tuple(values.get(x.name, x.default) if x in op.attrs else known.get(x.name) for x in op.arguments)

    forward = getattr(torch.ops.lightop, op.name).default
    torch.library.opcheck(forward, arguments(op))
    if not op.backward:
        return

    values |= {"for_backward": True} | {
        f"grad_{name}_dtype": known[name].dtype for name in case.wanted if known[name] is not None
    }
    outputs = forward(*arguments(op))
    known |= {
        output.name: t for output, t in zip(op.outputs, outputs if len(op.outputs) > 1 else [outputs], strict=True)
    }
    known = {name: t if t is None else t.detach() for name, t in known.items()}
    known |= {f"grad_{y.name}": torch.ones_like(known[y.name]) for y in op.outputs if known[y.name] is not None}
    torch.library.opcheck(getattr(torch.ops.lightop, op.gradient.name).default, arguments(op.gradient))


def bytes_kept(case, device):
    tensors, saved = tensors_for(case, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        getattr(ops, case.spec.function_name)(
            **tensors, **case.options | ({"seed": None} if case.spec.mask_probe else {})
        )
    return sum(saved)


@each_op
def test_backward_keeps_no_more_than_it_must(device, spec):
    """In particular, no dropout mask."""
    case = spec.case_like((10, 136, 136), "bfloat16", without=spec.broadcasting)
    activation = case.tensors[case.main].values.size * 2
    assert 0 <= bytes_kept(case, device) / activation - spec.activations_kept < 0.05


@pytest.mark.parametrize("spec", row_norm.SPECS, ids=str)
def test_a_row_norm_keeps_exactly_one_activation_and_no_mask(device, spec):
    activation, statistics, weight, seed = 50 * 64 * 2, 50 * 8, 64 * 2 * ("weight" in spec.optional), 16
    kept = bytes_kept(spec.case((50, 64), "bfloat16"), device)
    assert kept == activation + statistics + weight + (seed if spec.mask_probe else 0)


def test_the_residuals_gradient_is_the_incoming_tensor(device):
    x, residual, incoming = (torch.randn(4, 8, device=device, requires_grad=True) for _ in range(3))
    (grad,) = torch.autograd.grad(ops.add_dropout(x, residual, p=0.5), residual, incoming.detach())
    assert grad.data_ptr() == incoming.data_ptr()


def test_an_undefined_gradient_counts_as_zero(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    x = torch.ones(2, 4, device=device, requires_grad=True)
    (Stop.apply(ops.softmax(x)) + x).sum().backward()
    assert x.grad.eq(1).all()


def test_inference_makes_nothing_for_backward(device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y, total, stats = torch.ops.lightop.ln_add_dropout(x, x, None, None, None, 0.0)
        assert (y.requires_grad, total, stats) == (False, None, None)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize(
    "dropped",
    [
        lambda x: ops.rn_add_dropout(x, torch.zeros_like(x), p=0.5, return_sum=True)[1],
        lambda x: ops.add_dropout(x, torch.zeros_like(x), p=0.5),
        lambda x: ops.droppath(x, p=0.5),
        lambda x: x * ops.scale_mask_softmax_dropout(torch.zeros_like(x)[..., None], p=0.5)[..., 0],
    ],
    ids=["rn_add_dropout", "add_dropout", "droppath", "softmax"],
)
def test_recomputation_draws_the_same_mask(device, reentrant, dropped):
    torch.manual_seed(0)
    x = torch.ones(30, 50, device=device, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(dropped, x, use_reentrant=reentrant)
    y.sum().backward()
    assert set(y.unique().tolist()) == {0, 2}
    assert torch.equal(x.grad, y)


def test_changing_a_saved_tensor_is_noticed(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    y, total = ops.ln_add_dropout(x, x, p=0.1, return_sum=True)
    total.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_result_may_be_changed_in_place(device):
    x = torch.randn(3, 8, device=device, requires_grad=True)
    got, want = (torch.autograd.grad(y.relu_().sum(), x) for y in (ops.layernorm(x), torch.layer_norm(x, [8])))
    torch.testing.assert_close(got, want)


def test_meta_tensors():
    x = torch.empty(2, 3, 8, device="meta", dtype=torch.float16)
    y, total = ops.ln_add_dropout(x, x.float(), p=0.1, return_sum=True)
    assert (y.shape, y.dtype, total.dtype, y.is_meta) == (x.shape, torch.float16, torch.float32, True)
    with pytest.raises(ValueError, match=r"weight must be on cpu like the other tensors, got meta"):
        ops.layernorm(torch.ones(2, 8), x[0, 0])


def test_subclasses_and_modes_see_the_op():
    seen = []

    class Recorded(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.ones(2, 4)
    assert isinstance(ops.layernorm(x.as_subclass(Recorded)), Recorded)
    with Recording():
        ops.layernorm(x)
        assert ops.softmax(x).shape == x.shape
    assert seen.count(torch.ops.lightop.layernorm.default) == 2


def test_bits_do_not_depend_on_the_threads():
    tensors = tensors_for(SPECS["ln_add_dropout_bias"].case((900, 300)), "cpu")

    def results(_):
        y = ops.ln_add_dropout_bias(**tensors, p=0.1, seed=1)
        return [y, *torch.autograd.grad(y, list(tensors.values()), y.detach())]

    want, original = results(0), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            with ThreadPoolExecutor(4) as pool:
                for got in [results(0), *pool.map(results, range(8))]:
                    torch.testing.assert_close(got, want, rtol=0, atol=0)
    finally:
        torch.set_num_threads(original)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stock_rms_norm_keeps_its_default_epsilon(device, dtype):
    stock = torch.nn.RMSNorm([3, 8], device=device, dtype=dtype)
    fused = ops.optimize(copy.deepcopy(stock))
    x = torch.randn(5, 3, 8, device=device, dtype=dtype) * 1e-4
    assert [entry.fused for entry in ops.explain(fused)] == [True]
    torch.testing.assert_close(fused(x), stock(x))


def test_the_top_level_layers_are_pytorchs():
    from lightop import LnAddDropout

    assert LnAddDropout is ops.nn.LnAddDropout


def test_tensors_that_begin_between_elements():
    """Checkpoints that are mapped from a file can."""

    def shifted(tensor):
        memory = bytearray(b"\0" + tensor.numpy().tobytes())
        return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)

    def results(x, mean, variance, weight):
        y = ops.bn_relu(x.requires_grad_(), mean, variance, weight.requires_grad_(), training=True)
        return y, mean, variance, torch.autograd.grad(y.square().sum(), (x, weight))

    tensors = torch.randn(6, 5), torch.randn(5), torch.rand(5), torch.randn(5)
    torch.testing.assert_close(results(*map(shifted, tensors)), results(*tensors), rtol=0, atol=0)
