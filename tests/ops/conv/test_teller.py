"""The teller's rules for convolution, and the shape rule on extents that are not known yet."""

import pytest

from lightop import teller
from lightop._core import abi
from lightop._ops import OPS

POINTWISE = {"x_shape": (1, 14, 14, 32), "weight_shape": (64, 32, 1, 1), "data_format": "NHWC"}


def ask(**change):
    return teller.conv2d(**POINTWISE | {"dtype": "float32", "device": "cpu"} | change)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"x_shape": (None, -1, None, None)},
        {"x_shape": (1, 32, 14, 14), "data_format": "NCHW", "channels_last": True},
        {"weight_shape": (32, 1, 5, 5), "groups": 32, "stride": 2, "padding": "same", "act": "silu", "residual": True},
    ],
)
def test_it_accepts(change):
    assert ask(**change) == (True, True, "a fused kernel covers it")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"x_shape": (1, 32, 14, 14), "data_format": "NCHW"}, "channels innermost"),
        ({"dtype": "bfloat16"}, "float32 only"),
        ({"dtype": "float64"}, "got float64"),
        ({"device": "mps"}, "CPU and CUDA devices only"),
        ({"groups": 3}, "groups must divide the 32 input channels"),
        ({"weight_shape": (64, 32, 15, 1)}, "the padded height of x must be at least the kernel's 15, got 14"),
        ({"x_shape": (None, None, None, 32), "stride": 0}, "stride_h must be between"),
        ({"x_shape": (1 << 40, 1, 1, 32), "padding": 1000}, "impossible shape"),
        ({"act": "swish"}, "act must be one of"),
        ({"padding": (1, 2, 3)}, "padding must be"),
    ],
)
def test_it_declines_with_a_reason(change, reason):
    verdict = ask(**change)
    assert (verdict.supported, verdict.profitable) == (False, False)
    assert reason in verdict.reason


def test_it_says_what_runs_but_does_not_pay():
    assert ask(weight_shape=(32, 1, 19, 19), groups=32, padding="same")[:2] == (True, False)
    verdict = ask(x_shape=(1, 1, 1, 960), weight_shape=(240, 960, 1, 1))
    assert verdict == (True, False, "too few pixels to repay packing the weight on every call")
    assert ask(x_shape=(None, 1, 1, 960), weight_shape=(240, 960, 1, 1)).profitable


def test_few_pixels_pay_on_packed_weights():
    x, packed = (abi.TensorType(shape, "float32") for shape in [(1, 1, 1, 960), (15, 1, 1, 960, 16)])
    assert abi.tell(OPS["conv2d_packed"], [x, packed], {"channel_axis": -1, "out_channels": 240}, "cpu").profitable


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"dtype": "float32", "weight_shape": (32, 1, 5, 5), "groups": 32}, None),
        ({"dtype": "float32"}, "must be float16 or bfloat16"),
        ({"weight_shape": (60, 32, 1, 1)}, "multiples of 8"),
        ({"weight_shape": (64, 16, 1, 1), "groups": 2}, "must be depthwise"),
        ({"weight_shape": (None, 32, 1, 1)}, "not known"),
    ],
)
def test_the_rules_for_cuda_apply_only_if_it_was_built(change, reason):
    verdict = ask(**{"dtype": "float16", "device": "cuda"} | change)
    reason = reason if teller.layernorm([1], dtype="float16", device="cuda").supported else "LIGHTOP_CUDA_ARCHS"
    assert verdict.supported == (reason is None)
    assert (reason or "") in verdict.reason


@pytest.mark.parametrize(
    ("x_shape", "attrs", "want"),
    [
        ((None, None, 9, 8), {"channel_axis": -1, "stride_w": 2}, [-1, -1, 4, 16]),
        ((2, None, 9, None), {"stride_h": 2, "same": True}, [2, 16, 5, -1]),
        ((None, 8, None, None), {"stride_h": 2, "pad_top": 1}, [-1, 16, -1, -1]),
    ],
)
def test_unknown_extents_propagate_alone(x_shape, attrs, want):
    x, weight, packed = (abi.TensorType(shape, "float32") for shape in (x_shape, (16, 8, 3, 3), (4, 3, 3, 8, 5)))
    for op, second, extra in [("conv2d_bias_act", weight, {}), ("conv2d_packed", packed, {"out_channels": 16})]:
        (y,) = abi.infer(OPS[op], [x, second], attrs | extra)
        assert y.shape[: y.rank] == want
