"""einsum's copies, views, autocast and compilation on PyTorch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from lightop.torch import einsum

TRIANGLE = "bikc,bjkc->bijc"


def integers(*shape, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).float().requires_grad_()


def assert_matches_stock(function, equation, *operands):
    got, wanted = function(equation, *operands), torch.einsum(equation, *operands)
    incoming = torch.randint_like(wanted, -2, 3).contiguous()
    both = ([y, *torch.autograd.grad(y, operands, incoming)] for y in (got, wanted))
    torch.testing.assert_close(*both, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("equation", "shapes", "permutes"),
    [
        # Each operand's copy, the copy of its gradient, and that of the incoming gradient.
        (TRIANGLE, [(2, 9, 10, 11), (2, 12, 10, 11)], 5),
        ("bhid,bhjd->bhij", [(2, 3, 9, 10), (2, 3, 11, 10)], 0),
        ("nchw,cd->ndhw", [(2, 9, 10, 11), (9, 12)], 0),
    ],
)
def test_every_copy_is_a_permute(device, equation, shapes, permutes):
    operands = [integers(*shape, device=device) for shape in shapes]
    incoming = torch.ones(torch.einsum(equation, *operands).shape, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(einsum(equation, *operands), operands, incoming)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            namespaces.append(operator.namespace)
            return operator(*args, **kwargs or {})

    namespaces = []
    with Recorder():
        torch.autograd.grad(einsum(equation, *operands), operands, incoming)
    assert namespaces.count("lightop") == permutes


def test_the_result_is_a_view_that_can_be_updated_in_place(device):
    a, b = integers(2, 3, 4, 5, device=device), integers(2, 6, 4, 5, device=device)
    assert not einsum(TRIANGLE, a, b).is_contiguous()
    assert einsum("bikc->ckib", a).data_ptr() == a.data_ptr()
    both = (
        [y, *torch.autograd.grad(y.mul_(2).sum(), [a, b])]
        for y in (einsum(TRIANGLE, a, b), torch.einsum(TRIANGLE, a, b))
    )
    torch.testing.assert_close(*both, rtol=0, atol=0)


def test_expanded_operands(device):
    a, b = integers(1, 3, 1, device=device), integers(4, 1, 6, device=device)
    assert_matches_stock(einsum, "bij,bjk->bik", a.expand(4, 3, 5), b.expand(4, 5, 6))


def test_sixteen_axes(device):
    a, b = integers(*[2] * 16, device=device), integers(2, 2, 2, device=device)
    assert_matches_stock(einsum, "abcdefghijklmnop,hcq->pnljfdbqacegikmo", a, b)


@pytest.mark.parametrize("equation", [TRIANGLE, "bikc,bikc->bikc", "bikc,bjlc->bc"])
def test_autocast_gives_one_dtype_whatever_the_steps(device, equation):
    a, b = integers(2, 2, 2, 2, device=device), integers(2, 2, 2, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = einsum(equation, a, b.bfloat16())
    torch.testing.assert_close(y, torch.einsum(equation, a, b).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("equation", "backend"),
    [(TRIANGLE, "inductor"), ("bikc,bjkc,ii->cj", "aot_eager"), ("...kc,bjkd->...c", "aot_eager")],
)
def test_one_compilation_serves_all_shapes(device, equation, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(einsum, fullgraph=True, dynamic=True, backend=counter)
    for b, i, j, k, c in [(2, 3, 4, 5, 6), (3, 7, 2, 4, 5)]:
        shapes = [(b, i, k, c), (b, j, k, c), (i, i)][: equation.count(",") + 1]
        shapes[0] = (b, j, k, c) if "..." in equation else shapes[0]
        assert_matches_stock(compiled, equation, *(integers(*shape, device=device) for shape in shapes))
    assert counter.frame_count == 1


def test_a_compiled_function_still_broadcasts_and_refuses():
    torch.compiler.reset()
    compiled = torch.compile(einsum, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_matches_stock(compiled, "abi,abj->ij", integers(2, 3, 4), integers(2, 3, 5))
    assert_matches_stock(compiled, "abi,abj->ij", integers(2, 1, 4), integers(2, 3, 5))
    with pytest.raises(RuntimeError, match="'a' is 2 at axis 0 of operand 0 and 3 at axis 0 of operand 1"):
        compiled("abi,abj->ij", integers(2, 3, 4), integers(3, 2, 5))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    class Triangle(torch.nn.Module):
        def forward(self, x):
            return einsum(TRIANGLE, x, x)

    dynamic = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Triangle(), (integers(2, 3, 4, 5),), dynamic_shapes=dynamic, strict=strict)
    assert_matches_stock(lambda _, x, __: program.module()(x), TRIANGLE, *[integers(6, 3, 4, 5)] * 2)
