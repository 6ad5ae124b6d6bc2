"""Each way in which Hopper's kernels cut up a call, at sizes that the emulator runs. A shape is (B, H, Sq, Sk, D)."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops.attention.cases import case
from tests.ops.attention.varlen_cases import varlen_case
from tests.oracle.arrays import Array
from tests.oracle.comparison import check


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "p": 0.2}], ids=str)
@pytest.mark.parametrize("depths", [(128, 128), (192, 128), (256, 256)], ids=str)
def test_wide_heads(gpu_c_abi, depths, options):
    check(gpu_c_abi, case((1, 1, 70, 40, depths[0]), "float16", value_depth=depths[1], causal=True, **options))


def test_more_tasks_than_a_small_card_has_blocks_and_notes(gpu_c_abi):
    """Most see no key, and pass quickly."""
    lengths = [0, 9] + [0] * 70 + [3]
    check(gpu_c_abi, case((len(lengths), 1, 2, 9, 8), key_lengths=lengths))


@pytest.mark.parametrize("queries", [192, 321])
def test_tall_tiles_of_which_the_first_is_short(gpu_c_abi, queries):
    check(gpu_c_abi, replace(case((1, 4, queries, 100, 8), causal=True), wanted=()))


@pytest.mark.parametrize("options", [{"key_lengths": [1100, 2]}, {"mask": "BHQK", "bias": "1HQK"}], ids=str)
def test_packed_heads_on_split_keys(gpu_c_abi, options):
    call = case((2, 3, 3, 1100, 8), kv_heads=1, causal=True, sinks=True, **options)
    check(gpu_c_abi, replace(call, wanted=()))


def test_split_queries_of_packed_samples(gpu_c_abi):
    check(gpu_c_abi, varlen_case([1100, 3], [9, 2], heads=1, depth=8, stray=(1, 1)))


def test_a_mask_that_hides_more_tiles_in_a_row_than_a_word_holds(gpu_c_abi):
    call = case((1, 1, 9, 1700, 8), mask="B11K")
    hidden = np.ones((1, 1, 1, 1700))
    hidden[..., [3, 1699]] = 0
    check(gpu_c_abi, call.with_tensors(masked_out=Array(hidden, "bool")))


@pytest.mark.parametrize("options", [{}, {"relative": True}], ids=str)
def test_peaks_too_large_to_fold_into_the_exponent(gpu_c_abi, options):
    result = check(gpu_c_abi, case((1, 1, 20, 70, 64), scale=2.0**30, **options))
    assert all(np.isfinite(array.values).all() for array in result.named().values())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("lowest", [-200, -9, 0])
def test_logits_that_rise_by_less_and_by_more_than_moves_a_peak(gpu_c_abi, lowest, dtype):
    """Keys are taken from the last, in tiles of 128. Each query climbs at its own rate, and one falls."""
    call = case((1, 1, 70, 640, 8), dtype, scale=1.0)
    q, k = (np.zeros(call.tensors[name].shape) for name in "qk")
    q[..., 0], q[..., 1] = np.linspace(-1, 12, 70).reshape(q.shape[:-1]), lowest
    k[..., 0], k[..., 1] = (np.arange(640)[::-1] // 128).reshape(k.shape[:-1]), 1
    check(gpu_c_abi, call.with_tensors(q=Array.of(q, dtype), k=Array.of(k, dtype)))


@pytest.mark.parametrize("depths", [(72, 96), (80, 104), (88, 80), (104, 72)], ids=str)
def test_heads_that_leave_slices_empty(gpu_c_abi, depths):
    check(gpu_c_abi, case((1, 1, 70, 40, depths[0]), "bfloat16", value_depth=depths[1]))
