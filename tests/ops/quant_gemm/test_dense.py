"""quantize_per_token and gemm_w8a8 against the oracle. Tracing is slow, so graph modes take fewer cases."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.quant_gemm.cases import (
    PRODUCTS,
    ROW_SHAPES,
    Product,
    dense_case,
    laid_out,
    quantize_case,
    with_values,
)
from tests.oracle.arrays import FLOATS, LARGEST, LAYOUTS, SMALLEST_EXPONENT, Array
from tests.oracle.comparison import check

each_dtype = pytest.mark.parametrize("dtype", FLOATS)


def quantized(driver, rows, dtype):
    case = quantize_case().with_tensors(x=Array.of(rows, dtype))
    return [output.values for output in check(driver, case).outputs]


def sums(driver, problem, a, b):
    case = with_values(dense_case(problem, bias_dtype=None), a=a, b=b, scale_a=1, scale_b=1)
    return driver.run(case).outputs[0].values


@each_dtype
def test_quantising(driver, dtype):
    for shape in [ROW_SHAPES[FLOATS.index(dtype)]] if driver.traced else ROW_SHAPES:
        check(driver, quantize_case(shape, dtype))


@each_dtype
def test_ties_go_to_even(eager, dtype):
    quanta, scale = quantized(eager, [[127, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 126.5, -127]], dtype)
    assert quanta.tolist() == [[127, 0, 2, 2, 0, -2, -2, 126, -127]]
    assert scale.tolist() == [[1]]


def test_quotients_near_a_tie_are_divided_not_multiplied_by_a_reciprocal(eager):
    largest = np.float32(np.linspace(1, 2, 20)[:, None])
    quantized(eager, np.hstack([largest, (np.arange(-127, 127) + 0.5) * (largest / np.float32(127))]), "float32")


@each_dtype
def test_rows_of_zeros_and_of_extreme_sizes(eager, dtype):
    sizes = [0, LARGEST[dtype], 2.0 ** SMALLEST_EXPONENT[dtype], 2.0 ** (SMALLEST_EXPONENT[dtype] - 6), 2.0**-141]
    quanta, scale = quantized(eager, np.outer(sizes, np.linspace(-1, 0.9, 21)), dtype)
    assert scale[0] == 0
    assert not quanta[0].any()
    assert quanta[1, 0] == -127


@each_dtype
@pytest.mark.parametrize("width", [21, 1024])
def test_a_row_that_is_not_finite_gets_a_nan_scale_and_zeros(eager, dtype, width):
    rows = quantize_case((5, width)).tensors["x"].values
    rows[0, -1], rows[2, 0], rows[3, 9] = np.nan, np.inf, -np.inf
    quanta, scale = quantized(eager, rows, dtype)
    assert np.isnan(scale[:, 0]).tolist() == [True, False, True, True, False]
    assert not quanta[[0, 2, 3]].any()


@each_dtype
def test_shapes(driver, dtype):
    for problem in [PRODUCTS[FLOATS.index(dtype)]] if driver.traced else PRODUCTS:
        check(driver, dense_case(problem, dtype))


def test_empty_tensors(driver):
    for shape in [(0, 16), (3, 0), (2, 0, 5)][: 1 if driver.traced else None]:
        check(driver, quantize_case(shape))
    for problem in [(0, 32, 8), (3, 0, 20), (3, 32, 0), (0, 0, 0)][: 1 if driver.traced else None]:
        check(driver, dense_case(Product(*problem)))


def test_scales_and_biases_of_every_shape_and_dtype(eager):
    tokens, _, channels = PRODUCTS[0]
    shapes = itertools.product([(), (1,), (1, 1), (tokens, 1)], [(), (1, 1), (channels,), (1, channels)])
    dtypes = itertools.cycle(itertools.product(FLOATS, (*FLOATS, None)))
    for scale_shapes, (scale_dtype, bias_dtype) in zip(shapes, dtypes, strict=False):
        check(eager, dense_case(scale_dtype=scale_dtype, bias_dtype=bias_dtype, scale_shapes=scale_shapes))


def test_strides_and_alignment(driver):
    for layout in ["padded_rows"] if driver.traced else LAYOUTS:
        check(driver, laid_out(quantize_case((4, 256), "float16"), layout))
        check(driver, laid_out(dense_case(Product(3, 272, 35), "float16", "float16"), layout))


def test_broadcast_inputs(eager):
    case = with_values(dense_case(), a=-3, b=5, scale_a=0.5, scale_b=0.25, bias=1)
    check(eager, laid_out(case, "broadcast"))
    check(eager, laid_out(with_values(quantize_case(), x=-3), "broadcast"))


def test_an_odd_shape_of_the_most_negative_values(driver):
    assert (sums(driver, Product(1, 33, 17), -128, -128) == 540672).all()


@pytest.mark.parametrize("tokens", [1, 7])
def test_no_pair_of_products_saturates(eager, tokens):
    for a, b in itertools.product([-128, 127], repeat=2):
        assert (sums(eager, Product(tokens, 256, 16), a, b) == 256 * a * b).all()


def test_large_sums_that_cancel_are_exact(eager):
    """They pass 2^24 on the way, so a float32 total would lose the last product."""
    b = np.concatenate([np.full(2047, 127), [1], np.full(2047, -127), [0]])[:, None]
    assert (sums(eager, Product(2, 4096, 3), 127, b) == 127).all()


@pytest.mark.parametrize("depth", [130_944, 131_072, 140_001])
def test_sums_past_32_bits(eager, depth):
    assert (sums(eager, Product(1, depth, 2), -128, -128) == np.float32(depth * 128 * 128)).all()


def test_a_scale_or_bias_that_is_not_finite_stays_in_its_row_or_column(eager):
    case = dense_case()
    values = {name: case.tensors[name].values.copy() for name in ("scale_a", "scale_b", "bias")}
    values["scale_a"][1], values["scale_b"][0, -1], values["bias"][3] = np.nan, np.inf, np.nan
    check(eager, with_values(case, **values))


@settings(max_examples=25)
@given(data=st.data())
def test_random_calls(eager, data):
    dtypes, layouts = st.sampled_from(FLOATS), st.none() | st.sampled_from(LAYOUTS)
    depths = st.integers(0, 70) | st.builds(lambda n, d: 64 * n + d, st.integers(1, 9), st.integers(-1, 1))
    problem = data.draw(st.builds(Product, st.integers(0, 40), depths, st.integers(0, 140)), label="problem")
    options = data.draw(st.tuples(dtypes, dtypes, st.none() | dtypes), label="dtypes")
    for case in (dense_case(problem, *options), quantize_case(problem[:2], options[0])):
        tensors = {name: a.laid_out(data.draw(layouts, label=name) or a.layout) for name, a in case.tensors.items()}
        check(eager, case.with_tensors(**tensors))
