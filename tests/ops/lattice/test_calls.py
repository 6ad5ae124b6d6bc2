"""The forms that a loss's arguments may take, and the errors for those that it refuses."""

import re

import numpy as np
import pytest

from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, assert_same, loss_and_gradient, ragged_batch
from tests.oracle.arrays import Array

each_loss = pytest.mark.parametrize("name", LOSS_FUNCTIONS)


def outcome(driver, name, arguments, **options):
    return loss_and_gradient(driver, getattr(driver.api, name), *arguments, **{"blank": 0} | options)


def assert_refused(driver, name, arguments, error, message, **options):
    with pytest.raises(error, match=re.escape(f"lightop.{name}: {message}")):
        getattr(driver.api, name)(*arguments, **{"blank": 0} | options)


@each_loss
@pytest.mark.parametrize("form", [list, tuple])
def test_lists_and_tuples_stand_for_tensors(framework, name, form):
    batch = ragged_batch(name)
    batch = batch.concatenated() if name == "loss_ctc" and form is tuple else batch
    function, sequences = getattr(framework.api, name), [form(array.tolist()) for array in batch[1:]]
    arrays = {key: Array(np.float64(array), array.dtype.name) for key, array in batch._asdict().items()}

    def run(call, arrays):
        result = framework.prepare(call, arrays, [Array(np.arange(1.0, 6))], ("logits",))()
        return result.outputs[0].values, result.grads["logits"].values

    got = run(lambda logits: function(logits, *sequences, blank=0, reduction="none"), {"logits": arrays["logits"]})
    assert_same(got, run(lambda **tensors: function(**tensors, blank=0, reduction="none"), arrays))


@pytest.mark.cuda
@each_loss
def test_cpu_tensors_beside_logits_on_a_gpu(eager_framework, name):
    logits, *integers = ragged_batch(name).on(eager_framework)
    got = outcome(eager_framework, name, [logits, *(tensor.cpu() for tensor in integers)])
    assert_same(got, outcome(eager_framework, name, [logits, *integers]))


@each_loss
def test_empty_lists_are_integers(eager_framework, name):
    shape = (4, 2, 3) if name == "loss_ctc" else (2, 4, 1, 3)
    logits = eager_framework.tensor(Array(np.zeros(shape)))
    loss = getattr(eager_framework.api, name)(logits, [[], []], [4, 2], [0, 0], blank=0, reduction="none")
    np.testing.assert_allclose(eager_framework.to_numpy(loss), np.log(3) * np.array([4, 2]), rtol=1e-6)


@each_loss
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_call_without_a_gradient_gives_the_same_loss(eager_framework, name, reduction):
    arguments = ragged_batch(name).on(eager_framework, "bfloat16")
    function = getattr(eager_framework.api, name)
    with eager_framework.library.no_grad():
        plain = eager_framework.array(function(*arguments, blank=0, reduction=reduction))
    recorded = eager_framework.array(function(*arguments, blank=0, reduction=reduction))
    assert (plain.dtype, plain.shape) == ("float32", (5,) if reduction == "none" else ())
    np.testing.assert_allclose(plain.values, recorded.values, rtol=1e-6, equal_nan=False)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "argument", "index", "value", "message"),
    [
        ("loss_ctc", "logit_lengths", 2, 14, "logit_lengths must be from 0 to 13 for sample 2, got 14"),
        ("loss_ctc", "logit_lengths", 4, -1, "logit_lengths must be from 0 to 13 for sample 4, got -1"),
        ("loss_rnnt", "logit_lengths", 1, 0, "logit_lengths must be from 1 to 13 for sample 1, got 0"),
        ("loss_rnnt", "logit_lengths", 0, 14, "logit_lengths must be from 1 to 13 for sample 0, got 14"),
        *(
            (name, *row)
            for name in LOSS_FUNCTIONS
            for row in [
                ("target_lengths", 3, 5, "target_lengths must be from 0 to 4 for sample 3, got 5"),
                ("target_lengths", 1, -2, "target_lengths must be from 0 to 4 for sample 1, got -2"),
                ("targets", (0, 3), 7, "targets must be from 0 to 6 and not the blank, 6, for sample 0, got 7 at"),
                ("targets", (2, 0), -1, "targets must be from 0 to 6 and not the blank, 6, for sample 2, got -1 at"),
                ("targets", (4, 0), 6, "targets must be from 0 to 6 and not the blank, 6, for sample 4, got 6 at"),
            ]
        ),
    ],
)
def test_an_invalid_sample_is_named(eager_framework, name, argument, index, value, message):
    batch = ragged_batch(name, blank=6)
    getattr(batch, argument)[index] = value
    assert_refused(eager_framework, name, batch.on(eager_framework), ValueError, message, blank=-1)
    if name == "loss_ctc":
        options = {"blank": 6, "time_major": False, "zero_infinity": True, "reduction": "none"}
        assert_refused(eager_framework, name, batch.batch_major().on(eager_framework), ValueError, message, **options)


