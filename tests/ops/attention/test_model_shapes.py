"""The head sizes and masks of real models, at lengths that cross a GPU's tiles. A shape is (B, H, Sq, Sk, D).

All are aligned and in 16 bits, so Hopper runs them on its own kernels.
"""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.attention.cases import LAYOUTS, case
from tests.ops.attention.varlen_cases import varlen_case
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, check

pytestmark = pytest.mark.cuda

DEPTHS = [(64, 64), (128, 128), (256, 256), (192, 128), (40, 40), (72, 72), (80, 80), (96, 96)]
each_depth = pytest.mark.parametrize("depths", DEPTHS, ids=lambda depths: "{}-{}".format(*depths))
FORMS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": 100},
    "causal window with sinks": {"causal": True, "window": 129, "sinks": True},
    "cap": {"causal": True, "softcap": 2.0},
    "dropout": {"p": 0.2},
}
each_form = pytest.mark.parametrize("form", FORMS)


def dtype_for(depths, form):
    """So that each head size and each form meet both."""
    return ("bfloat16", "float16")[(DEPTHS.index(depths) + list(FORMS).index(form)) % 2]


def padded_case(extents, depths, form, **options):
    return case((*extents, depths[0]), dtype_for(depths, form), value_depth=depths[1], **FORMS[form], **options)


@each_depth
@each_form
def test_whole_samples(device_kernels, depths, form):
    for layout, lengths in zip(LAYOUTS, [(321, 321), (65, 385), (257, 127)], strict=True):
        check(
            device_kernels, padded_case((1, 2, *lengths), depths, form, layout=layout, kv_heads=1 + (layout == "BSHD"))
        )


@each_depth
@each_form
def test_padded_samples(device_kernels, depths, form):
    check(device_kernels, padded_case((5, 2, 130, 260), depths, form, kv_heads=1, key_lengths=[260, 0, 63, 128, 193]))


@each_depth
@each_form
def test_packed_samples(device_kernels, depths, form):
    queries, keys = [0, 257, 1, 0, 64, 127, 5, 129, 0], [9, 257, 130, 0, 64, 65, 0, 300, 0]
    sizes = {"kv_heads": 1, "depth": depths[0], "value_depth": depths[1], "dtype": dtype_for(depths, form)}
    check(device_kernels, varlen_case(queries, keys, stray=(3, 70), **sizes, **FORMS[form]))


@each_depth
def test_a_nan_stays_in_its_packed_sample(device_kernels, depths):
    call = varlen_case([70, 9, 130], depth=depths[0], value_depth=depths[1])
    for array in (*map(call.tensors.get, "qkv"), call.grads[0]):
        array.values[70:79] = np.nan
    check(device_kernels, call)


@each_depth
@pytest.mark.parametrize(
    "extras",
    [{"bias": "1HQK", "p": 0.1}, {"bias": "BHQK", "causal": True}, {"relative": True, "mask": "B11K", "p": 0.1}],
    ids=["shared bias", "whole bias", "relative bias"],
)
def test_biases(device_kernels, depths, extras):
    for lengths in [(256, 192), (131, 197)]:
        check(device_kernels, padded_case((2, 2, *lengths), depths, "plain", **extras))


@pytest.mark.parametrize("depths", DEPTHS[:4], ids=str)
@pytest.mark.parametrize("side", [32, 128])
@pytest.mark.parametrize("axes", ["BHQK", "11QK", "B11K"])
def test_block_sparse_masks(device_kernels, depths, side, axes):
    call = padded_case((2, 2, 300, 520), depths, "plain", mask=axes)
    *leading, rows, keys = call.tensors["masked_out"].shape
    blocks = np.random.default_rng(side).random((*leading, rows // side + 1, keys // side + 1)) < 0.6
    hidden = np.kron(blocks, np.ones((side, side)))[..., :rows, :keys]
    hidden[..., -1, 383] = 0
    check(device_kernels, call.with_tensors(masked_out=Array(hidden, "bool")))


@pytest.mark.parametrize("depths", DEPTHS[:3], ids=str)
@pytest.mark.parametrize("form", ["plain", "causal", "causal window with sinks"])
def test_padding_as_a_mask(device_kernels, depths, form):
    """As `optimize` gives it: on the right and on the left, and over whole tiles."""
    call, key = padded_case((3, 2, 520, 520), depths, form, kv_heads=1), np.arange(520.0)
    hidden = np.stack([key >= 140, key < 300, key < 0]).reshape(3, 1, 1, 520)
    check(device_kernels, call.with_tensors(masked_out=Array(hidden * 1.0, "bool")))


@pytest.mark.parametrize("depths", DEPTHS[:5], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "queries", "form"),
    [
        (8, 2, 1, "plain"),
        (2, 2, 1, "cap"),
        (7, 1, 3, "causal"),
        (4, 1, 8, "causal window with sinks"),
        (20, 1, 4, "causal"),
    ],
)
def test_decode(device_kernels, depths, heads, kv_heads, queries, form):
    extents, options = (3, heads, queries, 1100), {"kv_heads": kv_heads, "layout": "BHSD"}
    check(device_kernels, replace(padded_case(extents, depths, form, key_lengths=[1100, 2, 641], **options), wanted=()))


@pytest.mark.parametrize("options", [{}, {"mask": "B11K"}, {"sinks": True}, {"bias": "1HQK"}], ids=str)
def test_decode_on_a_long_cache(device_kernels, options):
    call = case((1, 4, 1, 9001, 64), kv_heads=1, **options)
    check(device_kernels, call)
    check(device_kernels, replace(call, wanted=()))


def test_decode_of_packed_samples(device_kernels):
    call = varlen_case(
        [1, 0, 2, 1, 1], [2100, 50, 129, 0, 1], heads=8, kv_heads=2, depth=128, causal=True, stray=(1, 1)
    )
    check(device_kernels, replace(call, wanted=()))


@pytest.mark.parametrize("depths", DEPTHS[:4], ids=str)
def test_backward_repeats_its_bits(device_kernels, depths):
    call = padded_case((2, 8, 1100, 1100), depths, "causal", kv_heads=2, sinks=True)
    assert_same_bits(device_kernels.run(call), device_kernels.run(call))
