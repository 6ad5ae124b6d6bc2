"""Runs on each rank, started by test_oneflow_global.py. Its argument is "listed" or "published"."""

import sys
from pathlib import Path

import numpy as np
import oneflow as flow

from lightop.oneflow import einsum

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness.einsum import EMPTY, NOTATION, multipliable, published_problems, with_extents

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split


def distributed(values, sbp=BROADCAST):
    return flow.tensor(values, dtype=flow.float32).to_global(PLACEMENT, BROADCAST).to_global(PLACEMENT, sbp)


def check(problem, sbps):
    operands = [distributed(values, sbp).requires_grad_() for values, sbp in zip(problem.operands(), sbps, strict=True)]
    y = einsum(problem.equation, *operands)
    (multipliable(y) * distributed(multipliable(problem.incoming()))).sum().backward()
    wanted = [problem.result(problem.operands()), *problem.gradients()]
    for got, own in zip([y, *(x.grad for x in operands)], wanted, strict=True):
        assert tuple(got.shape) == own.shape
        np.testing.assert_array_equal(got.numpy(), own, f"{problem} under {sbps}")
    return y


def check_each_split(problem):
    """Odd extents make uneven shards, and operands are split on unrelated axes as often as not."""
    check(problem, [BROADCAST] * len(problem.shapes))
    for axis in range(max(map(len, problem.shapes))):
        check(
            problem, [SPLIT(axis) if axis < len(shape) and shape[axis] > 1 else BROADCAST for shape in problem.shapes]
        )


class Scores(flow.nn.Graph):
    def build(self, q, k):
        return einsum("bqhd,bkhd->bhqk", q, k)


def check_batch_and_head_splits_are_kept():
    problem = with_extents("bqhd,bkhd->bhqk", q=3, k=5, h=4)
    for axis, result_axis in [(0, 0), (2, 1)]:
        assert check(problem, [SPLIT(axis)] * 2).sbp == (SPLIT(result_axis),)
        y = Scores()(*(distributed(values, SPLIT(axis)) for values in problem.operands()))
        assert y.sbp == (SPLIT(result_axis),)
        np.testing.assert_array_equal(y.numpy(), problem.result(problem.operands()))


for each in published_problems() if sys.argv[1] == "published" else NOTATION + EMPTY:
    check_each_split(each)
if sys.argv[1] == "listed":
    check_batch_and_head_splits_are_kept()
print("all checks passed")
