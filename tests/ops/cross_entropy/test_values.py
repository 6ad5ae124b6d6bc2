"""What the generic checks leave out of `cross_entropy`: its mean, extreme rows and wrong targets."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.cross_entropy.cases import CROSS_ENTROPY, EVERYTHING
from tests.oracle.arrays import Array
from tests.oracle.comparison import check


def given(logits, targets, dtype="float32", **options):
    return CROSS_ENTROPY.case_with(
        {"logits": Array.of(logits, dtype), "targets": Array.of(targets, "int64")}, **options
    )


@pytest.mark.unsampled
def test_the_mean_is_over_the_targets_that_count(framework):
    check(framework, CROSS_ENTROPY.case(reduction="mean", **EVERYTHING))


def test_the_mean_of_no_targets_is_nan_and_has_no_gradient(eager_framework):
    result = eager_framework.run(given(np.ones((3, 5)), [-100] * 3, reduction="mean"))
    assert np.isnan(result.outputs[0].values)
    assert not result.grads["logits"].values.any()


def test_an_ignored_row_may_hold_anything(eager):
    check(eager, given([[np.nan, np.inf, 0], [1, 2, 3]], [-100, 0], **EVERYTHING))


@pytest.mark.parametrize("width", [3, 9000])
def test_classes_may_be_masked_out(eager, width):
    logits = np.full((2, width), -np.inf)
    logits[:, -2:] = [[0, 0], [-20_000, -20_001]]
    losses = check(eager, given(logits, [width - 1] * 2)).outputs[0].values
    np.testing.assert_allclose(losses, [np.log(2), 1 + np.log1p(np.exp(-1))], rtol=1e-6)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 3e38), ("bfloat16", 2.0**126), ("float16", 60_000)])
def test_huge_logits_do_not_cancel(eager, dtype, size):
    case = replace(given(np.full((1, 64), size), [5], dtype), grads=(Array(np.ones(1)),))
    result = eager.run(case)
    np.testing.assert_allclose(result.outputs[0].values, np.log(64), rtol=1e-6)
    np.testing.assert_allclose(result.grads["logits"].values[0], 1 / 64 - (np.arange(64) == 5), rtol=1e-6)


def test_a_cap_takes_infinite_logits(eager):
    check(eager, given([[np.inf, -np.inf, 1e30, 0.01]], [1], softcap=30.0).with_options(z_loss=0.5))


@pytest.mark.parametrize("target", [5, -1])
def test_a_target_that_is_no_class_is_an_error_on_the_cpu_and_nan_on_a_gpu(eager_framework, target):
    case = given(np.ones((2, 5)), [0, target], reduction="sum")
    if eager_framework.device == "cpu":
        with pytest.raises(ValueError, match=rf"cross_entropy: targets must be from 0 to 4, .* got {target} in row 1"):
            eager_framework.run(case)
    else:
        assert np.isnan(eager_framework.run(case).outputs[0].values)