@pytest.mark.cpu
def test_an_invalid_sample_among_concatenated_targets(eager_framework):
    logits = eager_framework.tensor(Array(np.zeros((9, 3, 4))))
    for targets, message in [
        ([1, 2, 3, 1, 2], "target_lengths must be from 0 to 2 for sample 2, got 3"),
        ([1, 2, 0, 1, 2, 3], "targets must be from 0 to 3 and not the blank, 0, for sample 1, got 0 at position 1"),
    ]:
        assert_refused(eager_framework, "loss_ctc", [logits, targets, [9] * 3, [1, 2, 3]], ValueError, message)


@pytest.mark.cpu
def test_a_transcript_needs_its_positions(eager_framework):
    arguments = [eager_framework.tensor(Array(np.zeros((1, 2, 3, 4)))), [[1, 2, 3]], [2], [3]]
    message = "target_lengths must be from 0 to 2 for sample 0, got 3"
    assert_refused(eager_framework, "loss_rnnt", arguments, ValueError, message)


@each_loss
def test_nan_logits_and_strange_padding_are_no_error(eager_framework, name):
    batch = ragged_batch(name)
    batch.logits[0, 0] = np.nan
    batch.target_lengths[1], batch.targets[1, 1:] = 1, -100
    losses = getattr(eager_framework.api, name)(*batch.on(eager_framework), blank=0, reduction="none")
    assert np.isnan(eager_framework.to_numpy(losses)).tolist() == [True, False, False, False, False]


@each_loss
@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, [1.0], TypeError, "logits must be a tensor, got list"),
        (1, None, TypeError, "targets must be a tensor, a list or a tuple, got NoneType"),
        (1, [[1, 2], [1]], ValueError, "targets must have rows of one length, got 2 and 1"),
        (1, [[1]] * 4, ValueError, "targets must have shape [5, labels], got [4, 1]"),
        (2, 13, TypeError, "logit_lengths must be a tensor, a list or a tuple, got int"),
        (2, [13.0] * 5, TypeError, "each of logit_lengths must be an integer, got float"),
        (2, [13] * 4, ValueError, "logit_lengths must have shape [5], got [4]"),
        (3, Array(np.ones(5)), TypeError, "target_lengths must be int32 or int64, got float32"),
    ],
)
def test_a_wrong_tensor(eager_framework, name, position, value, error, message):
    arguments = ragged_batch(name).on(eager_framework)
    arguments[position] = eager_framework.tensor(value) if isinstance(value, Array) else value
    assert_refused(eager_framework, name, arguments, error, message)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        *(
            (name, *row)
            for name in LOSS_FUNCTIONS
            for row in [
                ({"blank": 7}, ValueError, "blank must name one of the 7 classes, got 7"),
                ({"blank": -8}, ValueError, "blank must name one of the 7 classes, got -8"),
                ({"blank": "0"}, TypeError, "blank must be an integer, got str"),
                ({"reduction": "avg"}, ValueError, "reduction must be one of none, sum, mean, got 'avg'"),
            ]
        ),
        ("loss_ctc", {"time_major": False}, ValueError, "logit_lengths must have shape [13], got [5]"),
        ("loss_rnnt", {"clamp": np.nan}, ValueError, "clamp must be a number, got nan"),
        ("loss_rnnt", {"fastemit_lambda": -1}, ValueError, "fastemit_lambda must be finite and not negative, got -1"),
    ],
)
def test_a_wrong_option(eager_framework, name, options, error, message):
    batch = ragged_batch(name)
    batch = batch.concatenated() if name == "loss_ctc" else batch  # whose op has another name than the function
    assert_refused(eager_framework, name, batch.on(eager_framework), error, message, **options)


def test_rnnt_requires_its_blank(eager_framework):
    with pytest.raises(TypeError, match="blank"):
        eager_framework.api.loss_rnnt(*ragged_batch("loss_rnnt").on(eager_framework))
