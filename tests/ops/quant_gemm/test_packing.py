"""pack_experts reads each checkpoint format exactly, and refuses what does not fit."""

import copy
import pickle
import re

import numpy as np
import pytest

from tests.ops.quant_gemm.checkpoints import Experts, on_device, read_back

FORMATS = ("plain", "gptq", "gptq_per_field", "gptq_v2", "awq", "compressed-tensors")
SHAPE = (3, 24, 256)
V1_ZEROS = np.array([0, 8, 7, 9, 0, 0, 8, 8])[:, None]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("ins", "group", "options", "scale_dtype"),
    [
        (256, None, {}, "float32"),
        (72, None, {"asymmetric": True}, "float16"),
        (256, 32, {"asymmetric": True}, "bfloat16"),
        (192, 64, {"asymmetric": True, "shuffled": True}, "float16"),
        (256, 128, {}, "bfloat16"),
        (200, 32, {"asymmetric": True}, "float32"),  # the last group is short
        (200, 64, {"shuffled": True}, "float32"),
        (512, 256, {"asymmetric": True, "shuffled": True}, "float16"),
        (904, 384, {}, "float16"),
    ],
)
def test_four_bits(eager_framework, format, ins, group, options, scale_dtype):
    experts = Experts.random((3, 24, ins), 4, group, **options)
    packed = experts.packed(eager_framework, format, scale_dtype)
    assert (packed.num_experts, packed.out_features, packed.in_features, packed.bits) == (3, 24, ins, 4)
    assert f"scale_dtype={scale_dtype}" in repr(packed)
    np.testing.assert_array_equal(read_back(eager_framework, packed), experts.dequantized())


@pytest.mark.parametrize("format", [name for name in FORMATS if name != "awq"])
def test_eight_bits(eager_framework, format):
    experts = Experts.random((2, 20, 132), 8)
    packed = experts.packed(eager_framework, format, "float16")
    np.testing.assert_array_equal(read_back(eager_framework, packed), experts.dequantized())


@pytest.mark.parametrize(
    ("format", "weight", "zero_point", "expected"),
    [
        ("gptq_v2", np.full((1, 8), 0x76543210), 0x0000000F, np.arange(8) - np.array([[15]] + [[0]] * 7)),
        ("gptq", np.full((1, 8), 0x76543210), 0x88009780 - 0x11111111, np.arange(8) - V1_ZEROS),
        ("gptq_per_field", np.full((1, 8), 0x76543210), 0x77FF867F, np.arange(8) - V1_ZEROS),
        ("awq", np.full((8, 1), 0x75316420), 0x00010000, np.tile([[0], [0], [2], [3], [4], [5], [6], [7]], 8)),
    ],
)
def test_words_written_out(eager_framework, format, weight, zero_point, expected):
    tensors = {
        "weight": np.int32([weight]),
        "scale": np.ones((1, 1, 8), np.float32),
        "zero_point": np.int32([[[zero_point]]]),
    }
    tensors = {name: on_device(eager_framework, array) for name, array in tensors.items()}
    packed = eager_framework.api.pack_experts(**tensors, bits=4, format=format)
    np.testing.assert_array_equal(read_back(eager_framework, packed)[0], expected)


def test_what_changes_nothing_is_dropped(eager_framework):
    experts = Experts.random(SHAPE, 4, 64)
    unset = np.full_like(experts.g_idx, -1)
    for packed in (experts.packed(eager_framework, "gptq"), experts.packed(eager_framework, FORMATS[-1], g_idx=unset)):
        assert "group_size=64, scale_dtype=float32, has_zero_points=False, has_g_idx=False" in repr(packed)


def test_only_some_experts_may_be_reordered_or_asymmetric(eager_framework):
    experts = Experts.random(SHAPE, 4, 64, asymmetric=True, shuffled=True)
    experts.zeros[:2], experts.g_idx[:2] = 0, np.arange(256) // 64
    np.testing.assert_array_equal(read_back(eager_framework, experts.packed(eager_framework)), experts.dequantized())


def test_group_size_settles_what_the_shapes_leave_open(eager_framework):
    experts = Experts.random((2, 5, 96), 4, 64)
    with pytest.raises(ValueError, match=r"state group_size if the last is shorter\), got 2 groups over 96 input"):
        experts.packed(eager_framework)
    packed = experts.packed(eager_framework, group_size=64)
    np.testing.assert_array_equal(read_back(eager_framework, packed), experts.dequantized())


