"""The formulas themselves, under autocast, torch.compile and PyTorch's transforms."""

import functools

import pytest
import torch

from lightop._ops import FORMULAS
from lightop._tools.bench.contests import eager
from lightop._tools.bench.host import make_host
from lightop._tools.bench.trial import Trial

SHAPE = (3, 8, 4, 6)
FLOAT_OPS = [op for op, formula in FORMULAS.items() if formula.results]


def trial_of(op, device):
    torch.manual_seed(0)
    return Trial(make_host("torch", device), FORMULAS[op], FORMULAS[op].timed_example, SHAPE, "float32")


def joined(results):
    return torch.cat(results, -1) if isinstance(results, tuple) else results


@pytest.mark.parametrize("op", FLOAT_OPS)
@pytest.mark.parametrize("narrow", [(), ("x", "gate"), ("x", "gate", "up", "residual"), ("residual", "up")])
def test_autocast_gives_the_unfused_formulas_dtype(device, op, narrow):
    trial = trial_of(op, device)
    given = trial.arguments(p=0.0, return_sum=True)
    given |= {name: given[name].detach().bfloat16().requires_grad_() for name in narrow if name in given}
    exact = trial.formula.bound_body(trial.stock.composed, trial.arguments(exact=True, **given))()
    with torch.autocast(device, torch.bfloat16):
        got, want = (trial.bound(function, given)() for function in (trial.formula.function, trial.formula))
    if "return_sum" in given:
        (got, total), want, exact = got, want[0], exact[0]
        addends = [given[name].dtype for name in ("x", "residual", "input_bias") if name in given]
        assert total.dtype == functools.reduce(torch.promote_types, addends)
    got, want, exact = map(joined, (got, want, exact))
    assert got.dtype == want.dtype
    torch.testing.assert_close(got.double(), exact, rtol=2e-2, atol=3e-2)
    leaves = [value for value in given.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    assert [grad.dtype for grad in torch.autograd.grad(got.sum(), leaves)] == [leaf.dtype for leaf in leaves]


@pytest.mark.parametrize("op", [*FLOAT_OPS, "conv2d_bias_act"])
def test_elementary_operators_take_vmap_jvp_and_a_second_derivative(device, op):
    trial = trial_of(op, device)
    given = trial.arguments(exact=True, p=0.25, seed=3, running_mean=None, running_var=None)
    first = next(name for name in ("x", "gate", "q", "qkv") if name in given)

    def formula(x):
        return joined(trial.formula.on(trial.stock.composed, **given | {first: x}))

    x = given[first].detach().requires_grad_()
    torch.testing.assert_close(torch.vmap(formula)(torch.stack([x, -x])), torch.stack([formula(x), formula(-x)]))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):  # each backward runs twice, and must agree
        assert torch.autograd.gradcheck(formula, x, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(formula, x, fast_mode=True)


@pytest.mark.parametrize("op", [op for op, each in FORMULAS.items() if not each.timed_example.peers_synchronize])
def test_the_peer_compiles_whole(device, op):
    example = FORMULAS[op].timed_example
    trial = Trial(make_host("torch", device), FORMULAS[op], example, example.checked, "float32")
    step = eager(trial, trial.arguments(p=0.0))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="eager")(), step())


def test_a_call_of_a_formula_compiles_whole(device):
    x, residual = torch.randn(2, 4, 8, device=device)

    def call(x, residual):
        return FORMULAS["rn_add_dropout"](x.bfloat16(), residual, p=0.0, return_sum=True)

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(call, fullgraph=True, backend="eager")(x, residual), call(x, residual))
