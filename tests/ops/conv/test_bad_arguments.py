"""A bad convolution gets the same error whether or not it would have been fused."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.ops.conv.cases import CONV
from tests.ops.conv.runs import check
from tests.oracle.arrays import Array

each_format = pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
RANGE = "must be between {} and 16777216, got {}"

BAD_OPTIONS = [
    ({"stride": 0}, "stride_h " + RANGE.format(1, 0)),
    ({"stride": (1, 2**62)}, "stride_w " + RANGE.format(1, 2**62)),
    ({"dilation": (-1, 1)}, "dilation_h " + RANGE.format(1, -1)),
    ({"dilation": 2**63 - 1}, "dilation_h " + RANGE.format(1, 2**63 - 1)),
    ({"padding": (0, 0, 0, -1)}, "pad_right " + RANGE.format(0, -1)),
    ({"padding": 2**62}, "pad_top " + RANGE.format(0, 2**62)),
    ({"groups": 0}, "groups must be at least 1, got 0"),
    ({"groups": 3}, "groups must divide the 8 input channels, got 3"),
    ({"groups": 2}, "weight must have 4 input channels, those of x over groups, got 8"),
    ({"dilation": (5, 1)}, "the padded height of x must be at least the kernel's 11, got 9"),
    ({"dilation": (1, 4)}, "the padded width of x must be at least the kernel's 9, got 8"),
    ({"act": "power", "act_param": float("inf")}, "act_param must be finite, got inf"),
    ({"act": "clipped_relu", "act_param": -1.0}, "act_param must be at least 0 for clipped_relu, got -1"),
]


def refused(driver, error, message):
    # torch.compile reports any failure of tracing as its own RuntimeError, quoting ours.
    quoted = driver.traced and driver.framework == "torch"
    return pytest.raises(
        (error, RuntimeError) if quoted else error, match=re.escape(f"lightop.conv2d_bias_act: {message}")
    )


@each_format
def test_wrong_options(driver, data_format):
    case = CONV.case(data_format=data_format)
    for options, message in BAD_OPTIONS[: 1 if driver.traced else None]:
        with refused(driver, ValueError, message):
            driver.run(case.with_options(**options))
    check(driver, case)


@each_format
def test_wrong_shapes(driver, data_format):
    case = CONV.case(data_format=data_format)
    whole = list(case.tensors["residual"].shape)
    wrong = [
        ("residual", (1, *whole[1:]), f"residual must have shape {whole}, got {[1, *whole[1:]]}"),
        ("residual", (24,), f"residual must have shape {whole}, got [24]"),
        *(("bias", shape, f"bias must have shape [24], got {list(shape)}") for shape in [(1,), (0,), (24, 1, 1)]),
        ("x", (7, 6, 8), "x must have shape ["),
        ("weight", (24, 8, 3), "weight must have shape ["),
        ("weight", (24, 8, 0, 3), "the kernel's height " + RANGE.format(1, 0)),
    ]
    for name, shape, message in wrong[: 1 if driver.traced else None]:
        with refused(driver, ValueError, message):
            driver.run(case.with_tensors(**{name: Array(np.ones(shape))}))


def test_groups_must_divide_the_output_channels(eager):
    case = CONV.case(without=CONV.optional).with_tensors(weight=Array(np.ones((3, 4, 3, 3))))
    with refused(eager, ValueError, "groups must divide the 3 output channels, got 2"):
        eager.run(case.with_options(groups=2))


def test_a_result_too_large_to_exist_is_refused(eager):
    case = CONV.case(without=CONV.optional).with_tensors(weight=Array(np.ones((64, 8, 3, 3))))
    with refused(eager, ValueError, "the result would have the impossible shape"):
        eager.run(case.with_options(padding=1 << 24))


@each_format
def test_wrong_dtypes(eager, data_format):
    case = CONV.case(data_format=data_format)
    for name, array in case.tensors.items():
        for dtype in ("float64", "int32"):
            with refused(eager, TypeError, f"{name} must be float32, float16 or bfloat16, got {dtype}"):
                eager.run(case.with_tensors(**{name: Array(np.ones(array.shape), dtype)}))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", None, TypeError, "a tensor, got NoneType"),
        ("weight", np.ones(3), TypeError, "a tensor, got ndarray"),
        ("bias", [1.0], TypeError, "a tensor, got list"),
        ("residual", 0.0, TypeError, "a tensor, got float"),
        ("stride", 1.0, TypeError, "an integer or a pair of integers, got float"),
        ("stride", (1, 1, 1), ValueError, "an integer or a pair of integers, got 3 values"),
        ("dilation", (1, "a"), TypeError, "an integer or a pair of integers, got str"),
        (
            "padding",
            "full",
            ValueError,
            "an integer, a pair, (top, bottom, left, right), 'same' or 'valid', got 'full'",
        ),
        ("padding", None, TypeError, "an integer, a pair"),
        ("groups", 1.5, TypeError, "an integer, got float"),
        ("act", "swish", ValueError, "one of identity, relu"),
        ("act_param", "a word", TypeError, "a number, got str"),
        ("data_format", "HWCN", ValueError, "one of NCHW, NHWC, got 'HWCN'"),
    ],
)
def test_wrong_python_values(eager_framework, name, value, error, message):
    case = CONV.case(act="leaky_relu")
    arguments = {n: eager_framework.tensor(array) for n, array in case.tensors.items()} | case.options
    with refused(eager_framework, error, f"{name} must be {message}"):
        eager_framework.api.conv2d_bias_act(**arguments | {name: value})


def test_an_integer_over_64_bits_is_refused(eager_framework):
    with refused(eager_framework, ValueError, "stride must fit in 64 bits"):
        eager_framework.run(CONV.case().with_options(stride=2**64 + 1))


def test_numbers_of_other_types_are_accepted(eager_framework):
    case = CONV.case(act="leaky_relu", act_param=2.0)
    unusual = {"stride": np.int64(1), "padding": [np.int32(1), 1], "groups": np.int64(1), "act_param": 2}
    got, want = (eager_framework.run(c).outputs[0] for c in (replace(case, options=case.options | unusual), case))
    np.testing.assert_array_equal(got.values, want.values)
