"""The losses' oracle is checked too: against a sum over every path, and that it can fail."""

import itertools

import numpy as np
import pytest

from tests.ops.lattice.cases import CTC, RNNT, Batch, given_case, long_case, random_case
from tests.oracle.arrays import Array
from tests.oracle.comparison import Result, assert_matches, expected


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def loss_of(case):
    return expected(case)["output 0"][0].value


def test_ctc_sums_every_path():
    logits, target = np.random.default_rng(0).standard_normal((6, 3)), [2, 2, 0]
    paths = [
        log_softmax(logits)[range(6), path].sum()
        for path in itertools.product(range(3), repeat=6)
        if [label for label, _ in itertools.groupby(path) if label != 1] == target
    ]
    case = given_case(CTC, [logits], [target], [6], [3], dtype="float64", blank=1)
    assert loss_of(case) == pytest.approx([-np.logaddexp.reduce(paths)], rel=1e-12)


def test_rnnt_sums_every_path():
    logits, target = np.random.default_rng(0).standard_normal((4, 4, 3)), [2, 2, 0]
    log, paths = log_softmax(logits), []
    for frames in itertools.combinations_with_replacement(range(4), 3):  # in which each label is emitted
        blanks = log[range(4), np.searchsorted(frames, range(4), "right"), 1]
        paths.append(log[frames, range(3), target].sum() + blanks.sum())
    case = given_case(RNNT, [logits], [target], [4], [3], dtype="float64", blank=1)
    assert loss_of(case) == pytest.approx([-np.logaddexp.reduce(paths)], rel=1e-12)


@pytest.mark.parametrize("spec", [CTC, RNNT], ids=str)
@pytest.mark.parametrize("name", ["output 0", "output 1", "grad logits"])
def test_a_small_error_is_noticed(spec, name):
    want = expected(random_case(spec).declared)[name]
    with pytest.raises(AssertionError, match="values are wrong"):
        assert_matches(Result([Array.of(want[0].value * (1 + 5e-5))], {}), {"output 0": want})


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_float32_logarithms_are_not_enough_for_10000_frames(precision):
    case = long_case(CTC, Batch(1, 10_000, 100, 12))
    log = log_softmax(case.tensors["logits"].values[0])
    states = np.zeros(201, int)
    states[1::2] = case.tensors["targets"].values[0]

    def sweep(log, states):
        """What arrives at each state, before the frame's emission."""
        skips, emissions = states[2:] != states[:-2], log[:, states].astype(precision)
        arrived = np.full(emissions.shape, -np.inf, precision)
        arrived[0, :2] = 0
        for t in range(1, len(log)):
            arrived[t] = now = arrived[t - 1] + emissions[t - 1]
            arrived[t, 1:] = np.logaddexp(now[1:], now[:-1])
            arrived[t, 2:] = np.logaddexp(arrived[t, 2:], np.where(skips, now[:-2], -np.inf))
        return arrived

    through = sweep(log, states) + log[:, states] + sweep(log[::-1], states[::-1])[::-1, ::-1]
    gradient = (np.exp(log) - np.exp(log_softmax(through)) @ np.eye(12)[states]) * case.grads[0].values
    result, wanted = Result([], {"logits": Array.of([gradient])}), {"grad logits": expected(case)["grad logits"]}
    if precision is np.float64:
        assert_matches(result, wanted)
    else:
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches(result, wanted)
