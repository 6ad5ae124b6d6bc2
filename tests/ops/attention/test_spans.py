"""Windows, key lengths, packed samples, soft caps and sinks, against the oracle. Shapes are (B, H, Sq, Sk, D)."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.attention.cases import case
from tests.ops.attention.varlen_cases import starts_of, varlen_case
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, check

HALVES = ("bfloat16", "float16")
EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}


def column(values, shape):
    return Array(np.array(values, float).reshape(shape))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 33, 64, 130, 2**40])
@pytest.mark.parametrize("lengths", [(200, 200), (37, 170), (170, 37)], ids=str)
def test_windows(eager, lengths, window, causal):
    check(eager, case((1, 1, *lengths, 32), HALVES[causal], window=window, causal=causal))


@pytest.mark.parametrize("extras", [{"bias": "1HQK"}, {"relative": True}, EVERYTHING], ids=str)
@pytest.mark.parametrize("depth", [32, 128])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_biases_within_a_window_of_padded_samples(eager, extras, depth, softcap):
    check(eager, case((2, 1, 140, 200, depth), window=20, key_lengths=[200, 150], softcap=softcap, **extras))


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 40, "p": 0.2}], ids=str)
def test_key_lengths(eager, dtype, options):
    lengths = [140, 0, 1, 64, 129]
    grads = check(eager, case((5, 2, 20, 140, 32), dtype, kv_heads=1, key_lengths=lengths, **options)).grads
    assert not any(grads[name].values[sample, end:].any() for name in "kv" for sample, end in enumerate(lengths))


def test_a_bias_past_the_key_lengths_is_never_used(eager):
    call = case((2, 1, 33, 64, 32), bias="BHQK", key_lengths=[40, 3])
    call.tensors["bias"].values[..., 40:] = np.nan
    assert np.isfinite(check(eager, call).grads["bias"].values).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("depths", [(32, 64), (128, 24), (5, 300), (192, 128)], ids=str)
def test_v_has_a_head_size_of_its_own(eager, depths, dtype):
    check(eager, case((1, 2, 9, 70, depths[0]), dtype, kv_heads=1, value_depth=depths[1], causal=True))


@pytest.mark.parametrize("softcap", [0.01, 30.0, 1e6])
def test_soft_caps(eager, softcap):
    check(eager, case((1, 2, 40, 70, 64), "float16", softcap=softcap, scale=2.0, causal=True))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sinks_of_any_size(eager, dtype):
    """The first queries see no key, and so only their sinks."""
    call = case((2, 4, 9, 6, 32), dtype, causal=True, sinks=True)
    check(eager, call.with_tensors(sinks=Array(np.array([-np.inf, -200, 0, 200]))))


@pytest.mark.parametrize("axes", ["BHQ1", "1H11", "B1Q1", ""])
def test_a_bias_that_is_level_across_the_keys_acts_against_the_sink(eager, axes):
    grads = check(eager, case((2, 3, 9, 11, 32), bias=axes, bias_dtype="float32", sinks=True)).grads
    assert grads["bias"].values.all()


@pytest.mark.parametrize("extras", [{}, {"bias": "BHQK"}, {"relative": True}], ids=str)
def test_a_mask_that_hides_whole_tiles(eager, extras):
    call = case((1, 2, 192, 256, 32), mask="1HQK", **extras)
    tiles = np.array([[[1, 0, 1, 0], [1, 1, 1, 1], [0, 1, 1, 0]], [[0, 1, 0, 1], [1, 1, 0, 1], [1, 0, 0, 1]]])
    hidden = np.kron(tiles, np.ones((64, 64)))[None]
    hidden[0, 0, 127, 191] = 0
    check(eager, call.with_tensors(masked_out=Array(hidden, "bool")))


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True, "p": 0.2}, {"window": 20, "sinks": True}, {"causal": True, "softcap": 2.0, "max_q": 2**40}],
    ids=str,
)
def test_packed_samples(eager, dtype, options):
    queries, keys = [0, 130, 1, 0, 64, 5, 0], [3, 70, 129, 0, 64, 0, 0]
    check(eager, varlen_case(queries, keys, kv_heads=1, dtype=dtype, stray=(3, 2), **options))


def test_a_nan_stays_in_its_packed_sample(eager):
    call = varlen_case([40, 9, 40])
    for array in (*map(call.tensors.get, "qkv"), call.grads[0]):
        array.values[40:49] = np.nan
    assert np.isnan(check(eager, call).grads["k"].values).any((1, 2)).sum() == 9


def test_packed_samples_repeat_their_bits(c_abi):
    call = varlen_case([130, 9, 70], kv_heads=1, causal=True, sinks=True)
    assert_same_bits(c_abi.run(call), c_abi.run(call))


def test_a_causal_window_holds_its_own_key(driver):
    call = case((1, 1, 5, 5, 1), "float32", causal=True, window=2)
    call = call.with_tensors(q=column([0] * 5, (1, 5, 1, 1)), v=column([1, 2, 3, 4, 5], (1, 5, 1, 1)))
    np.testing.assert_allclose(check(driver, call).outputs[0].values.ravel(), [1, 1.5, 2.5, 3.5, 4.5], rtol=1e-6)


def test_each_head_of_v_gets_the_gradient_of_its_own_group(driver):
    call = replace(case((1, 6, 1, 1, 1), "float32", kv_heads=2), grads=(column(range(1, 7), (1, 1, 6, 1)),))
    np.testing.assert_allclose(check(driver, call).grads["v"].values.ravel(), [6, 15], rtol=1e-6)


def test_an_empty_packed_sample(driver):
    call = varlen_case([1, 0, 1], [2, 0, 1], heads=1, depth=1, dtype="float32")
    call = call.with_tensors(q=column([0, 0], (2, 1, 1)), v=column([2, 4, 9], (3, 1, 1)))
    np.testing.assert_allclose(check(driver, call).outputs[0].values.ravel(), [3, 9], rtol=1e-6)


BAD_LENGTHS = (-1, 41, 2**30, -(2**31))
BAD_STARTS = [
    ({"q_starts": starts_of([9, 40], -1)}, "q_starts must be in order and between 0 and 49, got -1 and then 8"),
    ({"k_starts": starts_of([9, 40], 1)}, "k_starts must be in order and between 0 and 49, got 10 and then 50"),
    ({"q_starts": starts_of([30, -1])}, "q_starts must be in order and between 0 and 49, got 30 and then 29"),
    ({"k_starts": starts_of([2**30, 0])}, "k_starts must be in order and between 0 and 49, got 0 and then"),
    ({"q_starts": starts_of([8, 41])}, "max_q must be at least 41, the length of sample 1, got 40"),
    ({"k_starts": starts_of([41, 8])}, "max_k must be at least 41, the length of sample 0, got 40"),
]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", BAD_LENGTHS)
def test_a_key_length_out_of_range_is_an_error_on_the_cpu_and_nan_on_a_gpu(eager, length, dtype):
    good = case((2, 2, 9, 40, 64), dtype, key_lengths=[30, 40], causal=True)
    bad = good.with_tensors(key_lengths=Array(np.array([30.0, length]), "int32"))
    if eager.device == "cpu":
        with pytest.raises(ValueError, match=f"key_lengths must be between 0 and 40, got {length} for sample 1"):
            eager.run(bad)
        return
    got, want = eager.run(bad).named(), check(eager, good).named()
    assert np.isnan(got["output 0"].values[1]).all()
    for name, array in got.items():
        assert (array.values[0] == want[name].values[0]).all(), name
        assert (np.isnan(array.values[1]) | (array.values[1] == 0)).all(), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("starts", "message"), BAD_STARTS, ids=range(len(BAD_STARTS)))
def test_bad_starts_are_an_error_on_the_cpu_and_nan_on_a_gpu(eager, starts, message, dtype):
    bad = varlen_case([9, 40], depth=64, dtype=dtype, sinks=True).with_tensors(**starts)
    if eager.device == "cpu":
        with pytest.raises(ValueError, match=message):
            eager.run(bad)
    else:
        assert all(np.isnan(array.values).all() for array in eager.run(bad).named().values())
