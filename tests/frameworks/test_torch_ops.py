"""The ops in PyTorch's dispatcher and autograd."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.utils.checkpoint

import lightop.torch as ops
from harness import drivers
from harness.specs import SPECS
from lightop._bench.host import Composed
from lightop._bench.torch_host import TorchHost
from lightop._bench.workloads import WORKLOADS
from lightop._ops import OPS

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)


def tensors_for(case, device):
    driver = drivers.make(drivers.Key("torch", "eager", device))
    return {name: driver.tensor(array, True) for name, array in case.tensors.items()}


@each_op
@pytest.mark.parametrize("with_optional", [True, False])
def test_opcheck(device, spec, with_optional):
    op = OPS[spec.name]
    known = tensors_for(spec.case(without=() if with_optional else spec.optional), device)
    known |= {"seed": torch.tensor([1, 2], device=device) if with_optional else None}
    values = {"p": 0.2, "return_sum": with_optional, "out_dtype": None if with_optional else torch.float16}

    def arguments(op):
        return (*(known.get(t.name) for t in op.inputs), *(values.get(a.name, a.default) for a in op.attrs))

    forward = getattr(torch.ops.lightop, op.name).default
    torch.library.opcheck(forward, arguments(op))

    values |= {"for_backward": True} | {f"grad_{name}_dtype": t.dtype for name, t in known.items() if t is not None}
    known |= {output.name: t for output, t in zip(op.outputs, forward(*arguments(op)), strict=True)}
    known = {name: t if t is None else t.detach() for name, t in known.items()}
    known |= {f"grad_{output.name}": torch.ones_like(known[output.name]) for output in op.outputs}
    torch.library.opcheck(getattr(torch.ops.lightop, op.gradient.name).default, arguments(op.gradient))


@each_op
def test_backward_keeps_one_activation_and_no_mask(device, spec):
    tensors = tensors_for(spec.case((50, 64), "bfloat16"), device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        getattr(ops, spec.name)(**tensors, **spec.options | ({"seed": None} if spec.mask_probe else {}))
    activation, statistics, weight, seed = 50 * 64 * 2, 50 * 8, 64 * 2, 16
    assert sum(saved) == activation + statistics + weight + (seed if spec.mask_probe else 0)


def test_inference_makes_nothing_for_backward(device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y, total, stats = torch.ops.lightop.ln_add_dropout(x, x, None, None, None, 0.0)
        assert (y.requires_grad, total, stats) == (False, None, None)


@each_op
@pytest.mark.parametrize(
    "dtypes", [{}, {"x": "bfloat16"}, {"x": "bfloat16", "residual": "bfloat16"}, {"residual": "bfloat16"}]
)
def test_autocast_gives_the_unfused_formulas_dtype(device, spec, dtypes):
    tensors = tensors_for(spec.case(dtypes=dtypes), device)
    native = TorchHost("cpu", None)  # used for its formulas alone
    with torch.autocast(device, torch.bfloat16):
        want = WORKLOADS[spec.name].formula(native, tensors, 0.0)
        got = getattr(ops, spec.name)(**tensors, **spec.options | ({"p": 0.0} if spec.mask_probe else {}))
    if "residual" in tensors:
        got, total = got
        addends = [tensors[name].dtype for name in ("x", "residual", "input_bias") if name in tensors]
        assert total.dtype == functools.reduce(torch.promote_types, addends)
    assert got.dtype == want.dtype
    exact = WORKLOADS[spec.name].formula(Composed(native), {name: t.double() for name, t in tensors.items()}, 0.0)
    torch.testing.assert_close(got.double(), exact, rtol=2e-2, atol=3e-2)
    grads = torch.autograd.grad(got.sum(), list(tensors.values()))
    assert [g.dtype for g in grads] == [t.dtype for t in tensors.values()]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_draws_the_same_mask(device, reentrant):
    def dropped(x):
        return ops.rn_add_dropout(x, torch.zeros_like(x), p=0.5, return_sum=True)[1]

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


def test_forward_mode_is_refused(device):
    x = torch.ones(2, 4, device=device)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.rmsnorm(torch.autograd.forward_ad.make_dual(x, x))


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
    assert type(fused) is ops.nn.RMSNorm
    torch.testing.assert_close(fused(x), stock(x))


def test_the_top_level_layers_are_pytorchs():
    from lightop import LnAddDropout

    assert LnAddDropout is ops.nn.LnAddDropout
