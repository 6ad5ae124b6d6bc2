"""The losses beside Paddle's own, in saved programs and under AMP."""

import functools
import runpy
import sys

import paddle
import pytest
from paddle.nn import functional as F
from paddle.static import InputSpec

import lightop.paddle as ops
from tests import ROOT, drivers
from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, assert_agrees, assert_same, loss_and_gradient, ragged_batch

EXAMPLE = ROOT / "examples" / "recogniser.py"
DRIVER = drivers.make(drivers.Key("paddle", "eager", "cpu"))

each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)
each_size = pytest.mark.parametrize(("frames", "labels", "classes", "blank"), [(13, 4, 3, 0), (24, 9, 70, 69)])


def outcome(function, batch, dtype="float32", **options):
    return loss_and_gradient(DRIVER, function, *batch.on(DRIVER, dtype), **options)


@each_reduction
@each_size
def test_ctc_agrees_with_paddles(reduction, frames, labels, classes, blank):
    def stock(logits, targets, *lengths, **options):
        return F.ctc_loss(logits, targets, *(each.astype("int64") for each in lengths), **options)

    batch, options = ragged_batch("loss_ctc", frames, 9, frames, labels, classes, blank), {"blank": blank}
    options["reduction"] = reduction
    assert_agrees(outcome(ops.loss_ctc, batch, **options), outcome(stock, batch, **options))


@each_size
@pytest.mark.parametrize("fastemit_lambda", [0.0, 0.25])
@each_reduction
def test_rnnt_agrees_with_paddles(reduction, fastemit_lambda, frames, labels, classes, blank):
    def stock(logits, *integers, **options):
        return F.rnnt_loss(F.log_softmax(logits), *integers, **options)

    batch = ragged_batch("loss_rnnt", frames, 6, frames, labels, classes, blank)
    options = {"blank": blank, "reduction": reduction, "fastemit_lambda": fastemit_lambda}
    assert_agrees(outcome(ops.loss_rnnt, batch, **options), outcome(stock, batch, **options))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(("name", "concatenated"), [("loss_ctc", False), ("loss_ctc", True), ("loss_rnnt", False)])
def test_a_saved_program_trains_at_any_shape(tmp_path, name, concatenated, reduction):
    layer = (ops.nn.CTCLoss if name == "loss_ctc" else ops.nn.RNNTLoss)(reduction=reduction)
    batches = [ragged_batch(name), ragged_batch(name, 1, 3, 20, 6, 11)]
    batches = [batch.concatenated() if concatenated else batch for batch in batches]
    specs = [InputSpec([None] * array.ndim, array.dtype.name) for array in batches[0]]
    paddle.jit.save(layer, str(tmp_path / "loss"), input_spec=specs)
    loaded = paddle.jit.load(str(tmp_path / "loss"))
    loaded.train()
    for batch in batches:
        assert_same(outcome(loaded, batch), outcome(layer, batch))


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
def test_to_static_with_graph_breaks_allowed(name):
    def scaled(logits, targets, logit_lengths, target_lengths):
        return getattr(ops, name)(logits * 2, targets, logit_lengths, listed, blank=0) * 2

    batch = ragged_batch(name)
    listed = batch.target_lengths.tolist()
    assert_same(outcome(paddle.jit.to_static(scaled, full_graph=False), batch), outcome(scaled, batch))


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_under_amp_the_loss_is_float32(name, level, dtype):
    """The CPU wheel applies AMP only while it builds a program."""

    def under_amp(logits, targets, logit_lengths, target_lengths):
        with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
            loss = function(logits, targets, logit_lengths, target_lengths)
        assert loss.dtype == paddle.float32
        return loss

    batch, function = ragged_batch(name), functools.partial(getattr(ops, name), blank=0)
    assert_same(
        outcome(paddle.jit.to_static(under_amp, full_graph=True), batch, dtype), outcome(function, batch, dtype)
    )


def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, "--framework", "paddle", "--steps", "10"])
    assert runpy.run_path(EXAMPLE)["main"]() == 0
    assert capsys.readouterr().out.count("The curves match") == 2
