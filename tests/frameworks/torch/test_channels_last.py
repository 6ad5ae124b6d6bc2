"""A channels_last tensor runs without a copy and stays so."""

import itertools

import pytest
import torch

import lightop.torch as ops

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def block(x):
    return ops.bn_relu(ops.gn_silu(x, 2), None, None, training=True, residual=x)


@pytest.mark.parametrize("shape", [(2, 6, 3, 5), (2, 4, 2, 3, 2), (3, 4, 1, 1), (2, 2, 1, 7)])
@pytest.mark.parametrize("incoming_format", ["same", "dense"])
def test_results_and_gradients_keep_the_format(device, shape, incoming_format):
    memory_format = FORMATS[len(shape)]
    dense, incoming = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
    x = dense.detach().to(memory_format=memory_format).requires_grad_()
    y = block(x)
    (grad,) = torch.autograd.grad(
        y, x, incoming.to(memory_format=memory_format) if incoming_format == "same" else incoming
    )
    assert y.is_contiguous(memory_format=memory_format)
    assert grad.is_contiguous(memory_format=memory_format)
    want = block(dense)
    assert want.is_contiguous()
    torch.testing.assert_close([y, grad], [want, torch.autograd.grad(want, dense, incoming)[0]], rtol=1e-3, atol=1e-3)


@pytest.mark.cpu
def test_nothing_is_copied(device):
    x = torch.randn(2, 16, 64, 64).to(memory_format=torch.channels_last).requires_grad_()
    with torch.profiler.profile(profile_memory=True) as profile:
        y = ops.gn_silu(x, 4)
        torch.autograd.grad(y, x, y.detach())
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated // x.nbytes == 2


@pytest.mark.parametrize("own_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_gradient_in_the_other_format_is_freed_before_the_results_are_made(device, own_format):
    """As after a global pool, where a ResNet's memory peaks."""
    other_format = torch.contiguous_format if own_format == torch.channels_last else torch.channels_last
    x, residual = (torch.randn(8, 64, 32, 32, device=device).to(memory_format=own_format) for _ in range(2))
    inputs, incoming = [x.requires_grad_(), residual.requires_grad_()], torch.randn_like(x)

    class Rearrange(torch.autograd.Function):
        forward = staticmethod(lambda _, y: y.sum())
        backward = staticmethod(lambda *_: incoming.contiguous(memory_format=other_format))

    y = ops.bn_relu(x, None, None, training=True, residual=residual)
    want, loss = torch.autograd.grad(y, inputs, incoming, retain_graph=True), Rearrange.apply(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        got = torch.autograd.grad(loss, inputs)
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.profiler.kineto_results.events() if e.nbytes())
    assert max(itertools.accumulate(size for _, size in changes)) // x.nbytes == 3
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_inductor_keeps_the_format_at_any_size(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: block(x.sin()) * 2, fullgraph=True, dynamic=True)
    for shape in [(2, 8, 4, 6), (3, 8, 7, 5)]:
        x = torch.randn(shape, device=device).to(memory_format=torch.channels_last).requires_grad_()
        got, want = compiled(x), block(x.sin()) * 2
        assert got.is_contiguous(memory_format=torch.channels_last)
        results = [(y, torch.autograd.grad(y, x, x.detach())[0]) for y in (got, want)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
