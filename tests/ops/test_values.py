"""Every op against the oracle, forward and backward. Tracing is slow, so graph modes take fewer cases."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightop._ops import FORWARD_OPS, OPS
from tests import drivers
from tests.ops import SPECS, spec_of
from tests.oracle.arrays import FLOATS, LAYOUTS, Array
from tests.oracle.comparison import assert_same_bits, check

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)


@pytest.mark.parametrize("op", FORWARD_OPS, ids=lambda op: op.name)
def test_every_declared_op_has_cases(op):
    assert spec_of(op).op_names <= OPS.keys()


@each_op
@pytest.mark.unsampled
def test_an_ordinary_call(driver, spec):
    check(driver, spec.case())


@each_op
@pytest.mark.parametrize("dtype", FLOATS)
def test_shapes(driver, spec, dtype):
    index = FLOATS.index(dtype)
    for shape in [spec.shapes[(index + 1) % len(spec.shapes)]] if driver.traced else spec.shapes:
        for form in [spec.forms[index % len(spec.forms)]] if driver.traced else spec.forms:
            check(driver, spec.case(shape, dtype, **form))


@each_op
def test_empty_tensors(driver, spec):
    for shape in spec.empty_shapes[: 1 if driver.traced else None]:
        for form in spec.forms[: 1 if driver.traced else None]:
            check(driver, spec.case(shape, **form))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if () in spec.shapes or spec.broadcasting], ids=str)
@pytest.mark.unsampled
def test_scalars(driver, spec):
    if () in spec.shapes:
        check(driver, spec.case(()))
    case = spec.case()
    for name in set(spec.broadcasting) & set(case.wanted):
        check(driver, case.with_tensors(**{name: Array(np.array(0.5), case.tensors[name].dtype)}))


@each_op
def test_mixed_dtypes(driver, spec):
    names = [name for name, array in spec.case().tensors.items() if array.dtype in FLOATS]
    check(driver, spec.case(dtype="float32", dtypes={names[0]: "bfloat16"}))
    for shape in [] if driver.traced else [spec.shapes[0], spec.shapes[-3:][0]]:
        for name in names:
            for common, odd in [("bfloat16", "float32"), ("float16", "bfloat16"), ("float32", "float16")]:
                check(driver, spec.case(shape, common, {name: odd}))


@each_op
def test_options(driver, spec):
    for variant in spec.variants[-2:] if driver.traced else spec.variants:
        check(driver, spec.case(**variant))
        if not driver.traced:
            check(driver, spec.case(dtype="bfloat16", **variant))


@each_op
def test_optional_tensors(driver, spec):
    for without in {spec.optional} | {(name,) for name in spec.optional if not driver.traced}:
        check(driver, spec.case(without=without))


@each_op
def test_only_some_gradients(driver, spec):
    case = spec.case()
    subsets = [(), *((name,) for name in case.wanted)]
    for wanted in [subsets[0], subsets[-1]] if driver.traced else subsets:
        check(driver, replace(case, wanted=wanted))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if len(spec.case().grads) > 1], ids=str)
def test_unused_outputs(driver, spec):
    case = spec.case()
    for used in range(len(case.grads)):
        check(driver, replace(case, grads=tuple(g if i == used else None for i, g in enumerate(case.grads))))


@each_op
def test_strides_and_alignment(driver, spec):
    for layout in ["transposed"] if driver.traced else LAYOUTS:
        check(driver, spec.case().laid_out(layout))
        for shape, form in [] if driver.traced else itertools.product([(4, 256), (2, 35, 21)], spec.forms[:2]):
            check(driver, spec.case_like(shape, "float16", **form).laid_out(layout))


@each_op
def test_strides_of_long_rows(device_kernels, spec):
    """A stride that is left out of a tile's offset shows only past the first tile."""
    check(device_kernels, spec.case_like((2, 4, 8300), "bfloat16").laid_out("every_other"))


@each_op
def test_the_gradient_of_a_sum_has_stride_zero(eager, spec):
    for shape in spec.shapes[:3]:
        case = spec.case(shape, "bfloat16")
        check(eager, replace(case, grads=tuple(Array(np.ones(g.shape), g.dtype, "broadcast") for g in case.grads)))


@each_op
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spreads_as_in_the_formula(eager, spec, poison):
    for dtype, shape in [("float32", (6, 21)), ("float16", (6, 21)), ("bfloat16", (6, 64))]:
        for form in spec.forms:
            case = spec.case_like(shape, dtype, **form)
            values = case.tensors[case.main].values.copy()
            values.flat[[values.size // 2 - 1, values.size * 2 // 3]] = poison  # a row's end, and another's start
            check(eager, case.with_tensors(**{case.main: Array(values, dtype)}))


@each_op
def test_equal_inputs_give_equal_bits(driver, spec):
    case = spec.case_like((700, 200), spec.dtypes_on(driver.device)[0])
    step = driver.prepare_case(case) if driver.traced else lambda: driver.run(case)
    assert_same_bits(*(replace(step(), updated={}) for _ in range(2)))


@each_op
def test_bits_equal_the_c_abis(framework, spec):
    """And so each other framework's, which need not share a process with this one."""
    c_abi = drivers.make(drivers.Key("c", "auto", framework.device))
    for dtype in spec.dtypes_on(framework.device)[: 1 if framework.traced else None]:
        case = spec.case_like((700, 200), dtype, **({"eps": 1e-3} if "eps" in spec.option_names else {}))
        declared = c_abi.run(case)
        returned = [output for output, grad in zip(declared.outputs, case.declared.grads, strict=True) if grad]
        assert_same_bits(framework.run(case), replace(declared, outputs=returned))


@each_op
@settings(max_examples=25)
@given(data=st.data())
def test_random_calls(eager, spec, data):
    shape = data.draw(spec.shape_strategy, label="shape")
    names = list(spec.case().tensors)
    dtypes = data.draw(st.dictionaries(st.sampled_from(names), st.sampled_from(FLOATS), max_size=2), label="dtypes")
    without = data.draw(st.sets(st.sampled_from(spec.optional)) if spec.optional else st.just(()), label="without")
    variant = data.draw(st.sampled_from([{}, *spec.variants]), label="options")
    variant = data.draw(st.sampled_from(spec.forms), label="form") | variant
    case = spec.case(shape, data.draw(st.sampled_from(FLOATS), label="dtype"), dtypes, without, **variant)
    layouts = st.just("dense") | st.sampled_from(LAYOUTS)
    tensors = {name: array.laid_out(data.draw(layouts, label=name)) for name, array in case.tensors.items()}
    grads = tuple(grad.laid_out(data.draw(layouts, label="gradient")) for grad in case.grads)
    check(eager, replace(case, tensors=tensors, grads=grads))


@each_op
@pytest.mark.parametrize("third", range(3))
def test_large_shapes(device_kernels, spec, third):
    """Across a family's ops, each shape meets each dtype and form."""
    first_dtype = list(SPECS).index(spec.name) + third
    shapes = spec.large_shapes.get(device_kernels.device, spec.large_shapes["cpu"])
    for index, shape in enumerate(shapes[third::3]):
        for form in spec.forms[-2:] if first_dtype % 2 else spec.forms[:2]:
            check(device_kernels, spec.case(shape, FLOATS[(first_dtype + index) % 3], **form))
