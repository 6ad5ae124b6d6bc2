"""The norms and gated activations that quantise, FP8 rows, and the product of quantised rows, against the oracle."""

import itertools

import numpy as np
import pytest

from lightop._ops.elementwise.activation import MlpAct
from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops.quant_gemm.cases import (
    FORMS,
    Product,
    laid_out,
    linear_case,
    packed_gemm_case,
    quantize_case,
    with_values,
)
from tests.ops.quant_gemm.fused_cases import KINDS, float_case, fused_case
from tests.oracle.arrays import FLOATS, FP8, FP8_MAGNITUDES, LAYOUTS, Array
from tests.oracle.comparison import Result, assert_same_bits, check

# The GPU has runs of 16, and up to 256 threads to a row. The CPU has tiles of 1,024 and 8,192.
SHAPES = ((3, 5, 40), (4, 1), (7, 3), (33,), (3, 255), (3, 1040), (2, 4096), (2, 8209))
each_kind = pytest.mark.parametrize("kind", KINDS)
one_kind_of_each_kernel = pytest.mark.parametrize("kind", ["layer_add", "halves"])
each_scheme = pytest.mark.parametrize("scheme", ["w8a8", "w4a8", "fp8"])


def code_dtypes(driver):
    return ("int8",) if driver.framework == "oneflow" else ("int8", FP8)


def in_turn(driver, items):
    """Each item, with a float dtype and a dtype of codes."""
    return zip(items, itertools.cycle(FLOATS), itertools.cycle(code_dtypes(driver)[::-1]))


@each_kind
@pytest.mark.unsampled
def test_shapes(driver, kind):
    for shape, floats, dtype in in_turn(driver, SHAPES[:1] if driver.traced else SHAPES):
        check(driver, fused_case(kind, shape, floats, dtype=dtype))


@one_kind_of_each_kernel
def test_rows_too_wide_for_shared_memory(c_abi, kind):
    check(c_abi, fused_case(kind, (2, 30_001)))


@pytest.mark.full
def test_blocks_take_several_rows_that_are_too_wide_for_shared_memory(c_abi):
    check(c_abi, fused_case("layer_add", (21, 30_001)))


@one_kind_of_each_kernel
def test_empty_tensors(eager, kind):
    for shape in (0, 16), (3, 0), (2, 0, 5):
        check(eager, fused_case(kind, shape))


@one_kind_of_each_kernel
def test_strides_and_alignment(eager, kind):
    for layout, floats, dtype in in_turn(eager, LAYOUTS):
        check(eager, laid_out(fused_case(kind, (2, 3, 48), floats, dtype=dtype), layout))


@one_kind_of_each_kernel
def test_negative_strides_and_misaligned_outputs(c_abi, kind):
    check(c_abi, laid_out(fused_case(kind, (3, 64), "float16"), "reversed"), misalign_outputs=True)


def test_mixed_dtypes_and_absent_parameters(eager):
    for case in (
        fused_case("rms_add", floats="bfloat16", dtypes={"residual": "float32"}),
        fused_case("layer_add", dtypes={"residual": "float16", "bias": "bfloat16"}),
        fused_case("layer", float_dtype="bfloat16", without=("weight",)),
        fused_case("rms_add", floats="float16", float_dtype="float32", without=("weight",)),
        fused_case("swiglu", floats="bfloat16", dtypes={"up": "float32"}, float_dtype="float16"),
        fused_case("halves", without=("bias",), gate_last=False),
    ):
        check(eager, case)


def test_every_activation(c_abi):
    for act in MlpAct.__members__:
        parameter = {"act_param": 2.0} if act in ("leaky_relu", "elu", "softcap") else {}
        check(c_abi, fused_case("swiglu", (2, 21), act=act, **parameter))


@pytest.mark.parametrize("kind", ["rms", "layer", "swiglu"])
def test_rows_of_zeros_and_rows_that_are_not_finite(c_abi, kind):
    for dtype in code_dtypes(c_abi):
        case = fused_case(kind, (5, 37), without=("bias",), dtype=dtype)
        rows = case.tensors[case.main].values.copy()
        rows[0], rows[1, -1], rows[3, 0] = 0, np.nan, np.inf
        codes, scale = (each.values for each in check(c_abi, with_values(case, **{case.main: rows})).outputs)
        assert scale[0] == 0
        assert np.isnan(scale[:, 0]).tolist() == [False, True, False, True, False]
        assert not codes[[0, 1, 3]].any()


