"""The losses beside PyTorch's own, and under its compiler, exporter and autocast."""

import functools
import io
import itertools
import runpy
import sys

import pytest
import torch

import lightop
import lightop.torch as ops
from tests import ROOT, drivers
from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, assert_agrees, assert_same, loss_and_gradient, ragged_batch

EXAMPLE = ROOT / "examples" / "recogniser.py"
each_loss = pytest.mark.parametrize("name", LOSS_FUNCTIONS)


def eager(device):
    return drivers.make(drivers.Key("torch", "eager", device))


def stock_ctc(logits, *integers, **options):
    return torch.nn.functional.ctc_loss(logits.double().log_softmax(-1), *integers, **options).float()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(("frames", "labels", "classes", "blank"), [(13, 4, 3, 0), (90, 40, 29, 28), (50, 9, 300, 7)])
def test_ctc_agrees_with_pytorchs(device, reduction, frames, labels, classes, blank):
    driver, batch = eager(device), ragged_batch("loss_ctc", frames, 9, frames, labels, classes, blank)
    batch.target_lengths[1], batch.logit_lengths[0] = 0, labels - 1
    options = {"blank": blank, "reduction": reduction, "zero_infinity": True}
    want = loss_and_gradient(driver, stock_ctc, *batch.on(driver), **options)
    for form in (batch, batch.concatenated()):
        assert_agrees(loss_and_gradient(driver, ops.loss_ctc, *form.on(driver), **options), want)


@each_loss
def test_both_results_are_differentiable_at_once(device, name):
    logits, *integers = ragged_batch(name).on(eager(device))
    each, total, *saved = getattr(torch.ops.lightop, name)(logits, *integers, 0)
    (alone,) = torch.autograd.grad(total, logits, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(each.sum() + 3 * total, logits)[0], 4 * alone)
    assert saved == [None] * len(saved)


class Joint(torch.nn.Module):
    """Trains on both losses, as hybrid recognisers do."""

    def __init__(self):
        super().__init__()
        self.ctc, self.rnnt = lightop.CTCLoss(logits_time_major=False), lightop.RNNTLoss(clamp=0.5, reduction="none")

    def forward(self, logits, targets, joined, *lengths):
        first = logits[:, :, 0]
        padded = self.ctc(first, targets, *lengths)
        return self.rnnt(logits, targets, *lengths), padded, ops.loss_ctc(first.transpose(0, 1), joined, *lengths)


def joint_arguments(device, *extents):
    batch = ragged_batch("loss_rnnt", 0, *extents)
    logits, targets, *lengths = batch.on(eager(device))
    return logits, targets, torch.tensor(batch.concatenated().targets, device=device), *lengths


def assert_runs_as_joint(module, device):
    def outcome(module, arguments):
        results = module(*arguments)
        return results, torch.autograd.grad(results, arguments[0], [result.detach() for result in results])

    for extents in [(3, 19, 5, 9), (8, 21, 7, 9), (2, 40, 11, 9)]:
        arguments = joint_arguments(device, *extents)
        torch.testing.assert_close(outcome(module, arguments), outcome(Joint(), arguments))


def test_inductor_with_dynamic_shapes(device):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_runs_as_joint(torch.compile(Joint(), fullgraph=True, dynamic=True), device)


def test_changing_lists_do_not_recompile(device):
    torch.compiler.reset()
    compiled = torch.compile(ops.loss_ctc, fullgraph=True, dynamic=True, backend="aot_eager")
    logits, targets, _, _ = ragged_batch("loss_ctc", samples=2).on(eager(device))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lengths in [([12, 9], [4, 3]), ([10, 11], [2, 4])]:
            assert torch.equal(compiled(logits, targets, *lengths), ops.loss_ctc(logits, targets, *lengths))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_trains_at_other_shapes(device, strict):
    arguments, file = joint_arguments(device, 4, 17, 6, 9), io.BytesIO()
    shapes = [dict.fromkeys(range(min(tensor.ndim, 3)), torch.export.Dim.DYNAMIC) for tensor in arguments]
    program = torch.export.export(Joint(), arguments, dynamic_shapes=(*shapes[:3], tuple(shapes[3:])), strict=strict)
    torch.export.save(program, file)
    assert_runs_as_joint(torch.export.load(file).module(), device)


@each_loss
def test_under_autocast_the_loss_is_float32(device, name):
    driver, function = eager(device), functools.partial(getattr(ops, name), blank=0)
    for dtype, narrow in itertools.product(("float32", "bfloat16"), (torch.float16, torch.bfloat16)):
        arguments = ragged_batch(name).on(driver, dtype)
        with torch.autocast(device, narrow):
            assert function(*arguments).dtype == torch.float32
            got = loss_and_gradient(driver, function, *arguments)
        assert_same(got, loss_and_gradient(driver, function, *arguments))


@each_loss
def test_cpu_tensors_and_lists_follow_the_logits(name):
    logits, targets, logit_lengths, target_lengths = ragged_batch(name).on(eager("cpu"))
    loss = getattr(ops, name)(logits.to("meta"), targets, logit_lengths.tolist(), target_lengths, blank=0)
    assert (loss.is_meta, loss.shape, loss.dtype) == (True, (), torch.float32)


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--framework", "torch", "--steps", "10"])
    assert runpy.run_path(EXAMPLE)["main"]() == 0
    assert "The curves match" in capsys.readouterr().out
