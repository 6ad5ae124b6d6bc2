"""The losses beside torchaudio's, and with the streams, graphs and sizes that only a GPU has."""

import functools
import math

import pytest
import torch

import lightop.torch as ops
from tests import drivers
from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, assert_agrees, assert_same, loss_and_gradient, ragged_batch

pytestmark = pytest.mark.cuda
each_loss = pytest.mark.parametrize("name", LOSS_FUNCTIONS)


def eager(device):
    return drivers.make(drivers.Key("torch", "eager", device))


def step(name, logits, *integers):
    loss = getattr(ops, name)(logits, *integers, blank=0)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


def assert_as_alone(results, driver, name, batch):
    assert_same(map(driver.to_numpy, results), map(driver.to_numpy, step(name, *batch.on(driver))))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("clamp", [-1.0, 0.05])
@pytest.mark.parametrize(("frames", "labels", "classes", "blank"), [(13, 4, 7, 0), (20, 9, 301, -1)])
def test_rnnt_agrees_with_torchaudios(device, reduction, clamp, frames, labels, classes, blank):
    from torchaudio.functional import rnnt_loss

    driver, batch = eager(device), ragged_batch("loss_rnnt", frames, 6, frames, labels, classes, blank)
    options = {"blank": blank, "reduction": reduction, "clamp": clamp}
    # torchaudio's GPU kernel clamps only from below.
    peer = eager("cpu") if clamp > 0 else driver
    want = loss_and_gradient(peer, rnnt_loss, *batch.on(peer), **options)
    assert_agrees(loss_and_gradient(driver, ops.loss_rnnt, *batch.on(driver), **options), want)


@each_loss
def test_graph_replays_follow_changed_lengths_and_targets(device, name):
    driver = eager(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        arguments, graph = ragged_batch(name).on(driver), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = step(name, *arguments)
        for batch in (ragged_batch(name, seed) for seed in (1, 2, 3)):
            for tensor, array in zip(arguments, batch, strict=True):
                tensor.detach().copy_(torch.from_numpy(array))
            graph.replay()
            assert_as_alone(results, driver, name, batch)


@each_loss
def test_a_side_stream_sees_earlier_work(device, name):
    driver, batch = eager(device), ragged_batch(name)
    sources = batch.on(driver)
    arguments = [torch.zeros_like(source) for source in sources]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for tensor, source in zip(arguments, sources, strict=True):
            tensor.copy_(source.detach())
        results = step(name, arguments[0].requires_grad_(), *arguments[1:])
    torch.cuda.synchronize()
    assert_as_alone(results, driver, name, batch)


@each_loss
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_lengths_on_the_host_do_not_make_it_wait(device, name):
    driver, batch = eager(device), ragged_batch(name)
    logits, targets, logit_lengths, _ = batch.on(driver)
    logit_lengths = logit_lengths.cpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(name, logits, targets, logit_lengths, batch.target_lengths.tolist())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_as_alone(results, driver, name, batch)


@each_loss
def test_peak_memory_is_the_gradient_and_a_few_lattices(device, name):
    samples, frames, labels = 8, 200, 40
    classes, states = (8000, 2 * labels + 1) if name == "loss_ctc" else (500, labels + 1)
    logits, *integers = ragged_batch(name, 0, samples, frames, labels, classes).on(eager(device), "bfloat16")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(name, logits, *integers)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    assert 0 <= peak - logits.nbytes < 5 * (4 * samples * frames * states)


def test_rnnt_past_32_bits(device):
    samples, frames, labels, classes = 33, 256, 63, 4096
    logits = torch.zeros(samples, frames, labels + 1, classes, device=device, dtype=torch.float16, requires_grad=True)
    targets = torch.arange(1, labels + 1, device=device).repeat(samples, 1)
    loss_of = functools.partial(ops.loss_rnnt, blank=0, reduction="none")

    losses = loss_of(logits, targets, [frames] * samples, [labels] * samples)
    # Every alignment is equally likely.
    each = (frames + labels) * math.log(classes) - math.log(math.comb(frames + labels - 1, labels))
    assert round(each, 3) == 2497.956
    torch.testing.assert_close(losses, torch.full_like(losses, each), rtol=1e-6, atol=0)

    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    alone = logits[:1].detach().requires_grad_()
    (wanted,) = torch.autograd.grad(loss_of(alone, targets[:1], [frames], [labels]).sum(), alone)
    assert wanted[0, -1, -1, 0].item() == pytest.approx(1 / classes - 1, abs=2**-11)
    for sample in (0, 16, samples - 1):
        torch.testing.assert_close(gradient[sample], wanted[0], rtol=2**-10, atol=2**-24)
