"""`linear_cross_entropy` with PyTorch's compiler, transforms, autocast and allocator."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lightop.torch as ops

each_schedule = pytest.mark.parametrize("reduction", ["mean", "none"])


def head(device, tokens=330, width=8, classes=300, dtype=torch.float32):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, width, device=device), torch.randn(classes, width, device=device) * width**-0.5
    return (
        x.to(dtype).requires_grad_(),
        weight.to(dtype).requires_grad_(),
        torch.randint(classes, (tokens,), device=device),
    )


def chunked(x, weight, targets, reduction, **options):
    return ops.linear_cross_entropy(x, weight, targets, reduction=reduction, **{"max_extra_bytes": 300_000} | options)


def stock(x, weight, targets, reduction):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits if logits.dtype == torch.float64 else logits.float(), targets, reduction=reduction)


def outcome(function, x, weight, targets, reduction):
    loss = function(x, weight, targets, reduction)
    return loss, *torch.autograd.grad(loss.square().sum(), [t for t in (x, weight) if t.requires_grad])


class Memory(TorchDispatchMode):
    """Follows the bytes of the tensors that operators make, and their products' work, inside lightop's loops too."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.multiplications = {}, 0, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if "_linear_loss" in operator.name():
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *arguments)
        results = operator(*arguments, **options or {})
        if operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.linear):
            rows = arguments[operator.overloadpacket is torch.ops.aten.addmm]
            self.multiplications += results.numel() * rows.shape[1]
        given = {t.untyped_storage().data_ptr() for t in tree_leaves((arguments, options)) if torch.is_tensor(t)}
        for storage in (t.untyped_storage() for t in tree_leaves(results) if torch.is_tensor(t)):
            if storage.data_ptr() not in given:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return results


@each_schedule
@pytest.mark.parametrize(("width", "trains_weight"), [(16, True), (256, True), (256, False)])
def test_memory_stays_within_the_budget(device, reduction, width, trains_weight):
    budget, (x, weight, targets) = 2**23, head(device, 1024, width, 8192)
    weight.requires_grad_(trains_weight)
    with Memory() as memory:
        gradients = outcome(functools.partial(chunked, max_extra_bytes=budget), x, weight, targets, reduction)[1:]
    assert 0.5 * budget < memory.peak - sum(each.nbytes for each in gradients) < 1.05 * budget


@pytest.mark.parametrize("on_host", [True, False])
def test_ignored_tokens_and_a_frozen_weight_cost_no_products(device, on_host):
    x, weight, targets = head(device, 1024, 8, 300)
    targets[torch.arange(1024) % 4 > 0] = -100
    function = functools.partial(chunked, skip_ignored=not on_host)
    with Memory() as memory:
        loss = function(x, weight.detach(), targets.cpu() if on_host else targets, "mean")
        got = loss, *torch.autograd.grad(loss, x)
    assert memory.multiplications == 2 * 256 * 8 * 300
    loss = stock(x, weight, targets, "mean")
    torch.testing.assert_close(got, (loss, *torch.autograd.grad(loss, x)))


@each_schedule
@pytest.mark.parametrize("autocast", [False, True])
def test_errors_do_not_grow_with_the_chunks(device, reduction, autocast):
    x, weight, targets = head(device, 8192, 16, 256, torch.bfloat16)
    exact = outcome(stock, x.double(), weight.double(), targets, reduction)
    x, weight = (x.float(), weight.float()) if autocast else (x, weight)

    def errors(function):
        results = outcome(
            torch.autocast(device, torch.bfloat16, enabled=autocast)(function), x, weight, targets, reduction
        )
        assert [each.dtype for each in results] == [torch.float32, x.dtype, x.dtype]
        return torch.stack([(got - want).norm() / want.norm() for got, want in zip(results, exact, strict=True)])[1:]

    # The CPU has no product of 16-bit matrices with a float32 result, so there each chunk's is rounded once.
    allowance = 1.25 if device == "cpu" else 1.02
    assert (errors(functools.partial(chunked, max_extra_bytes=2**20 + 2**16)) <= allowance * errors(stock)).all()


