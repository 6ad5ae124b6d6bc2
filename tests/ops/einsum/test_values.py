"""einsum on each framework, forward and backward, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings

from tests.ops.einsum.problems import (
    EMPTY,
    NOTATION,
    WIDE_INTERMEDIATES,
    check,
    problems,
    published_problems,
    with_extents,
)
from tests.oracle.arrays import LAYOUTS, Array


def test_published_problems(framework):
    for problem in published_problems():
        check(framework, problem)


@pytest.mark.parametrize("problem", NOTATION + EMPTY, ids=str)
def test_notation(framework, problem):
    check(framework, problem)


def test_wide_intermediates(framework):
    check(framework, WIDE_INTERMEDIATES)


@settings(max_examples=100)
@given(problem=problems(most_axes=4, extents=(1, 2, 2, 3)))
def test_any_equation(eager_framework, problem):
    check(eager_framework, problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("equation", ["bikc,bjkc->bijc", "bij,bjk->bik", "iji,jk->k", "ij,ij->ji"])
def test_strided_operands(eager_framework, equation, layout):
    driver, problem = eager_framework, with_extents(equation, i=3, j=4, k=5)

    def strided(values):
        """A view of a leaf, because OneFlow's views of a detached slice begin at the wrong element."""
        stored, steps = Array(values, layout=layout).storage()
        tensor = driver.tensor(Array(stored), requires_grad=True)
        for step, argument in steps:
            tensor = driver.view(tensor, step, argument)
        return tensor

    operands = [strided(values) for values in problem.operands()]
    y = driver.api.einsum(equation, *operands)
    gradients = driver.grad([y], operands, [driver.tensor(Array(problem.incoming()))])
    for got, wanted in zip([y, *gradients], [problem.result(problem.operands()), *problem.gradients()], strict=True):
        np.testing.assert_array_equal(driver.array(got).values, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64"])
@pytest.mark.cpu
def test_the_dtype_is_kept(eager_framework, dtype):
    problem = with_extents("ij,k->ki", j=3)
    tensors = [eager_framework.tensor(Array(values, dtype)) for values in problem.operands()]
    got = eager_framework.array(eager_framework.api.einsum(problem.equation, *tensors))
    assert got.dtype == dtype
    np.testing.assert_array_equal(got.values, problem.result(problem.operands()))


def test_bad_arguments(eager_framework):
    einsum = eager_framework.api.einsum
    x, wide = (eager_framework.tensor(Array(np.ones((2, 3)), dtype)) for dtype in ("float32", "float64"))
    for error, message, arguments in [
        (TypeError, "equation must be a string", (x, x)),
        (TypeError, "operand 1 must be a tensor, got ndarray", ("ij,ij", x, np.ones((2, 3)))),
        (TypeError, "operand 0 must be a tensor, got list", ("ij,ij", [x, x])),
        (ValueError, "at least one operand", ("ij",)),
        (ValueError, "operand 0 is .*float32 and operand 1 is .*float64", ("ij,ij", x, wide)),
        (ValueError, "'j' is 3 at axis 1 of operand 0 and 2 at axis 0 of operand 1", ("ij,jk", x, x)),
        (ValueError, "'_' is not a letter, a-z or A-Z, at position 1", ("i_", x)),
        (ValueError, "more than 64 operands", (",".join(["ij"] * 65), *[x] * 65)),
    ]:
        with pytest.raises(error, match=message):
            einsum(*arguments)
