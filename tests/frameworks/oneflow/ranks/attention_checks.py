"""Runs on each rank, started by test_global.py. Split attention must equal one process's, dropout included."""

import numpy as np
import oneflow as flow

import lightop.oneflow as ops
from lightop._ops.attention import ops as _attention
from tests.ops.attention.cases import LAYOUTS, PACKED_LAYOUTS, case
from tests.ops.attention.varlen_cases import varlen_case
from tests.oracle.arrays import Array
from tests.oracle.comparison import Result, assert_matches, expected

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}
VECTORS = {"relative_bias": "H", "sinks": "H", "key_lengths": "B"}


def distributed(array, axis):
    sbp = SPLIT(axis) if axis is not None and array.shape[axis] > 1 else BROADCAST
    whole = flow.tensor(np.float32(array.values)).to(getattr(flow, array.dtype)).to_global(PLACEMENT, BROADCAST)
    return whole.to_global(PLACEMENT, sbp)


class Forward(flow.nn.Graph):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, *tensors):
        return self.function(*tensors)


def check(call, letter, stays_split=True, in_graph=False):
    """Splits every tensor that has the axis `letter`, which is B or H. With `stays_split=None` OneFlow may choose."""
    axis = call.options.get("layout", "SHD").index(letter)
    axes = dict.fromkeys(("bias", "masked_out"), "BH".index(letter)) | dict.fromkeys(("q_starts", "k_starts"))
    axes |= {name: 0 if letter == own else None for name, own in VECTORS.items()}
    tensors = {name: distributed(array, axes.get(name, axis)) for name, array in call.tensors.items()}
    context = (
        f"{call.spec.name} with {call.options} and {[tuple(t.shape) for t in tensors.values()]}, split on {letter}"
    )

    def attend(*values):
        return getattr(ops, call.spec.name)(**dict(zip(tensors, values, strict=True)), **call.options)

    answers = expected(call)
    if in_graph:
        y = Forward(attend)(*tensors.values())
        assert_matches(Result([Array(y.numpy())], {}), {"output 0": answers["output 0"]}, context)
    else:
        for name in call.wanted:
            tensors[name].requires_grad_()
        y = attend(*tensors.values())
        (y * distributed(call.grads[0], axis)).sum().backward()
        grads = {name: Array(tensors[name].grad.numpy()) for name in call.wanted}
        assert_matches(Result([Array(y.numpy())], grads), answers, context)
    assert stays_split is None or (y.sbp == (SPLIT(axis),)) == stays_split, f"{context} gave {y.sbp}"


def grouped(heads, kv_heads, layout="BSHD", **options):
    return case((3, heads, 5, 7, 8), "float32", kv_heads=kv_heads, layout=layout, **EVERYTHING | options)


for each_letter in "BH":
    for each_layout in LAYOUTS:
        for each_heads in [(3, 3), (8, 4), (6, 2), (5, 1)]:  # odd extents give uneven shards
            check(grouped(*each_heads, each_layout), each_letter)
    for each_layout in PACKED_LAYOUTS:
        check(case((4, 4, 5, 5, 8), "float32", packed=True, layout=each_layout, **EVERYTHING), each_letter)
    check(grouped(4, 2, "SBHD", bias="B1QK", mask="BHQK", causal=True), each_letter)
    check(grouped(4, 2), each_letter, in_graph=True)
    check(grouped(4, 2, sinks=True, key_lengths=[7, 2, 5], window=3, softcap=2.0, value_depth=5), each_letter)
check(varlen_case([3, 0, 6], heads=4, kv_heads=2, dtype="float32", sinks=True, p=0.2), "H")
# Two ranks would have 3 heads each, but 2 and 1 of k and v.
check(grouped(6, 3), "H", stays_split=False)

_attention._ask_teller = lambda *problem: False  # as for float32 on a GPU
for each_letter in "BH":
    for each_heads in [(4, 4), (8, 4), (6, 2), (5, 1), (6, 3), (3, 3)]:
        check(grouped(*each_heads), each_letter, stays_split=None)
    check(case((4, 4, 5, 5, 8), "float32", packed=True, layout="SBHD", **EVERYTHING), each_letter)
    check(case((4, 8, 5, 7, 8), "float32", kv_heads=4, **EVERYTHING), each_letter)
print("all checks passed")
