"""Winograd's method, whose error follows the scale of a whole tile and so has a bound of its own."""

import numpy as np
import pytest

from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops.conv.cases import CONV, Problem, depthwise, with_packed_weight
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, expected

pytestmark = pytest.mark.cpu

BOUND = 1e-5  # of the largest result
TILE_MAJOR = (Problem(2, (30, 41), 19, 37, 3, 1, 1), Problem(1, (50, 33), 48, 16, 3, 1, (0, 2, 5, 1)))
COLUMN_MAJOR = (Problem(1, 7, 16, 8, 3, 1, "same"), Problem(3, (9, 14), 150, 75, 3), Problem(1, 37, 130, 72, 3, 1, 1))
# Its patches take more than one round.
ROUNDS = Problem(1, (56, 72), 600, 20, 3, 1, 1)


def allowed(problem, **options):
    return with_packed_weight(CONV.case(problem, **options), 16).with_options(winograd=True)


@pytest.mark.parametrize("problem", [*TILE_MAJOR, *COLUMN_MAJOR, ROUNDS], ids=str)
def test_values(c_abi, problem):
    whole = allowed(problem, act="silu").with_options(out_scale=-1.5, out_shift=0.25)
    for case in [whole, allowed(problem, act="relu", without=CONV.optional)][: 1 + (problem != ROUNDS)]:
        result, wanted = c_abi.run(case), expected(case)["output 0"][0].value
        got = result.outputs[0].values
        assert np.abs(got - wanted).max() <= BOUND * np.abs(wanted).max()
        assert not np.array_equal(got, c_abi.run(case.with_options(winograd=False)).outputs[0].values)
        assert_same_bits(c_abi.run(case, parallel_for=backwards_on_three_threads), result)


def test_other_problems_ignore_it(c_abi):
    usual = Problem(1, 12, 16, 16, 3, 1, 1)
    changes = [{"stride": (1, 2)}, {"dilation": 2}, {"kernel": (3, 1)}, {"groups": 2}, {"in_channels": 8}, {"image": 2}]
    for problem in (*(usual._replace(**change) for change in changes), depthwise(1, 12, 16, 3, 1, 1)):
        case = allowed(problem)
        assert_same_bits(c_abi.run(case), c_abi.run(case.with_options(winograd=False)))


@pytest.mark.parametrize("problem", [TILE_MAJOR[0], COLUMN_MAJOR[1]], ids=str)
@pytest.mark.parametrize("act", ["identity", "relu6", "sigmoid"])
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_reaches_only_the_windows_that_cover_it(c_abi, problem, act, poison):
    case = allowed(problem, act=act)
    x = case.tensors["x"].values.copy()
    x[0, 5, 8, 18] = x[1, -1, -1, 0] = poison
    case = case.with_tensors(x=Array(x))
    wanted = expected(case)["output 0"][0].value
    largest = np.abs(expected(allowed(problem))["output 0"][0].value).max()
    np.testing.assert_allclose(c_abi.run(case).outputs[0].values, wanted, rtol=0, atol=BOUND * largest)
