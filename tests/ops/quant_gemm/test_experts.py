"""The MoE GEMMs and fused_experts against the oracle. Tracing is slow, so graph modes take fewer cases."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import drivers
from tests.ops.quant_gemm.cases import FORMS, ROUTED, Form, Routed, block_case, laid_out, moe_case, with_values
from tests.ops.quant_gemm.weights import Kind
from tests.oracle.arrays import FLOATS, LAYOUTS, Array
from tests.oracle.comparison import assert_same_bits, check

each_op = pytest.mark.parametrize("make_case", [moe_case, block_case], ids=["gemm", "block"])
each_width = pytest.mark.parametrize("forms", FORMS.values(), ids=FORMS)
one_form_of_each_width = pytest.mark.parametrize("form", [forms[0] for forms in FORMS.values()], ids=FORMS)


def filled(case, value, zero):
    """With the same weight everywhere, and scales of 1."""
    weights = case.options["experts"]
    fills = {"values": value, "zeros": zero, "scales": 1}
    arrays = {name: np.full_like(getattr(weights, name), fill) for name, fill in fills.items()}
    return case.with_options(experts=replace(weights, **arrays))


@each_op
@each_width
@pytest.mark.unsampled
def test_every_form(driver, make_case, forms):
    for form, dtype in zip(forms[: 1 if driver.traced else None], itertools.cycle(FLOATS), strict=False):
        check(driver, make_case(form, dtype=dtype))


@each_op
@each_width
def test_shapes(eager, make_case, forms):
    for index, (problem, dtype) in enumerate(itertools.product(ROUTED[1:], FLOATS)):
        check(eager, make_case(forms[index % len(forms)], problem, dtype))


@one_form_of_each_width
def test_a_row_for_each_slot(driver, form):
    for problem in ROUTED[: 1 if driver.traced else None]:
        check(driver, moe_case(form, problem, "bfloat16", own_rows=True, weight_dtype=None))


@one_form_of_each_width
def test_dtypes_of_the_routing(eager, form):
    for weight_dtype in ("float16", "bfloat16"):
        for make_case in (moe_case, block_case):
            check(eager, make_case(form, id_dtype="int64", weight_dtype=weight_dtype))


@pytest.mark.parametrize("width", ["w8a8", "w4a8"])
def test_scales_that_broadcast(eager, width):
    for own_rows, shape in [(False, ()), (False, (1, 1)), (True, (1,)), (True, (5, 1, 1)), (True, (2, 1))]:
        scale_a = Array.of(np.arange(1, np.prod(shape) + 1).reshape(shape) / 64)
        check(eager, moe_case(FORMS[width][0], own_rows=own_rows).with_tensors(scale_a=scale_a))


def test_the_blocks_two_sets_of_weights_may_differ(eager):
    wide, narrow, other = Kind(8), Kind(4, 32, True, True, "float16"), Kind(4, 0, False, False, "bfloat16")
    for bits, first, second in [(8, wide, narrow), (8, narrow, wide), (8, other, narrow), (16, narrow, other)]:
        check(eager, block_case(Form(bits, first), Routed(5, 2, 3, 72, 80), "float16", second))


@each_op
@one_form_of_each_width
def test_no_tokens_or_no_slots(eager, make_case, form):
    for problem in (Routed(0, 2, 3, 40, 8), Routed(3, 0, 3, 40, 8)):
        check(eager, make_case(form, problem))


@each_op
@one_form_of_each_width
def test_uneven_routing(eager, make_case, form):
    case = make_case(form, Routed(4, 2, 4, 48, 20), "float16")
    idle_experts = [[0, 2], [2, 0], [2, 2], [0, 2]]
    for ids in (idle_experts, 3, [[0, -1], [-1, -1], [-1, 3], [1, 1]], -1):
        check(eager, with_values(case, topk_ids=ids))


@each_op
@one_form_of_each_width
def test_a_slot_without_an_expert_gives_zeros_whatever_it_holds(eager, make_case, form):
    case = make_case(form, Routed(2, 2, 2, 48, 20))
    poisoned = "x" if "x" in case.tensors else "scale_a"
    rows = case.tensors[poisoned].values * [[1], [np.nan]]
    routing = {"topk_ids": [[0, -1], [-1, -1]], "topk_weights": [[1, np.nan], [np.inf, 1]]}
    y = check(eager, with_values(case, **routing, **{poisoned: rows})).outputs[0].values
    assert np.isfinite(y).all()
    assert not y[1].any()


@each_op
@one_form_of_each_width
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_stays_in_its_row(eager, make_case, form, poison):
    case = with_values(make_case(form, dtype="bfloat16"), topk_ids=[0, 2])
    poisoned = "x" if "x" in case.tensors else "scale_a"
    rows = case.tensors[poisoned].values.copy()
    rows[1, -1] = rows[3, 0] = poison
    y = check(eager, with_values(case, **{poisoned: rows})).outputs[0].values
    assert np.isfinite(y[::2]).all()
    assert not np.isfinite(y[1::2]).any()


@each_op
@one_form_of_each_width
def test_strides_and_alignment(eager, make_case, form):
    cases = [make_case(form, dtype="float16", id_dtype="int64")]
    cases.append(moe_case(form, own_rows=True) if make_case is moe_case else block_case(form))
    for layout, case in zip(LAYOUTS[1:], itertools.cycle(cases), strict=False):
        check(eager, laid_out(case, layout))
    check(eager, laid_out(with_values(cases[0], **dict.fromkeys(cases[0].tensors, 1)), "broadcast"))


@pytest.mark.parametrize(
    ("form", "value", "zero"),
    [
        (Form(8, Kind(8)), -128, 0),
        *((Form(bits, Kind(4, group)), -8, 0) for bits, group in [(8, 0), (8, 128), (16, 32)]),
        *((Form(bits, Kind(4, group, True)), -8, 8) for bits, group in [(8, 0), (8, 32), (16, 128)]),
        *((Form(bits, Kind(4, 64, True)), *pair) for bits in (8, 16) for pair in [(7, -8), (7, 7)]),
    ],
    ids=str,
)
def test_extreme_values_sum_exactly(eager, form, value, zero):
    case = filled(moe_case(form, Routed(2, 1, 1, 384, 17), weight_dtype=None), value, zero)
    rows = np.array([[-128], [127]])
    case = with_values(case, **{"a": rows, "scale_a": 1} if form.activation_bits == 8 else {"x": rows})
    assert (eager.run(case).outputs[0].values == 384 * (value - zero) * rows[:, None]).all()


@pytest.mark.parametrize(("kind", "value"), [(Kind(8), -128), (Kind(4), 7)], ids=["w8a8", "w4a8"])
def test_deep_sums_with_a_scale_per_channel_are_rounded_once(eager, kind, value):
    depth = 140_001
    case = filled(moe_case(Form(8, kind), Routed(2, 1, 1, depth, 1), weight_dtype=None), value, 0)
    y = eager.run(with_values(case, a=[[-128], [127]], scale_a=1)).outputs[0].values
    assert y.ravel().tolist() == [np.float32(depth * value * a) for a in (-128, 127)]


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2.0**110), ("bfloat16", 2.0**-100), ("float16", 2.0**-16)])
def test_float_rows_of_extreme_sizes(eager, dtype, size):
    case = moe_case(FORMS["w4a16"][0], dtype=dtype)
    check(eager, with_values(case, x=case.tensors["x"].values * size))


@one_form_of_each_width
def test_a_token_of_zeros_gives_zeros(eager, form):
    case = block_case(form, dtype="float16")
    x = case.tensors["x"].values * (np.arange(5) != 2)[:, None]
    assert not check(eager, with_values(case, x=x)).outputs[0].values[2].any()


@each_op
@one_form_of_each_width
def test_bits_equal_the_c_abis(eager_framework, make_case, form):
    c_abi = drivers.make(drivers.Key("c", "auto", eager_framework.device))
    case = make_case(form, Routed(60, 2, 3, 256, 160), "bfloat16")
    assert_same_bits(eager_framework.run(case), c_abi.run(case))


@settings(max_examples=40)
@given(data=st.data())
def test_random_calls(eager, data):
    dtypes, layouts = st.sampled_from(FLOATS), st.just("dense") | st.sampled_from(LAYOUTS)
    sizes = st.integers(1, 70) | st.builds(lambda n, d: 32 * n + d, st.integers(1, 9), st.integers(-1, 1))
    narrow = st.builds(Kind, st.just(4), st.sampled_from([0, 32, 64, 128]), st.booleans(), st.booleans(), dtypes)
    forms = st.builds(Form, st.sampled_from([8, 16]), narrow) | st.sampled_from(FORMS["w8a8"])
    problems = st.builds(Routed, st.integers(0, 24), st.integers(1, 3), st.integers(1, 4), sizes, sizes)
    arguments = data.draw(forms, label="form"), data.draw(problems, label="problem"), data.draw(dtypes, label="dtype")
    routing = data.draw(
        st.fixed_dictionaries({"id_dtype": st.sampled_from(["int32", "int64"]), "weight_dtype": dtypes})
    )
    if data.draw(st.booleans(), label="whole block"):
        case = block_case(*arguments, **routing)
    else:
        case = moe_case(*arguments, own_rows=data.draw(st.booleans(), label="own rows"), **routing)
    tensors = {name: array.laid_out(data.draw(layouts, label=name)) for name, array in case.tensors.items()}
    check(eager, case.with_tensors(**tensors))