def test_a_loss_scale_saves_small_gradients_in_float16(device):
    x, weight, targets = head(device, 512, 8, 300)
    bias = torch.zeros(300, device=device).index_fill_(0, torch.tensor(299, device=device), -14)
    weight = (weight.detach() / 8).half().requires_grad_()
    loss = ops.linear_cross_entropy(x.half(), weight, targets % 299, bias.half(), max_extra_bytes=150_000)
    (got,) = torch.autograd.grad(loss * 2.0**20, weight)
    (want,) = torch.autograd.grad(F.cross_entropy(F.linear(x, weight.float(), bias), targets % 299) * 2.0**20, weight)
    torch.testing.assert_close(got[-1], want[-1], rtol=0.02, atol=2e-6)


@each_schedule
def test_one_compiled_graph_takes_any_number_of_tokens(device, reduction):
    compiled = torch.compile(chunked, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.compiler.reset()
        for tokens in (330, 777):
            arguments = *head(device, tokens), reduction
            torch.testing.assert_close(outcome(compiled, *arguments), outcome(stock, *arguments), rtol=1e-4, atol=1e-4)


@each_schedule
def test_an_exported_model_trains(device, reduction):
    class Model(torch.nn.Module):
        def forward(self, x, weight, targets):
            return chunked(x, weight, targets, reduction)

    x, weight, targets = head(device)
    program = torch.export.export(Model(), (x, weight.detach(), targets)).module()
    got = outcome(lambda *arguments: program(*arguments[:3]), x, weight, targets, reduction)
    torch.testing.assert_close(got, outcome(stock, x, weight, targets, reduction), rtol=1e-4, atol=1e-4)


@each_schedule
def test_higher_derivatives_and_transforms(device, reduction):
    x, weight, targets = head(device)

    def results(function):
        def total(x):
            return function(x, weight, targets, reduction).sum()

        (first,) = torch.autograd.grad(total(x), x, create_graph=True)
        batched = torch.autograd.grad(total(x), weight, torch.tensor([1.0, -2.0], device=device), is_grads_batched=True)
        second = torch.autograd.grad(first.square().sum(), (x, weight))
        return *second, *batched, torch.func.grad(total)(x), *torch.func.jvp(total, (x,), (torch.ones_like(x),))

    torch.testing.assert_close(results(chunked), results(stock), rtol=1e-4, atol=1e-4)


@each_schedule
def test_checkpointing_and_edits_of_the_loss(device, reduction):
    def function(*arguments):
        loss = torch.utils.checkpoint.checkpoint(chunked, *arguments, use_reentrant=False)
        return loss.mul_(1)

    arguments = *head(device), reduction
    torch.testing.assert_close(outcome(function, *arguments), outcome(stock, *arguments), rtol=1e-4, atol=1e-4)


@pytest.mark.cuda
@each_schedule
def test_a_graph_replays_with_other_targets_and_nothing_waits(device, reduction):
    x, weight, targets = head(device, 4096, 64, 1001, torch.bfloat16)
    function = functools.partial(chunked, max_extra_bytes=2**23)
    with torch.cuda.stream(torch.cuda.Stream()):
        outcome(function, x, weight, targets, reduction)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = outcome(functools.partial(function, skip_ignored=True), x, weight, targets, reduction)
        targets[::3] = -100
        graph.replay()
        torch.testing.assert_close(results, outcome(function, x, weight, targets, reduction), rtol=0, atol=0)


@pytest.mark.cuda
@each_schedule
def test_a_chunk_past_32_bits(device, reduction):
    x, weight, targets = head(device, 3, 64, 2**20 + 8, torch.bfloat16)
    repeats = 2731  # so that a chunk of 4,096 tokens has over 2^32 logits
    rows = x.detach().repeat(repeats, 1).requires_grad_()
    loss = chunked(rows, weight, targets.repeat(repeats), reduction, max_extra_bytes=2**35)
    got = torch.autograd.grad(loss.sum(), (rows, weight))
    want = torch.autograd.grad(
        stock(x, weight, targets, "sum") / (1 if reduction == "none" else 3 * repeats), (x, weight)
    )
    for own, wanted in zip(got, (want[0].repeat(repeats, 1), want[1] * repeats), strict=True):
        torch.testing.assert_close(own, wanted, rtol=0, atol=2**-6 * wanted.abs().max().item())
