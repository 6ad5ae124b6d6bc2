"""w4a16 with so few rows or slots that a GPU streams the weights, without a gather or a sort."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.ops.quant_gemm.cases import FORMS, Product, Routed, block_case, laid_out, linear_case, moe_case, with_values
from tests.oracle.comparison import assert_same_bits, check

each_form = pytest.mark.parametrize("form", FORMS["w4a16"], ids=str)
DTYPES = ("float16", "bfloat16")


@each_form
def test_a_linear_layer(c_abi, form):
    """One step; a short last one; several laps of each warp's ring."""
    problems = Product(1, 128, 7), Product(4, 300, 150), Product(3, 4744, 24), Product(2, 1024, 40)
    for problem, dtype in zip(problems, itertools.cycle(DTYPES)):
        check(c_abi, replace(linear_case(form, problem, dtype), wanted=()))


@pytest.mark.parametrize("layout", ["misaligned", "every_other", "leading_swapped", "reversed"])
def test_any_strides_give_the_same_bits(c_abi, layout):
    case = replace(linear_case(FORMS["w4a16"][0], Product(4, 400, 20), "bfloat16", leading=(2, 2)), wanted=())
    assert_same_bits(c_abi.run(laid_out(case, layout)), c_abi.run(case))


@each_form
@pytest.mark.parametrize("make_case", [moe_case, block_case], ids=["gemm", "block"])
def test_experts(c_abi, make_case, form):
    for problem, dtype in zip((Routed(1, 3, 4, 1160, 48), Routed(3, 2, 24, 136, 144)), DTYPES, strict=True):
        check(c_abi, make_case(form, problem, dtype))


def test_a_row_for_each_slot(c_abi):
    check(c_abi, moe_case(FORMS["w4a16"][0], Routed(2, 2, 16, 200, 21), "float16", own_rows=True))


@pytest.mark.parametrize("make_case", [moe_case, block_case], ids=["gemm", "block"])
def test_slots_without_an_expert(gpu_c_abi, make_case):
    case = make_case(FORMS["w4a16"][0], Routed(2, 2, 16, 128, 32), "bfloat16")
    check(gpu_c_abi, with_values(case, topk_ids=np.array([[-1, 5], [16, 5]])))
