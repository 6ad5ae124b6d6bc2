"""What is particular to attention, against the oracle. Shapes are (B, H, Sq, Sk, D)."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.ops.attention.cases import LAYOUTS, case
from tests.oracle import philox
from tests.oracle.arrays import FLOATS, LARGEST, Array
from tests.oracle.comparison import assert_same_bits, check

HALVES = ("bfloat16", "float16")
EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}
SMALL = (2, 2, 19, 24, 32)
# Every way to broadcast to [B, H, Sq, Sk].
BROADCASTS = [*map("".join, itertools.product("B1", "H1", "Q1", "K1")), "HQK", "QK", "K", ""]


@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_grouped_heads(driver, kv_heads):
    layout = LAYOUTS[kv_heads - 1]
    check(driver, case((2, 6, 13, 18, 32), HALVES[kv_heads % 2], kv_heads=kv_heads, layout=layout, **EVERYTHING))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 150), (150, 1), (17, 65), (64, 64), (131, 70), (70, 137)], ids=str)
def test_lengths(eager, lengths, causal):
    check(eager, case((1, 2, *lengths, 32), HALVES[causal], causal=causal, **EVERYTHING))


@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"bias": "1HQK", "p": 0.2}, {"relative": True, "mask": "B11K", "p": 0.2}],
    ids=["plain", "causal", "dense bias", "relative bias"],
)
@pytest.mark.parametrize("lengths", [(136, 256), (259, 141)], ids=str)
def test_several_tiles(eager, lengths, options):
    check(eager, case((1, 1, *lengths, 32), **options))


def test_several_tiles_of_samples_that_share_their_biases(eager):
    check(eager, case((2, 2, 130, 72, 64), "float16", kv_heads=1, **EVERYTHING))


@pytest.mark.parametrize("depth", [32, 64, 128, 1, 8, 33, 40, 80, 127, 136])
def test_head_sizes(eager, depth):
    for dtype in HALVES if depth % 32 == 0 else [FLOATS[depth % 3], "bfloat16"]:
        check(eager, case((1, 2, 20, 69 if depth % 32 == 0 else 21, depth), dtype, **EVERYTHING))


@pytest.mark.parametrize("axes", BROADCASTS, ids=repr)
def test_a_bias_and_a_mask_broadcast(eager, axes):
    check(eager, case((2, 3, 9, 11, 32), bias=axes, bias_dtype="float32"))
    check(eager, case((2, 3, 9, 16, 32), "float16", mask=axes, bias=axes, layout="SBHD"))


@pytest.mark.parametrize("axes", ["B11K", "11QK"])
def test_a_bias_that_is_shared_across_tiles(eager, axes):
    check(eager, case((2, 2, 70, 67, 32), bias=axes, bias_dtype="float32", causal=True))


@pytest.mark.cpu
@pytest.mark.parametrize("axes", ["BHQK", "1HQK", "B11K"])
@pytest.mark.parametrize("keys", [49, 64, 65])
def test_a_bias_of_one_tile_of_keys(eager, axes, keys):
    """Up to 64 keys its gradient is summed from kept rows. The first tile of queries is hidden, and keeps none."""
    check(eager, case((2, 4, 150, keys, 8), "float32", kv_heads=2, bias=axes, causal=True, p=0.2))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lowest", ["finite", "infinite"])
def test_a_bias_that_stands_for_a_mask(eager, dtype, lowest):
    """As in Hugging Face's models. A row of finite ones is uniform, and a row of infinite ones is zeros."""
    call = case((1, 2, 6, 140, 32), "float16" if dtype == "float16" else "bfloat16", bias="BHQK", bias_dtype=dtype)
    bias, value = call.tensors["bias"].values.copy(), -LARGEST[dtype] if lowest == "finite" else -np.inf
    bias[:, :, 0, 100:] = bias[:, :, 1, :135] = bias[:, :, 2, ::2] = bias[:, :, 3] = value
    check(eager, call.with_tensors(bias=Array(bias, dtype)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_query_that_sees_no_key_gives_zeros(eager, dtype):
    call = case((2, 1, 9, 140, 32), dtype, layout="BHSD", **EVERYTHING | {"mask": "B1QK"})
    hidden = call.tensors["masked_out"].values.copy()
    hidden[0, :, 2] = hidden[0, :, 3, :130] = hidden[1] = 1
    result = check(eager, call.with_tensors(masked_out=Array(hidden, "bool")))
    for array in (result.outputs[0], result.grads["q"]):
        assert not array.values[0, :, 2].any()
    for array in (result.outputs[0], *map(result.grads.get, "qkv")):
        assert not array.values[1].any()


def test_a_hidden_key_does_not_leak_into_very_low_logits(eager):
    call = case((1, 1, 1, 2, 32), "float16", layout="BHSD")
    call = call.with_tensors(bias=Array(np.array([-20000.0, 0])), masked_out=Array(np.array([0.0, 1]), "bool"))
    assert (check(eager, call).outputs[0].values == call.tensors["v"].values[:, :, :1]).all()


def test_logits_beyond_the_range_of_float16(eager):
    call = case(SMALL, "float16", scale=1.0)
    large = {name: Array(call.tensors[name].values * 128, "float16") for name in "qk"}
    assert np.isfinite(check(eager, replace(call.with_tensors(**large), wanted=("v",))).outputs[0].values).all()


def test_a_nan_stays_in_its_query(eager):
    call = case(SMALL, layout="BHSD")
    q = call.tensors["q"].values.copy()
    q[1, 0, 4, 7] = np.nan
    assert np.isnan(check(eager, call.with_tensors(q=Array(q, "bfloat16"))).outputs[0].values).sum() == SMALL[-1]


@pytest.mark.parametrize("keys", [64, 61, 58, 36])
def test_the_dropout_mask_is_the_softmaxs(eager, keys):
    """With equal logits and v the identity, the result is the mask."""
    call = case((2, 3, 20, keys, 64), layout="BHSD", p=0.5, scale=0.0)
    y = check(eager, call.with_tensors(v=Array(np.tile(np.eye(keys, 64), (2, 3, 1, 1)), "bfloat16"))).outputs[0]
    assert ((y.values[..., :keys] != 0) == philox.kept((2, 3, 20, keys), 0.5, 7)).all()


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_one_misaligned_input(eager, name):
    call = case(SMALL, **EVERYTHING)
    check(eager, call.with_tensors(**{name: call.tensors[name].laid_out("misaligned")}))


def test_the_gradients_of_q_k_and_v_alone(eager):
    check(eager, replace(case(SMALL, **EVERYTHING), wanted=("q", "k", "v")))


def test_sums_over_groups_and_samples_repeat_their_bits(c_abi):
    call = case((3, 2, 33, 131, 32), kv_heads=1, bias_dtype="float32", **EVERYTHING)
    assert_same_bits(c_abi.run(call), c_abi.run(call))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((4, 6, 512, 512, 64), "bfloat16", {"bias": "1HQK", "p": 0.1, "scale": 1.0}),
        ((4, 6, 512, 512, 64), "float16", {"relative": True, "mask": "B11K", "p": 0.1, "packed": True}),
        ((1, 2, 2048, 2048, 64), "bfloat16", {"relative": True, "bias_dtype": "float32", "causal": True, "p": 0.1}),
        ((2, 4, 777, 1031, 128), "float16", {"kv_heads": 2, "layout": "SBHD", **EVERYTHING}),
        ((2, 3, 1000, 600, 32), "bfloat16", {"causal": True, "bias": "BHQK", "layout": "BHSD"}),
        ((1, 2, 3, 16385, 128), "bfloat16", {"relative": True}),
        ((66000, 1, 2, 3, 32), "float16", EVERYTHING),
        ((1, 66000, 3, 2, 32), "bfloat16", EVERYTHING),
    ],
    ids=str,
)
def test_large_shapes(device_kernels, shape, dtype, options):
    check(device_kernels, case(shape, dtype, **options))


@pytest.mark.parametrize("depth", [32, 128])
@pytest.mark.parametrize(
    ("axes", "lengths"),
    [("1HQK", (75, 136)), ("BHQK", (75, 136)), ("BHQK", (64, 160)), ("BHQK", (75, 75)), ("B11K", (75, 75))],
)
def test_gradients_that_follow_from_the_stored_logits(eager, axes, lengths, depth):
    """With a trainable bias and no relative one, the GPU makes q's gradient from the bias's."""
    call = case((2, 2, *lengths, depth), kv_heads=1, bias=axes, causal=True, p=0.2)
    for wanted in (call.wanted, ("q", "bias"), ("k", "bias")):
        check(eager, replace(call, wanted=wanted))