def test_a_result_that_overflows_its_float_dtype_gets_a_nan_scale(c_abi):
    case = with_values(fused_case("swiglu", (1, 20), "float16"), gate=300, up=300)
    assert np.isnan(c_abi.run(case).outputs[1].values).all()
    check(c_abi, case.with_options(float_dtype="float32"))


def test_a_large_mean_does_not_cancel(c_abi):
    case = fused_case("layer", (3, 1000))
    check(c_abi, with_values(case, x=case.tensors["x"].values + 4096))


@pytest.mark.cpu
@each_kind
def test_the_cpu_gives_the_bits_of_the_two_ops_on_any_threads(c_abi, kind):
    for shape, floats, dtype in in_turn(c_abi, [(20, 100), (70, 1031), (3, 8209)]):
        case = fused_case(kind, shape, floats, dtype=dtype)
        y, *total = c_abi.run(float_case(case)).outputs
        apart = c_abi.run(quantize_case().with_tensors(x=y).with_options(dtype=dtype)).outputs
        assert_same_bits(c_abi.run(case, parallel_for=backwards_on_three_threads), Result([*apart, *total], {}))


def test_fp8_has_every_code_and_ties_go_to_even(c_abi):
    ties = (FP8_MAGNITUDES[1:] + FP8_MAGNITUDES[:-1]) / 2
    row = np.concatenate([FP8_MAGNITUDES, ties, np.nextafter(np.float32(ties), 0), np.nextafter(np.float32(ties), 999)])
    rows = np.outer([1, -1, 0, 2.0**-100, 2.0**-140, np.nan], row)
    codes = check(c_abi, quantize_case().with_tensors(x=Array.of(rows)).with_options(dtype=FP8)).outputs[0].values
    np.testing.assert_array_equal(np.unique(codes[0]), FP8_MAGNITUDES)


@each_scheme
@pytest.mark.unsampled
def test_the_product_of_quantised_rows(driver, scheme):
    """A GPU takes whole steps of 128 where they lie, unless the weights have an order."""
    if scheme == "fp8" and FP8 not in code_dtypes(driver):
        pytest.skip("OneFlow has no FP8 tensors")
    problems = Product(6, 256, 24), Product(6, 128, 17), Product(6, 130, 9), Product(0, 128, 9)
    for problem, form, dtype in zip(problems, itertools.cycle(FORMS[scheme]), itertools.cycle(FLOATS)):
        check(driver, packed_gemm_case(form, problem, dtype, leading=(2, problem.tokens // 2)))
        if driver.traced:
            break


@each_scheme
def test_the_product_of_several_bands_of_quantised_rows(c_abi, scheme):
    check(c_abi, packed_gemm_case(FORMS[scheme][0], Product(150, 128, 20)))


@each_scheme
def test_the_product_takes_any_strides_and_gives_the_bits_of_float_rows(c_abi, scheme):
    call = FORMS[scheme][0], Product(6, 256, 20), "bfloat16", None, (2, 3)
    wanted = Result(c_abi.run(linear_case(*call)).outputs, {})
    for layout in ("dense", "misaligned", "every_other", "leading_swapped", "reversed"):
        assert_same_bits(c_abi.run(laid_out(packed_gemm_case(*call), layout)), wanted)


def test_bad_arguments(eager_framework):
    api, library = eager_framework.api, eager_framework.library
    x = eager_framework.tensor(Array(np.ones((2, 6))))
    rows = api.quantize_per_token(x)
    int8, fp8 = (
        linear_case(FORMS[s][0], Product(1, 6, 4)).options["weight"].packed_by(eager_framework) for s in ("w8a8", "fp8")
    )
    out = {"out_dtype": library.float32}
    for error, message, call in (
        (TypeError, "dtype must be int8 or float8_e4m3fn", lambda: api.rmsnorm_quantize(x, dtype=library.float16)),
        (ValueError, "residual must have shape", lambda: api.layernorm_quantize(x, residual=x[:1])),
        (ValueError, "eps must be finite", lambda: api.rmsnorm_quantize(x, eps=-1.0)),
        (ValueError, "up must have shape", lambda: api.glu_quantize(x, x[:1], act="silu")),
        (ValueError, "must have an even extent", lambda: api.bias_glu_quantize(x[:, :5], act="silu")),
        (TypeError, "a must be int8, got float32", lambda: api.quantized_gemm(x, rows[1], int8, **out)),
        (TypeError, "a must be float8_e4m3fn, got int8", lambda: api.quantized_gemm(*rows, fp8, **out)),
        (ValueError, "scale_a must have shape", lambda: api.quantized_gemm(rows[0], x, int8, **out)),
    ):
        with pytest.raises(error, match=message):
            call()
