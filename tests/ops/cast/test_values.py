"""`cast_together` against the oracle, through the C ABI and each framework."""

import itertools
from dataclasses import replace

import pytest

from tests.ops.cast.cases import CAST
from tests.oracle.arrays import FLOATS, LAYOUTS
from tests.oracle.comparison import assert_matches, check, expected

# Whole tiles and ragged ones, of each device.
SHAPES = ((3, 5), (8192,), (0, 4), (2, 3, 1, 7), (33, 300), (1,), (4097,))


def run_and_check(driver, case, **settings):
    if driver.framework == "c":
        check(driver, case, **settings)
        return
    dtype = getattr(driver.library, case.options["dtype"])

    def call(**tensors):
        return driver.api.cast_together(*tensors.values(), dtype=dtype)

    assert_matches(driver.prepare(call, case.tensors, case.grads, case.wanted)(), expected(case))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_pair_of_dtypes(driver, dtype):
    dtypes = {f"x{index}": own for index, own in zip(range(len(SHAPES)), itertools.cycle(FLOATS))}
    run_and_check(driver, CAST.case_with(CAST.case(SHAPES, dtypes=dtypes).tensors, dtype=dtype))


@pytest.mark.parametrize("count", [1, 16])
def test_the_fewest_and_the_most_of_a_launch(driver, count):
    run_and_check(driver, CAST.case(tuple((index + 1, 3) for index in range(count))))


def test_more_than_a_launch_takes(eager_framework):
    run_and_check(eager_framework, CAST.case(tuple((index + 1,) for index in range(35))))


def test_scalars(eager):
    run_and_check(eager, CAST.case(((), (2,), ())))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_alignment(eager, layout):
    run_and_check(eager, CAST.case(((2, 3, 8300), (5, 4))).laid_out(layout))


def test_misaligned_outputs(c_abi):
    run_and_check(c_abi, CAST.case(SHAPES), misalign_outputs=True)


def test_only_some_gradients_and_unused_results(driver):
    case = CAST.case(SHAPES[:2] * 2)
    run_and_check(driver, replace(case, wanted=("x1", "x2")))
    run_and_check(driver, replace(case, grads=(None, *case.grads[1:3], None)))


def test_bad_arguments(eager_framework):
    api, library = eager_framework.api, eager_framework.library
    x = eager_framework.tensor(CAST.case(SHAPES).tensors["x0"])
    assert api.cast_together(dtype=library.float16) == ()
    with pytest.raises(TypeError, match="cast_together: each of tensors must be a tensor, got NoneType"):
        api.cast_together(x, None, dtype=library.float16)
    with pytest.raises(TypeError, match="cast_together: dtype must be float32, float16 or bfloat16, got int32"):
        api.cast_together(x, dtype=library.int32)
