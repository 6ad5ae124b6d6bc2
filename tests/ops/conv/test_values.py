"""conv2d_bias_act against the oracle, fused or not. Tracing is slow, so graph modes take fewer cases."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests import drivers
from tests.ops.conv.cases import CONV, DENSE, DEPTHWISE, Problem, depthwise, with_gradients
from tests.ops.conv.runs import check, is_fused, verdict
from tests.oracle.arrays import FLOATS, LAYOUTS, Array
from tests.oracle.comparison import assert_matches, assert_same_bits, expected

each_kind = pytest.mark.parametrize("problem", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])
each_format = pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])


def fused_dtype(driver):
    """The dtype in which the device has fast kernels of both kinds."""
    return "float32" if driver.device == "cpu" else "float16"


@pytest.mark.parametrize("dtype", FLOATS)
def test_shapes(driver, dtype):
    index = FLOATS.index(dtype)
    shapes = CONV.shapes if dtype == "float32" or driver.device != "cpu" else CONV.shapes[index::3]
    for problem in [CONV.shapes[index]] if driver.traced else shapes:
        check(driver, CONV.case(problem, dtype))


@pytest.mark.unsampled
def test_planar_shapes(driver):
    for problem in [CONV.shapes[2]] if driver.traced else CONV.shapes:
        check(driver, CONV.case(problem, data_format="NCHW"))


@each_kind
def test_channels_last(driver, problem):
    case = CONV.case(problem, fused_dtype(driver), data_format="NCHW")
    for names in [case.tensors] if driver.traced else [case.tensors, ["x"], ["weight", "residual"]]:
        check(driver, case.with_tensors(**{name: case.tensors[name].laid_out("channels_last") for name in names}))


@each_format
def test_empty_tensors(driver, data_format):
    for problem in CONV.empty_shapes[: 1 if driver.traced else None]:
        check(driver, CONV.case(problem, fused_dtype(driver), data_format=data_format))


@each_kind
def test_mixed_dtypes(eager, problem):
    for name in ("x", "weight", "bias", "residual"):
        for common, odd in [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float16")]:
            check(eager, CONV.case(problem, common, {name: odd}))


@each_kind
@each_format
def test_every_activation(eager, problem, data_format):
    for index, variant in enumerate(CONV.variants):
        for dtype in {fused_dtype(eager), FLOATS[index % 3]}:
            without = ("residual",) if index % 2 else ()
            check(eager, CONV.case(problem, dtype, without=without, data_format=data_format, **variant))


@each_kind
def test_optional_tensors(driver, problem):
    for without in [CONV.optional, ("bias",), ("residual",)][: 1 if driver.traced else None]:
        check(driver, CONV.case(problem, fused_dtype(driver), without=without))


@each_kind
def test_strides_and_alignment(eager, problem):
    case = CONV.case(problem, fused_dtype(eager))
    for layout in LAYOUTS[1:]:
        for names in [case.tensors, *([name] for name in case.tensors if eager.framework == "c")]:
            check(eager, case.with_tensors(**{name: case.tensors[name].laid_out(layout) for name in names}))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("act", ["identity", "relu", "relu6", "hardswish", "silu"])
def test_a_value_that_is_not_finite_spreads_as_in_the_formula(device_kernels, poison, act):
    """In particular it reaches no other window, and a clamp does not swallow it."""
    for problem in (DENSE, DEPTHWISE, Problem(1, 6, 8, 8, 3, 2), depthwise(1, 8, 8, 5, 2, "same")):
        case = CONV.case(problem, fused_dtype(device_kernels), act=act)
        for name in ("x", "bias", "residual"):
            values = case.tensors[name].values.copy()
            values.flat[[0, values.size // 2, -1]] = poison
            check(device_kernels, case.with_tensors(**{name: replace(case.tensors[name], values=values)}))


@each_kind
def test_equal_inputs_give_equal_bits(driver, problem):
    case = CONV.case(problem._replace(image=20), fused_dtype(driver))
    step = driver.prepare_case(case) if driver.traced else lambda: driver.run(case)
    assert_same_bits(step(), step())


@each_kind
def test_an_accepted_call_has_the_c_abis_bits(framework, problem):
    case = CONV.case(problem._replace(image=20), fused_dtype(framework), act="silu")
    assert is_fused(framework, case)
    assert_same_bits(framework.run(case), drivers.make(drivers.Key("c", "auto", framework.device)).run(case))


@settings(max_examples=60)
@given(data=st.data())
def test_whatever_the_teller_accepts_runs_and_is_right(eager, data):
    problem, variant = data.draw(CONV.shape_strategy, label="problem"), data.draw(st.sampled_from(CONV.variants))
    dtype = data.draw(st.just(fused_dtype(eager)) | st.sampled_from(FLOATS), label="dtype")
    without = data.draw(st.sets(st.sampled_from(CONV.optional)), label="without")
    case = CONV.case(problem, dtype, without=without, **variant)
    assume(verdict(eager, case).supported)
    layouts = st.just("dense") | st.sampled_from(LAYOUTS)
    check(
        eager,
        case.with_tensors(**{n: array.laid_out(data.draw(layouts, label=n)) for n, array in case.tensors.items()}),
    )


@settings(max_examples=30)
@given(data=st.data())
def test_random_calls(eager, data):
    options = data.draw(st.sampled_from(CONV.forms), label="form") | data.draw(
        st.sampled_from(CONV.variants), label="options"
    )
    dtypes = data.draw(st.dictionaries(st.sampled_from(["x", "weight", *CONV.optional]), st.sampled_from(FLOATS)))
    check(eager, CONV.case(data.draw(CONV.shape_strategy, label="problem"), "float32", dtypes, **options))


@pytest.mark.parametrize("third", range(3))
def test_large_shapes(device_kernels, third):
    on_cuda = device_kernels.device == "cuda"
    for index, problem in enumerate(CONV.large_shapes["cuda" if on_cuda else "cpu"][third::3]):
        dtypes = ["float32"] if device_kernels.device == "cpu" else [FLOATS[1 + index % 2]]
        for dtype in dtypes + ["float32"] * (on_cuda and problem.groups > 1):
            check(device_kernels, CONV.case(problem, dtype, act="silu" if index % 2 else "relu"))


@each_format
def test_gradients(framework, data_format):
    problems = (*CONV.shapes[:3], Problem(2, 8, 4, 6, 3, 2, "same", 2), depthwise(1, 8, 5, 5, 2, (1, 2, 2, 1)))
    for problem in problems[: 1 if framework.traced else None]:
        check(framework, with_gradients(CONV.case(problem, data_format=data_format)))


def test_gradients_of_every_activation(eager_framework):
    for variant in CONV.variants:
        check(eager_framework, with_gradients(CONV.case(**variant)))


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual"])
def test_one_wanted_gradient_is_enough_to_get_it(framework, name):
    """The teller accepts this call, but its kernel has no backward."""
    case = CONV.case(DEPTHWISE)
    assert is_fused(framework, case)
    check(framework, with_gradients(case, [name]))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16_bit_gradients(eager_framework, dtype):
    """Small integers, so that no step rounds."""
    case = with_gradients(CONV.case(Problem(1, 4, 2, 3, 2), dtype, act="identity"))
    integers = {name: Array(np.sign(array.values), dtype) for name, array in case.tensors.items()}
    case = replace(case, tensors=integers, grads=(Array(np.sign(case.grads[0].values), dtype),))
    assert_matches(eager_framework.run(case), expected(case))


def test_gradients_of_empty_tensors(eager_framework):
    for problem in CONV.empty_shapes:
        check(eager_framework, with_gradients(CONV.case(problem)))


@each_format
def test_uneven_padding_is_kept(driver, data_format):
    shape = (1, 1, 4, 4) if data_format == "NCHW" else (1, 4, 4, 1)
    tensors = {"x": Array(np.ones(shape)), "weight": Array(np.ones((1, 1, 3, 3)))}
    for padding in ["same", (0, 1, 0, 1)][: 1 if driver.traced else None]:
        options = {"stride": 2, "padding": padding, "act": "identity", "data_format": data_format}
        (y,) = driver.run(replace(CONV.case(), tensors=tensors, options=options)).outputs
        assert y.values.reshape(2, 2).tolist() == [[9, 6], [6, 4]]


@each_format
def test_the_bias_follows_channels_when_the_width_equals_them(eager, data_format):
    check(eager, CONV.case(Problem(1, 4, 4, 4), data_format=data_format))


def test_a_shared_weight_is_left_alone(framework):
    def twice(x, weight):
        return tuple(framework.api.conv2d_bias_act(x * n, weight, data_format="NHWC") for n in (2, 3))

    arrays = {"x": Array(np.ones((1, 2, 2, 1))), "weight": Array(np.ones((1, 1, 1, 1)))}
    assert [set(y.values.flat) for y in framework.prepare(twice, arrays)().outputs] == [{2}, {3}]
