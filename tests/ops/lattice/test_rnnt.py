"""loss_rnnt against the oracle. checks.py has the tests that it shares with loss_ctc."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.lattice.cases import RNNT, Batch, changed, given_case, long_case, random_case
from tests.ops.lattice.checks import LossChecks
from tests.ops.lattice.runs import check, check_invalid
from tests.oracle.arrays import FLOATS, Array


class TestRnnt(LossChecks):
    spec = RNNT


def test_tensors_padded_past_the_longest_sample(driver):
    case = given_case(RNNT, np.zeros((3, 5, 4, 4)), [[1, 2, 3]] * 3, [3, 1, 2], [0, 2, 1])
    np.testing.assert_allclose(check(driver, case)[0], [4.158883, 4.158883, 3.465736], rtol=1e-6)


@pytest.mark.parametrize("width", [0, 2, 6])
def test_targets_of_another_width_than_the_logits(eager, width):
    most, logits = min(width, 3), np.random.default_rng(0).standard_normal((3, 5, 4, 6))
    case = given_case(RNNT, logits, np.full((3, width), 2), [5, 4, 5], [most, 0, most])
    check(eager, case)
    check_invalid(eager, changed(case, "target_lengths", 1, most + 1), "target_lengths", [1])


def test_a_sample_needs_a_frame(eager):
    check_invalid(eager, changed(random_case(RNNT), "logit_lengths", 2, 0), "logit_lengths", [2])


@pytest.mark.parametrize(("shape", "name"), [((2, 0, 3, 4), "logit_lengths"), ((2, 3, 0, 4), "target_lengths")])
def test_logits_without_cells(eager, shape, name):
    check_invalid(eager, given_case(RNNT, np.zeros(shape), [[1], [1]], [1, 1], [0, 0]), name, [0, 1])


def test_a_last_blank_that_is_impossible_gives_infinity(eager):
    assert check(eager, changed(random_case(RNNT), "logits", (0, -1, -1, 0), -np.inf))[0][0] == np.inf


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_clamp_comes_before_the_incoming_gradient(eager, dtype):
    case = replace(random_case(RNNT, dtype=dtype, clamp=0.125), grads=(Array(np.full(4, -4.0)),))
    gradient = check(eager, case)[1]
    assert (gradient.min(), gradient.max()) == (-0.5, 0.5)


@pytest.mark.parametrize("clamp", [0.0, -0.5, np.inf])
def test_clamps_that_limit_nothing(eager, clamp):
    case = random_case(RNNT)
    np.testing.assert_allclose(check(eager, case.with_options(clamp=clamp))[1], check(eager, case)[1], atol=1e-6)


def test_the_clamp_keeps_nan(eager):
    case = changed(random_case(RNNT, clamp=0.125), "logits", (0, 0, 0, 3), np.nan)
    assert np.isnan(check(eager, case)[1][0]).all()


def test_fastemit_changes_the_gradient_alone(eager):
    case = random_case(RNNT)
    (losses, gradient), (same, other) = (check(eager, case.with_options(fastemit_lambda=each)) for each in (0.0, 0.5))
    np.testing.assert_array_equal(losses, same)
    assert np.abs(gradient - other).max() > 0.01


@pytest.mark.parametrize("batch", [Batch(1, 10_000, 12, 5), Batch(1, 12, 3000, 5)], ids=str)
def test_long_sequences(eager, batch):
    """The small emulated cards take a tenth of each."""
    if eager.device == "emulated" and eager.mode != "h100":
        batch = batch._replace(frames=batch.frames // 10 + 1, labels=batch.labels // 10)
    check(eager, long_case(RNNT, batch))
