"""Runs on each rank, started by test_global.py. Its argument is "listed" or "published"."""

import sys

import numpy as np
import oneflow as flow

from lightop.oneflow import einsum
from tests.ops.einsum.problems import (
    EMPTY,
    NOTATION,
    WIDE_INTERMEDIATES,
    flat_if_wide,
    published_problems,
    restored,
    with_extents,
)

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
SPLITTABLE_AXES = 6  # OneFlow splits no later one


def distributed(values, sbp=BROADCAST):
    return flow.tensor(values, dtype=flow.float32).to_global(PLACEMENT, BROADCAST).to_global(PLACEMENT, sbp)


def check(problem, axis=None):
    """Each operand is split on `axis`, if it has it."""
    arrays = [flat_if_wide(values) for values in problem.operands()]
    sbps = [SPLIT(axis) if axis is not None and axis < x.ndim and x.shape[axis] > 1 else BROADCAST for x in arrays]
    operands = [distributed(values, sbp).requires_grad_() for values, sbp in zip(arrays, sbps, strict=True)]
    y = flat_if_wide(einsum(problem.equation, *map(restored, operands, problem.shapes)))
    (y * distributed(flat_if_wide(problem.incoming()))).sum().backward()
    wanted = map(flat_if_wide, [problem.result(problem.operands()), *problem.gradients()])
    for got, own in zip([y, *(x.grad for x in operands)], wanted, strict=True):
        np.testing.assert_array_equal(got.numpy(), np.float32(own), f"{problem} under {sbps}", strict=True)
    return y


def check_each_split(problem):
    """Odd extents make uneven shards, and operands are split on unrelated axes as often as not."""
    for axis in [None, *range(max(map(len, problem.shapes)))[:SPLITTABLE_AXES]]:
        check(problem, axis)


class Scores(flow.nn.Graph):
    def build(self, q, k):
        return einsum("bqhd,bkhd->bhqk", q, k)


def check_batch_and_head_splits_are_kept():
    problem = with_extents("bqhd,bkhd->bhqk", q=3, k=5, h=4)
    for axis, result_axis in [(0, 0), (2, 1)]:
        assert check(problem, axis).sbp == (SPLIT(result_axis),)
        y = Scores()(*(distributed(values, SPLIT(axis)) for values in problem.operands()))
        assert y.sbp == (SPLIT(result_axis),)
        np.testing.assert_array_equal(y.numpy(), problem.result(problem.operands()))


for each in published_problems() if sys.argv[1] == "published" else [*NOTATION, *EMPTY, WIDE_INTERMEDIATES]:
    check_each_split(each)
if sys.argv[1] == "listed":
    check_batch_and_head_splits_are_kept()
print("all checks passed")
