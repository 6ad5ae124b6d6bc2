"""What only a caller of lightop.h can ask of attention."""

import ctypes
from dataclasses import replace

import pytest

from lightop._ops import OPS
from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops.attention.cases import LAYOUTS, case
from tests.oracle import philox
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, check

EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}


def shard_of(layout, whole, offset):
    """Both are given as [B, H, S, D]."""

    def int64s(values):
        return (ctypes.c_int64 * 4)(*(values["BHSD".index(axis)] for axis in layout))

    return {"shard_rank": 4, "global_shape": int64s(whole), "shard_offset": int64s(offset)}


def test_a_misaligned_gradient_of_a_whole_bias(c_abi):
    check(c_abi, case((2, 2, 32, 32, 32), "float16", bias="BHQK"), misalign_outputs=True)


def test_backward_reads_what_forward_saved_in_any_layout(c_abi):
    call, op = case((2, 2, 19, 24, 32)), OPS["attention_bshd"]
    saved = c_abi.call(op, call.tensors, {"p": 0.0, "for_backward": True})
    attrs = {"p": 0.0} | {f"grad_{name}_dtype": "bfloat16" for name in "qkv"}
    want = check(c_abi, call).grads
    for layout in ("transposed", "misaligned"):
        inputs = call.tensors | {"grad_y": call.grads[0]} | {name: a.laid_out(layout) for name, a in saved.items()}
        grads = c_abi.call(op.gradient, inputs, attrs)
        assert all((grads[f"grad_{name}"].values == want[name].values).all() for name in "qkv")


@pytest.mark.cpu
@pytest.mark.parametrize("bias", ["1HQK", "111K"])
@pytest.mark.parametrize("keys", [49, 140])
def test_bits_do_not_depend_on_the_threads(c_abi, bias, keys):
    call = case((3, 4, 130, keys, 24), "float32", kv_heads=2, **EVERYTHING | {"bias": bias})
    assert_same_bits(c_abi.run(call, parallel_for=backwards_on_three_threads), check(c_abi, call))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_shard_draws_its_part_of_the_whole_mask(c_abi, layout):
    kept = philox.kept((5, 7, 9, 21), 0.2, 7)[3:5, 2:5]
    call = case((2, 3, 9, 21, 32), layout=layout, **EVERYTHING)
    check(c_abi, call, lambda shape: kept, **shard_of(layout, (5, 7, 9, 32), (3, 2, 0, 0)))


@pytest.mark.parametrize("keys", [64, 67])
def test_mask_indices_past_32_bits(c_abi, keys):
    first_sample = 2**30
    kept = philox.kept((1, 2, 9, keys), 0.2, 7, first=first_sample * 2 * 9 * keys)
    shard = shard_of("BSHD", (2**31, 2, 9, 32), (first_sample, 0, 0, 0))
    check(c_abi, case((1, 2, 9, keys, 32), p=0.2), lambda shape: kept, **shard)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_backward_reads_each_tensor_in_its_own_dtype(c_abi, dtype):
    call, op = case((2, 2, 19, 24, 32)), OPS["attention_bshd"]
    check(c_abi, replace(call, grads=(Array.of(call.grads[0].values, dtype),)))

    saved = c_abi.call(op, call.tensors, {"p": 0.0, "for_backward": True})
    y = Array.of(saved["y"].values, dtype)
    inputs = call.tensors | saved | {"grad_y": call.grads[0]}
    attrs = {"p": 0.0, "grad_q_dtype": "float32"}
    got, want = (c_abi.call(op.gradient, inputs | {"y": each}, attrs)["grad_q"] for each in (y, Array(y.values)))
    assert (got.values == want.values).all()
