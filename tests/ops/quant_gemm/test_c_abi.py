"""What only a caller of lightop.h can do with the quantised ops. The driver checks guard bytes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops.quant_gemm.cases import (
    FORMS,
    PRODUCTS,
    Form,
    Product,
    Routed,
    as_linear,
    block_case,
    dense_case,
    laid_out,
    moe_case,
    quantize_case,
    with_values,
)
from tests.ops.quant_gemm.weights import Kind
from tests.oracle.arrays import FLOATS, LAYOUTS, Array
from tests.oracle.comparison import assert_matches, assert_same_bits, check, expected

each_op = pytest.mark.parametrize("make_case", [moe_case, block_case], ids=["gemm", "block"])
one_form_of_each_width = pytest.mark.parametrize("form", [forms[0] for forms in FORMS.values()], ids=FORMS)


def one_of_each(dtype, routed, product):
    yield from (quantize_case(product[:2], dtype), dense_case(product, dtype))
    yield from (make_case(forms[0], routed, dtype) for forms in FORMS.values() for make_case in (moe_case, block_case))


def test_b_as_layers_store_it(c_abi):
    for problem in (*PRODUCTS[:4], Product(0, 8, 3), Product(3, 0, 8)):
        check(c_abi, as_linear(dense_case(problem)))
    for layout in LAYOUTS:
        check(c_abi, laid_out(as_linear(dense_case()), layout))


@pytest.mark.parametrize("dtype", FLOATS)
def test_misaligned_outputs(c_abi, dtype):
    for case in one_of_each(dtype, Routed(3, 2, 2, 64, 32), Product(3, 64, 32)):
        assert_matches(c_abi.run(case, misalign_outputs=True), expected(case, device=c_abi.device))


def test_negative_strides(c_abi):
    for case in one_of_each("float16", Routed(3, 2, 2, 144, 20), Product(3, 144, 20)):
        check(c_abi, laid_out(case, "reversed"))


@pytest.mark.cpu
def test_bits_do_not_depend_on_the_threads(c_abi):
    for routed, product in [
        (Routed(120, 2, 3, 300, 100), Product(250, 300, 100)),
        (Routed(1, 2, 3, 900, 300), Product(1, 900, 900)),
        (Routed(100, 2, 9, 900, 8), Product(200, 900, 8)),
    ]:
        for case in one_of_each("float32", routed, product):
            assert_same_bits(c_abi.run(case, parallel_for=backwards_on_three_threads), c_abi.run(case))


@each_op
@one_form_of_each_width
@pytest.mark.parametrize(
    ("dtype", "wrong"), [("int32", [3, -2, 2**31 - 1, -(2**31)]), ("int64", [2**32, 2**32 - 1, -(2**32), -(2**63)])]
)
def test_an_id_that_names_no_expert_gives_nan(c_abi, make_case, form, dtype, wrong):
    ids = np.array([[0, 2], *([1, each] for each in wrong), [-1, 1]])
    case = with_values(make_case(form, Routed(6, 2, 3, 48, 20), "bfloat16", id_dtype=dtype), topk_ids=ids)
    y = check(c_abi, case).outputs[0].values
    assert np.isnan(y[1:5] if make_case is block_case else y[1:5, 1]).all()


@each_op
@one_form_of_each_width
def test_no_experts(c_abi, make_case, form):
    case = make_case(form, Routed(2, 2, 0, 48, 20))
    check(c_abi, case)
    check(c_abi, with_values(case, topk_ids=[[-1, -1], [0, 0]]))


@one_form_of_each_width
def test_misaligned_packed_tensors_work_on_the_cpu_and_are_refused_on_a_gpu(c_abi, form):
    case = moe_case(form._replace(kind=form.kind._replace(shuffled=True)))
    packed = {name: a for name, a in case.options["experts"].lowered().items() if isinstance(a, Array)}
    for name, array in packed.items():
        misaligned = case.with_tensors(**{name: array.laid_out("misaligned")})
        if c_abi.device == "cpu" or name == "order":
            assert_matches(c_abi.run(misaligned), expected(case, device=c_abi.device), name)
        else:
            with pytest.raises(ValueError, match="packed experts must be aligned to 16 bytes"):
                c_abi.run(misaligned)


@pytest.mark.parametrize("bits", [8, 16])
def test_an_order_that_names_no_input_channel_is_padding(c_abi, bits):
    case = moe_case(Form(bits, Kind(4, 32, True, True)))
    weights = case.options["experts"]
    order = weights.lowered()["order"].values.copy()
    values, zeros = weights.values.copy(), np.take_along_axis(weights.zeros, weights.g_idx[:, None], 2)
    for expert, (position, wrong) in enumerate([(0, 160), (77, -2), (159, 2**31 - 1)]):
        column, order[expert, position] = order[expert, position], wrong
        values[expert, :, column] = zeros[expert, :, column]
    result = c_abi.run(case.with_tensors(order=Array(order, "int32")))
    assert_matches(result, expected(case.with_options(experts=replace(weights, values=values))))
