"""A bad call of a quantised op gets an error that names the op and the argument."""

import re

import numpy as np
import pytest

from tests.ops.quant_gemm.cases import FORMS, Form, Routed, block_case, dense_case, moe_case, quantize_case
from tests.ops.quant_gemm.weights import Kind
from tests.oracle.arrays import Array

WIDE, NARROW, FLOAT_ROWS = (FORMS[name][0] for name in ("w8a8", "w4a8", "w4a16"))
FLOAT_NAMES = "float32, float16 or bfloat16"


def assert_refused(driver, case, error, message):
    with pytest.raises(error, match=re.escape(f"lightop.{case.spec}: {message}")):
        driver.run(case)


@pytest.mark.parametrize(
    ("case", "name", "shape", "message"),
    [
        (quantize_case(), "x", (), "x must have shape [..., width], got []"),
        (dense_case(), "a", (2, 5, 48), "a must have shape [tokens, depth], got [2, 5, 48]"),
        (dense_case(), "b", (47, 24), "b must have shape [48, channels], got [47, 24]"),
        (dense_case(), "scale_a", (5,), "scale_a must broadcast to [5, 1], got [5]"),
        (dense_case(), "scale_b", (24, 1), "scale_b must broadcast to [1, 24], got [24, 1]"),
        (dense_case(), "bias", (1,), "bias must have shape [24], got [1]"),
        (moe_case(WIDE), "a", (5, 161), "a must have the experts' 160 input channels, got 161"),
        (moe_case(NARROW), "scale_a", (4, 1), "scale_a must broadcast to [5, 1], got [4, 1]"),
        (moe_case(NARROW), "topk_ids", (4, 2), "topk_ids must have shape [5, top_k], got [4, 2]"),
        (moe_case(NARROW), "topk_weights", (5, 1), "topk_weights must have shape [5, 2], got [5, 1]"),
        (moe_case(FLOAT_ROWS), "x", (5, 3, 160), "x must have one row for each token, or the 2 of top_k, got 3"),
        (moe_case(FLOAT_ROWS), "x", (5, 2, 1, 160), "x must have 2 or 3 axes, got 4"),
        (block_case(WIDE), "x", (5, 128), "x must have w1's 160 input channels, got 128"),
        (block_case(WIDE), "topk_ids", (5,), "topk_ids must have shape [5, top_k], got [5]"),
    ],
    ids=lambda value: str(getattr(value, "spec", value))[:20],
)
def test_wrong_shapes(eager, case, name, shape, message):
    wrong = Array(np.ones(shape), case.tensors[name].dtype)
    assert_refused(eager, case.with_tensors(**{name: wrong}), ValueError, message)


def test_wrong_dtypes(eager):
    for case in (quantize_case(), dense_case(), moe_case(WIDE), moe_case(FLOAT_ROWS), block_case(NARROW)):
        for name, array in case.tensors.items():
            allowed = {"int8": "int8", "int32": "int32 or int64"}.get(array.dtype, FLOAT_NAMES)
            for dtype in ("float64", "uint8"):
                wrong = case.with_tensors(**{name: Array(np.ones(array.shape), dtype)})
                assert_refused(eager, wrong, TypeError, f"{name} must be {allowed}, got {dtype}")


def test_a_wrong_out_dtype(eager):
    for case in (dense_case(), moe_case(NARROW)):
        message = f"out_dtype must be {FLOAT_NAMES}, got int32"
        assert_refused(eager, case.with_options(out_dtype="int32"), TypeError, message)


def test_experts_of_the_wrong_width(eager):
    for form, other, message in [(WIDE, NARROW, "8 bits, got 4"), (FLOAT_ROWS, WIDE, "4 bits, got 8")]:
        case = moe_case(form).with_options(experts=moe_case(other).options["experts"])
        assert_refused(eager, case, ValueError, f"experts must have {message}")


def test_a_block_whose_parts_do_not_fit(eager):
    case = block_case(WIDE)
    for options, message in [
        ({"activation_bits": 4}, "activation_bits must be 8 or 16, got 4"),
        ({"activation_bits": 16}, "activation_bits must be 8 for 8-bit weights, got 16"),
    ]:
        assert_refused(eager, case.with_options(**options), ValueError, message)
    for problem, message in [
        (Routed(5, 2, 3, 160, 25), "w1 must have 50 output channels, twice w2's input, got 48"),
        (Routed(5, 2, 3, 150, 24), "w2 must have 160 output channels, like w1's input, got 150"),
        (Routed(5, 2, 4, 160, 24), "w2_weight must have shape [3, 160, 128], got [4, 160, 128]"),
    ]:
        assert_refused(eager, case.with_options(w2=block_case(WIDE, problem).options["w2"]), ValueError, message)


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        (NARROW, {"pack_version": 2}, "pack_version must be 1 (a later one needs a newer lightop), got 2"),
        (NARROW, {"pack_version": 0}, "pack_version must be 1, got 0"),
        (NARROW, {"bits": 2}, "bits must be 4 or 8, got 2"),
        (NARROW, {"group_size": 16}, "group_size must be 32, 64, 128, or 0 for a scale per channel, got 16"),
        (NARROW, {"scale_dtype": 0}, f"scale_dtype must be the number of {FLOAT_NAMES}, got 0"),
        (NARROW, {"out_channels": 2**63 - 1}, "out_channels must be between 1 and 1073741824, got "),
        (NARROW, {"out_channels": 33}, "weight must have shape [experts, 48, 128], got [3, 32, 128]"),
        (NARROW, {"group_size": 32}, "scales must have shape [3, 2, 8, 48], got [3, 2, 2, 48]"),
        (NARROW, {"has_zero_points": False}, "scales must have shape [3, 2, 2, 32], got [3, 2, 2, 48]"),
        (WIDE, {"group_size": 128}, "group_size must be 0 for 8-bit weights, got 128"),
        (WIDE, {"has_zero_points": True}, "has_zero_points must be false for 8-bit weights"),
    ],
    ids=str,
)
def test_a_wrong_description_of_packed_experts(c_abi, form, options, message):
    assert_refused(c_abi, moe_case(form).with_options(**options), ValueError, message)


def test_packed_tensors_must_be_contiguous(c_abi):
    form = Form(16, Kind(4, 32, shuffled=True))
    for case, option, prefix in [(moe_case(form), "experts", ""), (block_case(form), "w2", "w2_")]:
        for name in ("weight", "scales", "order"):
            strided = {prefix + name: case.options[option].lowered()[name].laid_out("padded_rows")}
            message = "the tensors of packed experts must be contiguous"
            assert_refused(c_abi, case.with_tensors(**strided), ValueError, message)