@pytest.mark.parametrize("format", ["plain", "awq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("ins", "group", "sizes"),
    [(3584, 1024, "896, 1024 or 1152"), (3584, 896, "896, 1024 or 1152"), (512, 384, "256 or 384")],
)
def test_a_group_size_is_never_guessed(eager_framework, format, ins, group, sizes):
    experts = Experts.random((1, 8, ins), 4, group)
    with pytest.raises(ValueError, match=f"group_size must be given, because .* may be of {sizes}"):
        experts.packed(eager_framework, format)
    x = np.random.default_rng(0).integers(-2, 3, (1, ins)).astype(np.float32)
    x_and_ids = on_device(eager_framework, x), on_device(eager_framework, np.zeros((1, 1), np.int32))
    packed = experts.packed(eager_framework, format, group_size=group)
    y = eager_framework.api.moe_gemm_w4a16(x_and_ids[0], packed, x_and_ids[1])
    np.testing.assert_array_equal(eager_framework.to_numpy(y)[0], x @ experts.dequantized()[0].T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("true", "label"), [("gptq_v2", "gptq"), ("gptq_v2", "gptq_per_field"), ("gptq", "gptq_v2")])
def test_a_symmetric_checkpoint_with_the_other_gptq_versions_label_is_refused(eager_framework, bits, true, label):
    experts = Experts.random(SHAPE, bits)
    with pytest.raises(ValueError, match=f"Pass format='{true}' in place of '{label}'"):
        experts.packed(eager_framework, label, **experts.stored(true))


def with_last(shape, dtype, usual, last):
    array = np.full(shape, usual, dtype)
    array.flat[-1] = last
    return array


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 3}, ValueError, "bits must be 4 or 8, got 3"),
        ({"bits": "4"}, TypeError, "bits must be an integer, got str"),
        ({"bits": 8}, ValueError, "8-bit weights must have one scale per channel, got groups of 64"),
        ({"bits": 8, "format": "awq"}, ValueError, "bits must be 4 in the awq format, got 8"),
        ({"weight": [1]}, TypeError, "weight must be a tensor, got list"),
        ({"weight": np.zeros(SHAPE, np.float32)}, TypeError, "weight must be int8 in the plain format, got float32"),
        ({"weight": np.zeros(SHAPE[1:], np.int8)}, ValueError, "weight must have 3 axes, the experts first"),
        ({"weight": np.zeros((3, 0, 256), np.int8)}, ValueError, "and not be empty, got [3, 0, 256]"),
        (
            {"weight": with_last(SHAPE, np.int8, 0, 8)},
            ValueError,
            "weight must hold values from -8 to 7, got 8 in expert 2",
        ),
        ({"weight": with_last(SHAPE, np.int8, 0, -9)}, ValueError, "from -8 to 7, got -9 in expert 2"),
        ({"scale": np.ones((3, 24), np.float32)}, ValueError, "scale must have shape [3, 24, groups] beside"),
        ({"scale": np.ones((2, 24, 4), np.float32)}, ValueError, "scale must have shape [3, 24, 4] beside"),
        ({"scale": np.ones((3, 24, 16), np.float32)}, ValueError, "groups of 32, 64 or a multiple of 128"),
        ({"scale_dtype": "float64"}, TypeError, "scale must be float32, float16 or bfloat16 in the plain format"),
        (
            {"scale": with_last((3, 24, 4), np.float32, 1, np.inf)},
            ValueError,
            "scale must be finite, got inf in expert 2",
        ),
        (
            {"scale": with_last((3, 24, 4), np.float32, 1, np.nan)},
            ValueError,
            "scale must be finite, got nan in expert 2",
        ),
        ({"zero_point": np.zeros((3, 24, 1), np.int8)}, ValueError, "zero_point must have shape [3, 24, 4] beside"),
        ({"zero_point": np.zeros((3, 24, 4), np.float32)}, TypeError, "zero_point must be int8, int16, int32 or int64"),
        (
            {"zero_point": with_last((3, 24, 4), np.int32, 0, 256)},
            ValueError,
            "zero_point must hold values from -8 to 8",
        ),
        ({"format": "gptq", "zero_point": None}, ValueError, "zero_point must be given in the gptq format, got None"),
        ({"format": "awq", "zero_point": None}, ValueError, "zero_point must be given in the awq format, got None"),
        ({"format": "gguf"}, ValueError, "format must be one of plain, gptq, gptq_v2, awq, compressed-tensors"),
        ({"g_idx": np.zeros(256, np.int32)}, ValueError, "g_idx must have shape [3, 256] beside"),
        ({"g_idx": np.full((3, 256), -1)}, ValueError, "g_idx must hold values from 0 to 3, got -1"),
        ({"g_idx": np.zeros((3, 256), np.int32)}, ValueError, "got 4 groups over 256 input channels, the first of 256"),
        ({"g_idx": np.tile(np.repeat([0, 1, 1, 3], 64), (3, 1))}, ValueError, "must give group 1 64 channels, got 128"),
        ({"group_size": 48}, ValueError, "group_size must be 32, 64 or a multiple of 128, or -1 for one group, got 48"),
        ({"group_size": 32}, ValueError, "scale must have 8 groups for 256 input channels and group_size=32, got 4"),
    ],
)
def test_refusals(eager_framework, options, error, message):
    with pytest.raises(error, match=rf"lightop\.pack_experts: .*{re.escape(message)}"):
        Experts.random(SHAPE, 4, 64).packed(eager_framework, **options)


def test_eight_bit_zero_points_are_refused(eager_framework):
    with pytest.raises(ValueError, match="8-bit weights must be symmetric, got zero points"):
        Experts.random(SHAPE, 8, asymmetric=True).packed(eager_framework, "gptq")


def test_copies_and_moves(eager_framework):
    experts = Experts.random(SHAPE, 4, 64, asymmetric=True, shuffled=True)
    packed = experts.packed(eager_framework)
    pickled = pickle.dumps(packed)
    assert not re.search(rb"lightop[\w.]*\._", pickled), "a pickle must name nothing private"
    for other in (copy.deepcopy(packed), pickle.loads(pickled), packed.to("cpu").to(packed.device)):
        np.testing.assert_array_equal(read_back(eager_framework, other), experts.dequantized())
    with pytest.raises(TypeError, match="device must be a device"):
        packed.to(eager_framework.library.float32)
    with pytest.raises(TypeError, match="use pack_experts"):
        eager_framework.api.ExpertWeights()
