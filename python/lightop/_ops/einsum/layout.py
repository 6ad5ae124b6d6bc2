"""What strides allow without a copy."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from .equation import MAX_AXES

Axis = TypeVar("Axis", bound=Hashable)


class Abilities(NamedTuple):
    """Of a framework."""

    # Whether its operators read views in place. If not, every tensor is kept dense, and matmul has only its flags.
    reads_strides: bool
    max_rank: int
    max_working_rank: int  # above it, a tensor's axes are merged before it is moved


ABILITIES = {
    "torch": Abilities(reads_strides=True, max_rank=MAX_AXES, max_working_rank=MAX_AXES),
    "paddle": Abilities(reads_strides=False, max_rank=9, max_working_rank=9),
    # OneFlow ends the process if it has to split a tensor of more than 7 axes on another axis.
    "oneflow": Abilities(reads_strides=False, max_rank=MAX_AXES, max_working_rank=7),
}


class Layout(Generic[Axis]):
    """Of axes longer than 1."""

    def __init__(self, extents: Mapping[Axis, int], strides: Mapping[Axis, int]) -> None:
        self.extents, self.strides = extents, strides
        self.order = tuple(sorted(strides, key=lambda axis: -strides[axis]))  # outermost first

    @staticmethod
    def dense(extents: Mapping[Axis, int], order: Sequence[Axis]) -> "Layout[Axis]":
        strides, stride = {}, 1
        for axis in reversed(order):
            strides[axis], stride = stride, stride * extents[axis]
        return Layout(extents, strides)

    def merges(self, axes: Sequence[Axis]) -> bool:
        return all(self.strides[outer] == self.strides[inner] * self.extents[inner] for outer, inner in pairwise(axes))

    def is_dense(self, axes: Sequence[Axis]) -> bool:
        return not axes or (self.strides[axes[-1]] == 1 and self.merges(axes))

    def is_row_major(self, batch: Sequence[Axis], rows: Sequence[Axis], columns: Sequence[Axis]) -> bool:
        """As a strided batched GEMM needs: rows are dense and do not overlap, and any one stride leads to the next."""
        if not columns:
            return self.merges(batch) and self.is_dense(rows)
        rows_are_apart = not rows or self.strides[rows[-1]] >= self.strides[columns[0]] * self.extents[columns[0]]
        return self.merges(batch) and self.merges(rows) and self.is_dense(columns) and rows_are_apart


@functools.lru_cache(maxsize=1024)
def is_matrix_batch(shape: tuple[int, ...], strides: tuple[int, ...], batch_rank: int, row_rank: int) -> bool:
    """Whether a GEMM reads a tensor in place, whose axes are the batch's, then the rows', then the columns'."""
    layout, axes = Layout(dict(enumerate(shape)), dict(enumerate(strides))), range(len(shape))
    batch, rows, columns = axes[:batch_rank], axes[batch_rank:][:row_rank], axes[batch_rank + row_rank :]
    return layout.is_row_major(batch, rows, columns) or layout.is_row_major(batch, columns, rows)
