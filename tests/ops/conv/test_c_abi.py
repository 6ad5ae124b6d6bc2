"""The convolution's packed forms, and what else only a caller of lightop.h can do. The driver checks guard bytes."""

import numpy as np
import pytest

from lightop._tools.tune.convolution import on_trial
from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops.conv.cases import CONV, DENSE, DEPTHWISE, Problem, depthwise, packing, with_packed_weight
from tests.oracle.arrays import FLOATS, LAYOUTS, Array
from tests.oracle.comparison import assert_matches, assert_same_bits, check, expected

KINDS = (DENSE, DEPTHWISE, Problem(1, 5, 8, 32, 3, 1, 1, 1, 2), Problem(2, 4, 12, 60, 1, 1, 0, 1, 3))


def fused_dtypes(driver):
    return ["float32"] if driver.device == "cpu" else FLOATS


@pytest.mark.parametrize("lanes", [1, 5, 16])
def test_packing(c_abi, lanes):
    for problem in (*KINDS, Problem(1, 3, 0, 8), Problem(1, 3, 8, 0)):
        for dtype, out_dtype in [("float32", None), ("float32", "bfloat16"), ("float16", "float32")]:
            check(c_abi, packing(CONV.case(problem, dtype), lanes, out_dtype=out_dtype))
    case = packing(CONV.case(), lanes)
    for layout in LAYOUTS:
        check(c_abi, case.with_tensors(weight=case.tensors["weight"].laid_out(layout)))


@pytest.mark.parametrize("lanes", [1, 5, 16])
def test_packed_weights_give_the_bits_of_plain_ones(c_abi, lanes):
    for problem in (*KINDS, depthwise(1, 6, 19, 5, 2, 2), *CONV.empty_shapes[2:4]):
        for dtype in fused_dtypes(c_abi):
            case = CONV.case(problem, dtype)
            assert_same_bits(check(c_abi, with_packed_weight(case, lanes)), c_abi.run(case))


@pytest.mark.parametrize("lanes", [1, 16])
def test_packed_weights_of_any_layout_and_dtype(c_abi, lanes):
    for problem in (DENSE, DEPTHWISE):
        case = with_packed_weight(CONV.case(problem, fused_dtypes(c_abi)[-1]), lanes)
        for layout in ("transposed", "every_other", "misaligned"):
            check(c_abi, case.with_tensors(packed=case.tensors["packed"].laid_out(layout)))
        check(c_abi, with_packed_weight(CONV.case(problem, dtypes={"weight": "float16"}), lanes))
        check(c_abi, with_packed_weight(CONV.case(problem, data_format="NCHW"), lanes))


def test_a_scale_and_shift_after_the_activation(c_abi):
    for problem in (*KINDS, Problem(1, 4, 40, 2, 3)):
        for act in ("hardswish", "silu"):
            case = with_packed_weight(CONV.case(problem, fused_dtypes(c_abi)[-1], act=act), 16)
            check(c_abi, case.with_options(out_scale=-1.5, out_shift=0.25))


@pytest.mark.cpu
def test_a_deep_pointwise_layer_goes_in_slices(c_abi):
    for act in ("hardswish", "silu"):
        case = with_packed_weight(CONV.case(Problem(1, (1, 23), 6203, 70), act=act), 16)
        case = case.with_options(out_scale=-1.5, out_shift=0.25)
        sliced = check(c_abi, case)
        with on_trial("pixel_major"):
            assert_same_bits(c_abi.run(case), sliced)


def test_misaligned_outputs(c_abi):
    for problem in KINDS:
        for dtype in fused_dtypes(c_abi):
            case = CONV.case(problem, dtype)
            assert_matches(c_abi.run(case, misalign_outputs=True), expected(case))


def test_negative_and_zero_strides(c_abi):
    for problem in KINDS:
        case = CONV.case(problem, fused_dtypes(c_abi)[-1])
        check(c_abi, case.with_tensors(**{name: array.laid_out("reversed") for name, array in case.tensors.items()}))
        halves = {n: Array(np.full(array.shape, 0.5), array.dtype, "broadcast") for n, array in case.tensors.items()}
        check(c_abi, case.with_tensors(**halves))


@pytest.mark.parametrize("layout", [*LAYOUTS[1:], "reversed"])
def test_strides_in_the_baseline(c_abi, layout):
    """No other tactic takes NCHW."""
    case = CONV.case(DENSE, data_format="NCHW")
    check(c_abi, case.with_tensors(**{name: array.laid_out(layout) for name, array in case.tensors.items()}))


def test_the_largest_strides_pads_and_dilations(c_abi):
    most = 1 << 24
    for channels in (Problem(1, 3, 8, 8), depthwise(1, 3, 8)):
        for geometry in [{"stride": most}, {"stride": most, "padding": most}, {"dilation": most, "padding": most}]:
            check(c_abi, CONV.case(channels._replace(kernel=3, **geometry), fused_dtypes(c_abi)[-1]))


@pytest.mark.cpu
def test_a_weight_that_is_not_finite_reaches_the_borders(c_abi):
    """As in the formula, where it multiplies the padding's zeros."""
    for problem in KINDS[:3]:
        case = CONV.case(problem)
        values = case.tensors["weight"].values.copy()
        values[1, 0, 0, 0], values[-1, -1, -1, -1] = np.nan, np.inf
        check(c_abi, case.with_tensors(weight=Array(values)))


@pytest.mark.cpu
def test_bits_do_not_depend_on_the_threads(c_abi):
    problems = Problem(2, 30, 40, 24, 3, 1, 1), Problem(3, 13, 300, 200), Problem(1, 1, 900, 200)
    for problem in (*problems, depthwise(2, 30, 58, 3, 1, 1), depthwise(1, 30, 40, 4)):
        case = CONV.case(problem, act="silu")
        assert_same_bits(c_abi.run(case, parallel_for=backwards_on_three_threads), c_abi.run(case))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pack_version": 2}, r"pack_version must be 1 \(a later one needs a newer lightop\), got 2"),
        ({"pack_version": 0}, "pack_version must be 1, got 0"),
        ({"out_channels": 33}, "packed must have 3 panels for 33 out_channels, got 2"),
        ({"out_channels": 25}, r"bias must have shape \[25\], got \[24\]"),
        ({"out_channels": -1}, "out_channels must be between 0 and .*, got -1"),
        ({"out_channels": 2**63 - 1}, "out_channels must be between 0 and "),
    ],
)
def test_a_wrong_description_of_packed_weights_is_refused(c_abi, options, message):
    with pytest.raises(ValueError, match=rf"lightop\.conv2d_packed: {message}"):
        c_abi.run(with_packed_weight(CONV.case(), 16).with_options(**options))


def test_panels_need_lanes(c_abi):
    case = with_packed_weight(CONV.case(), 16)
    with pytest.raises(ValueError, match="packed must have at least 1 lane, got 0"):
        c_abi.run(case.with_tensors(packed=Array(np.ones((2, 3, 3, 8, 0)))))
    for lanes in (0, -1, 2**62):
        with pytest.raises(ValueError, match=f"lanes must be between 1 and 16777216, got {lanes}"):
            c_abi.run(packing(CONV.case(), lanes))
