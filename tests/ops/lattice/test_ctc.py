"""loss_ctc against the oracle. checks.py has the tests that it shares with loss_rnnt."""

import numpy as np
import pytest

from tests.ops.lattice.cases import (
    CTC,
    Batch,
    changed,
    concatenated,
    each_form,
    given_case,
    long_case,
    random_case,
    time_major,
)
from tests.ops.lattice.checks import LossChecks
from tests.ops.lattice.runs import check, check_invalid
from tests.oracle.arrays import Array


class TestCtc(LossChecks):
    spec = CTC


def infeasible_and_empty(**options):
    return given_case(CTC, np.zeros((3, 4, 3)), [[1, 1]] * 3, [2, 3, 4], [2, 2, 0], **options)


def test_infeasible_and_empty_targets(eager):
    for case in each_form(infeasible_and_empty()):
        np.testing.assert_allclose(check(eager, case)[0], [np.inf, 3.295837, 4.394449], rtol=1e-6)


def test_zero_infinity(driver):
    losses, gradient = check(driver, infeasible_and_empty(zero_infinity=True))
    np.testing.assert_allclose(losses, [0, 3.295837, 4.394449], rtol=1e-6)
    assert not gradient[0].any()


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_the_mean_with_an_infeasible_target(eager, zero_infinity):
    loss = check(eager, infeasible_and_empty(reduction="mean", zero_infinity=zero_infinity))[0]
    np.testing.assert_allclose(loss, (3.295837 / 2 + 4.394449) / 3 if zero_infinity else np.inf, rtol=1e-6)


def test_zero_infinity_hides_neither_nan_nor_an_invalid_sample(c_abi):
    case = changed(infeasible_and_empty(zero_infinity=True), "logits", (0, 1, 2), np.nan)
    check_invalid(c_abi, changed(case, "targets", (1, 0), 3), "targets", [0, 1])


@pytest.mark.parametrize("frames", [0, 3])
@pytest.mark.parametrize("zero_infinity", [False, True])
def test_samples_without_frames(eager, frames, zero_infinity):
    case = given_case(CTC, np.full((2, frames, 3), np.nan), [[1], [1]], [0, 0], [0, 1], zero_infinity=zero_infinity)
    for form in each_form(case):
        assert check(eager, form)[0].tolist() == [0, 0 if zero_infinity else np.inf]


def test_repeated_labels_need_blanks_between_them(eager):
    targets = [[2] * 6, [2] * 6, [2] * 6, [1, 1, 2, 2, 1, 1], [1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 1, 2]]
    logits = np.random.default_rng(0).standard_normal((6, 20, 3))
    for case in each_form(given_case(CTC, logits, targets, [10, 11, 20, 9, 6, 5], [6] * 6)):
        assert np.isinf(check(eager, case)[0]).tolist() == [True, False, False, False, False, True]


def test_a_blank_that_is_never_possible(eager):
    case = given_case(CTC, np.random.default_rng(0).standard_normal((2, 6, 4)), [[1, 2, 3], [1, 1, 2]], [6, 6], [3, 3])
    assert np.isinf(check(eager, changed(case, "logits", (..., 0), -np.inf))[0]).tolist() == [False, True]


def test_concatenated_targets_may_have_labels_to_spare(eager):
    case = concatenated(random_case(CTC))
    check(eager, case.with_tensors(targets=Array(np.append(case.tensors["targets"].values, [-1, 99, 0]), "int32")))


@pytest.mark.parametrize(
    ("lengths", "invalid"), [([2, -1, 2, 1], [1]), ([2, 6, 2, 1], [1]), ([2, 2**40, 2, 1], [1]), ([2, 2, 2, 1], [2, 3])]
)
def test_invalid_lengths_of_concatenated_targets(eager, lengths, invalid):
    logits = np.random.default_rng(0).standard_normal((4, 6, 5))
    case = given_case(CTC, logits, [1, 2, 3, 4, 2], [6, 5, 4, 6], lengths, integers="int64")
    for form in (case, time_major(case)):
        check_invalid(eager, form, "target_lengths", invalid)


@pytest.mark.parametrize("batch", [Batch(1, 10_000, 100, 12), Batch(1, 3200, 3000, 60)], ids=str)
def test_long_sequences(eager, batch):
    """The small emulated cards take a tenth of each."""
    if eager.device == "emulated" and eager.mode != "h100":
        batch = batch._replace(frames=batch.frames // 10, labels=batch.labels // 10)
    case = long_case(CTC, batch)
    assert case.tensors["target_lengths"].values[0] == batch.labels
    check(eager, case)
