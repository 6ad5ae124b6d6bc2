"""torch.compile, torch.export and torch.fx."""

import functools
import io

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental import _config as shapes_config

import lightop.torch as ops
from lightop.torch._rules.common.joined import attend
from tests import drivers
from tests.ops import SPECS


@pytest.fixture(autouse=True)
def no_recompiling():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def _case_for_one_graph(spec, shape, device):
    """lora picks its kernel by its weights' extents, and the dtype of cross_entropy's targets follows the parity."""
    width = {"lora": 64, "cross_entropy": 2 * shape[-1]}.get(spec.name, shape[-1])
    return spec.case_like((*shape[:-1], width), spec.dtypes_on(device)[0])


@pytest.fixture
def untied_extents():
    """Else PyTorch ties together the extents of different ops that happen to be equal in the first call."""
    with shapes_config.patch(use_duck_shape=False):
        yield


@pytest.mark.usefixtures("untied_extents")
def test_every_op_under_inductor_with_dynamic_shapes(device, monkeypatch):
    # Equal bits need the same kernels on both sides, and fused_experts composes a substitute only outside a graph.
    for target in {spec.forcing for spec in SPECS.values() if spec.forcing}:
        monkeypatch.setattr(target, lambda *arguments: True)
    driver = drivers.make(drivers.Key("torch", "eager", device))

    def every_op(arguments):
        results = []
        for spec in SPECS.values():
            result = spec.function(ops)(**arguments[spec.name], **spec.options)
            results += result if isinstance(result, tuple) else [result]
        return results

    def outcome(function, cases):
        arguments = {c.spec.name: {n: driver.tensor(a, n in c.wanted) for n, a in c.tensors.items()} for c in cases}
        results = function(arguments)
        leaves = [arguments[case.spec.name][name] for case in cases for name in case.wanted]
        return results, torch.autograd.grad(results, leaves, [result.detach() for result in results]), arguments

    compiled = torch.compile(every_op, fullgraph=True, dynamic=True)
    for shape in [(3, 6, 64), (7, 10, 64), (5, 4, 33)]:
        cases = [_case_for_one_graph(spec, shape, device) for spec in SPECS.values()]
        got, want = outcome(compiled, cases), outcome(every_op, cases)
        torch.testing.assert_close(got[:2], want[:2], rtol=0, atol=0)
        torch.testing.assert_close(got[2], want[2], rtol=0, atol=0, equal_nan=True)  # inputs may be padded with NaN


def test_inductor_keeps_batch_norms_state(device):
    stock, fused = torch.nn.BatchNorm2d(4).to(device), ops.nn.FuseBatchNormRelu2d(4).to(device)
    compiled = torch.compile(fused, fullgraph=True, dynamic=True)
    for shape in [(2, 4, 3, 5), (6, 4, 7, 3)]:
        x = torch.randn(shape, device=device)
        torch.testing.assert_close(compiled(x), stock(x).relu())
        torch.testing.assert_close(fused.state_dict(), stock.state_dict())


def test_inductor_draws_fresh_masks_and_backward_agrees(device):
    @torch.compile(fullgraph=True)
    def dropped_twice(x):
        return [ops.rn_add_dropout(x, torch.zeros_like(x), p=0.5, return_sum=True)[1] for _ in range(2)]

    x = torch.ones(20, 50, device=device, requires_grad=True)
    masks = set()
    for _ in range(2):
        first, second = dropped_twice(x)
        assert torch.equal(torch.autograd.grad(first.sum() + 4 * second.sum(), x)[0], first + 4 * second)
        masks |= {tuple(mask.flatten().tolist()) for mask in (first, second)}
    assert len(masks) == 4


