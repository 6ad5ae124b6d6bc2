"""Faults that users of other row-norm kernels have met, with their right values."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle.arrays import FLOATS, Array, random_array
from tests.oracle.comparison import check

# One for each way that a row is split: lanes, warps, blocks, segments.
WIDTHS = (6, 1000, 4098, 20000, 140000)


def forward(driver, op, x, dtype="float32", **options):
    return driver.run(replace(SPECS[op].case_with({"x": Array.of(x, dtype)}, **options), wanted=())).outputs[0].values


def test_padding_lanes_stay_out_of_the_variance(driver):
    np.testing.assert_allclose(forward(driver, "layernorm", [[1, 2, 3]]), [[-1.224736, 0, 1.224736]], atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_variance_does_not_cancel(eager, width):
    y = forward(eager, "layernorm", np.tile([9999.0, 10001.0], (3, width // 2)))
    np.testing.assert_allclose(y, np.tile([-0.999995, 0.999995], (3, width // 2)), atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_constant_row_is_zero(eager, width):
    np.testing.assert_allclose(forward(eager, "layernorm", np.full((3, width + 1), 12345.678)), 0, atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_an_outlier_does_not_spoil_the_variance(eager, width):
    x = random_array(np.random.default_rng(0), (3, width)).values
    x[0, 0] = x[1, -1] = x[2, :4] = 3e4
    want = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(forward(eager, "layernorm", x), want, rtol=1e-5, atol=1e-5)


def test_float16_squares_do_not_overflow(driver):
    np.testing.assert_array_equal(forward(driver, "rmsnorm", np.full((2, 64), 300.0), "float16"), 1)


def test_the_sum_is_rounded_to_its_dtype_at_every_edge(eager):
    """Ties, subnormals and overflow, in each instruction set's own conversions."""
    exponents = np.arange(-27.0, 18.0)[:, None]
    fractions = np.array([1, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 1.5, 2 - 2**-11, 2 - 2**-12])
    x = np.concatenate([2**exponents * fractions, -(2**exponents) * fractions])
    for dtype in FLOATS[1:]:
        tensors = {"x": Array.of(x), "residual": Array.of(np.zeros_like(x), dtype)}
        case = replace(SPECS["rn_add_dropout"].case_with(tensors, p=0.0), wanted=())
        total = eager.run(case).outputs[1]
        np.testing.assert_array_equal(total.values, Array.of(x, dtype).values)
        read_back = case.with_tensors(x=total, residual=Array.of(np.zeros_like(x)))
        np.testing.assert_array_equal(eager.run(read_back).outputs[1].values, total.values)


def test_over_65535_rows_and_samples(eager):
    check(eager, SPECS["ln_droppath"].case((70001, 2)))


def test_droppath_needs_an_axis_of_samples(eager):
    case = replace(SPECS["ln_droppath"].case(without=("weight", "bias")), wanted=(), grads=())
    with pytest.raises(ValueError, match=r"lightop\.ln_droppath: x must have at least 2 axes.*got 1"):
        eager.run(case.with_tensors(x=Array(np.ones(5))))


def test_a_small_weight_survives_its_offset(eager):
    tensors = {"x": Array.of(np.ones((2, 8)), "bfloat16"), "weight": Array.of(np.full(8, 2**-10), "bfloat16")}
    case = SPECS["rmsnorm"].case_with(tensors, weight_offset=1.0, eps=0.0, out_dtype="float32")
    np.testing.assert_allclose(eager.run(case).outputs[0].values, 1 + 2**-10, rtol=1e-6)


@pytest.mark.parametrize("shape", [(9, 768), (5, 1023), (2, 70001)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("without", [(), ("weight",)])
def test_every_kernel_offsets_a_weight_and_only_a_weight(eager, shape, dtype, without):
    check(eager, SPECS["rn_add_dropout"].case(shape, dtype, without=without, weight_offset=-2.5))