def test_a_changing_seed_does_not_recompile():
    compiled = torch.compile(
        lambda x, seed: ops.ln_dropout(x, p=0.5, seed=seed), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    x = torch.randn(4, 16, requires_grad=True)
    for seed in (5, 6, 7):
        got, want = compiled(x, seed), ops.ln_dropout(x, p=0.5, seed=seed)
        assert torch.equal(got, want)
        assert torch.equal(*(torch.autograd.grad(y, x, x.detach())[0] for y in (got, want)))


def test_autocast_inside_a_compiled_function(device):
    def block(x, residual):
        with torch.autocast(device, torch.bfloat16):
            return ops.ln_add_dropout(x, residual, p=0.0, return_sum=True)

    inputs = torch.randn(4, 16, device=device), torch.randn(4, 16, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(*inputs), block(*inputs))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = ops.nn.LnAddDropout(16, 0.3), ops.nn.RMSNorm(16)
        self.third = torch.nn.Sequential(ops.nn.FuseBatchNormRelu1d(16), ops.nn.GNSilu(2, 16), ops.nn.FuseSoftmax())

    def forward(self, x):
        y, total = self.first(x.sin(), x, return_sum=True)
        return ops.swiglu(self.second(y), total) + self.third(x)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_loads_and_trains(device, strict):
    model = Block().to(device)
    with torch.no_grad():
        example, shapes = (torch.randn(3, 16, device=device),), [{0: torch.export.Dim("batch", min=2)}]
        program = torch.export.export(model, example, dynamic_shapes=shapes, strict=strict)
    assert torch.ops.lightop.ln_add_dropout.default in [node.target for node in program.graph.nodes]
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    x = torch.randn(7, 16, device=device, requires_grad=True)

    def results(module):
        torch.manual_seed(0)
        y = module(x)
        return y, torch.autograd.grad(y.square().sum(), [x, *module.parameters()])

    torch.testing.assert_close(results(torch.export.load(file).module()), results(model), rtol=0, atol=0)


def test_an_optimised_model_can_still_be_traced():
    model = ops.optimize(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), ops.nn.GNSilu(2, 8)))
    x = torch.randn(3, 8)
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_no_row_op_keeps_four_axes_that_inductor_would_take_for_an_image(device):
    def block(x, residual, weight):
        y, total = ops.ln_add_dropout(x, residual, weight, weight, p=0.0, return_sum=True)
        return ops.bias_gelu(y, weight) + total

    def outcome(function):
        ranks = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda each: ranks.add(each.dim()) or each, lambda each: each):
            y = function(*leaves)
        return ranks, (y, *torch.autograd.grad(y, leaves, y.detach()))

    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 3, 5, 16), (2, 3, 5, 16), (16,)]]
    (ranks, got), (eager_ranks, want) = map(outcome, (torch.compile(block, backend="aot_eager", fullgraph=True), block))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert 4 in eager_ranks - ranks


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (0, 0, 2)], ids=str)
@pytest.mark.parametrize("compiles_projection", [False, True])
def test_compiled_attention_on_the_thirds_of_a_projection(device, compiles_projection, order):
    """Only thirds in their order, of a projection in the same graph, are joined without a copy."""
    operators = set()

    def note(graph, _):
        operators.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def thirds(x):
        parts = (x * 2).view(2, 7, 3, 4, 8).permute(2, 0, 3, 1, 4).unbind()
        return [parts[index] for index in order]

    def whole(x):
        return attend(*thirds(x))

    compile_ = functools.partial(torch.compile, backend=aot_autograd(fw_compiler=note), fullgraph=True)
    x = torch.randn(2, 7, 96, device=device, dtype=torch.bfloat16, requires_grad=True)
    got, want = compile_(whole)(x) if compiles_projection else compile_(attend)(*thirds(x)), whole(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, want.detach())) for y in (got, want)))
    if compiles_projection and order == (0, 1, 2):
        assert "lightop.joined_attention_bshd.default" in operators
        assert operators.isdisjoint({"aten.cat.default", "aten.stack.default"})


def test_a_saved_program_attends_on_the_thirds_of_a_projection(device):
    class Block(torch.nn.Linear):
        def forward(self, x):
            return attend(*super().forward(x).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4).unbind())

    block, x, file = Block(16, 96, device=device), torch.randn(2, 7, 16, device=device), io.BytesIO()
    torch.export.save(torch.export.export(block, (x,)), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(x), block(x))
