"""A tensor while it is being planned, and the steps that change one tensor."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from .axes import Labels
from .layout import Abilities, Layout
from .steps import Copy, Diagonal, Groups, Reshape, Step, Sum, View, shape_of


def flat(axes: Iterable[Labels]) -> Labels:
    return tuple(label for axis in axes for label in axis)


def singly(labels: Iterable[str]) -> Groups:
    return tuple((label,) for label in labels)


def among(labels: Iterable[str], wanted: Collection[str]) -> Labels:
    return tuple(label for label in labels if label in wanted)


def _shared_runs(source: Labels, target: Labels) -> Groups:
    """`source`, cut into the longest pieces that are also pieces of `target`."""
    offsets = groupby(enumerate(source), lambda item: target.index(item[1]) - item[0])
    return tuple(tuple(label for _, label in run) for _, run in offsets)


class Draft:
    """Its methods append to `steps`, which all the drafts of a plan share."""

    def __init__(self, slot: int, axes: Groups, layout: Layout[str], abilities: Abilities, steps: list[Step]) -> None:
        self.slot, self.axes, self.layout, self.abilities, self.steps = slot, axes, layout, abilities, steps
        self.extents = layout.extents

    @property
    def labels(self) -> Labels:
        return flat(self.axes)

    @property
    def size(self) -> int:
        return self.size_of(self.labels)

    def size_of(self, labels: Iterable[str]) -> int:
        return math.prod(self.extents[label] for label in labels)

    def add_view(self, step: Step) -> None:
        self.steps.append(step)
        self.axes = step.axes

    def add_dense(self, step: Step) -> None:
        self.add_view(step)
        self.layout = Layout.dense(self.extents, self.labels)

    def reshape(self, axes: Groups) -> None:
        if axes != self.axes:
            self.add_view(Reshape(self.slot, axes, shape_of(axes, self.extents)))

    def view(self, axes: Groups) -> None:
        """Regroups without moving data."""
        if flat(axes) != self.labels:
            dims = self._dims_for(flat(axes))
            self.add_view(View(self.slot, tuple(self.axes[dim] for dim in dims), dims))
        self.reshape(axes)

    def copy(self, axes: Groups) -> None:
        """Regroups into a dense tensor."""
        target, is_done = flat(axes), False
        while not is_done:
            order = self._within_one_copy(target)
            dims = self._dims_for(order)
            self.add_dense(Copy(self.slot, tuple(self.axes[dim] for dim in dims), dims))
            is_done = order == target
        self.reshape(axes)

    def _within_one_copy(self, target: Labels) -> Labels:
        """The order that begins with the most of `target`, of those that the framework's rank limit allows."""
        orders = (target[:n] + among(self.labels, target[n:]) for n in range(len(target), -1, -1))
        limit = self.abilities.max_working_rank
        return next(order for order in orders if len(_shared_runs(self.labels, order)) <= limit)

    def _dims_for(self, order: Labels) -> tuple[int, ...]:
        """The permutation that gives `order`, after a reshape if the present axes do not suit it."""
        limit = self.abilities.max_working_rank
        if len(self.axes) > limit or any(len(_shared_runs(axis, order)) > 1 for axis in self.axes):
            fits = len(order) <= limit  # merging could cost a view a copy, or a shard its split
            self.reshape(singly(self.labels) if fits else _shared_runs(self.labels, order))
        places = [order.index(axis[0]) if axis else -1 for axis in self.axes]
        return tuple(sorted(range(len(places)), key=places.__getitem__))

    def take_diagonal(self, label: str, twin: str) -> None:
        if not self.abilities.reads_strides:
            self._isolate([label], [twin])
        first, second = sorted((self.axes.index((label,)), self.axes.index((twin,))))
        others = tuple(axis for axis in self.axes if axis not in ((label,), (twin,)))
        step = Diagonal(self.slot, (*others, (label,)), first, second)
        if self.abilities.reads_strides:
            strides = dict(self.layout.strides)
            strides[label] += strides.pop(twin)
            self.add_view(step)
            self.layout = Layout(self.extents, strides)
        else:
            self.add_dense(step)

    def sum_all_but(self, kept: Collection[str]) -> None:
        while summed := tuple(label for label in self.layout.order if label not in kept):
            if self.abilities.reads_strides:
                self.view(singly(self.layout.order))
            else:  # a run of neighbours at a time, as sums have low rank limits
                summed = max(_runs_within(self.labels, summed), key=self.size_of)
                self._isolate(summed)
            dims = tuple(dim for dim, axis in enumerate(self.axes) if axis[0] in summed)
            self.add_dense(Sum(self.slot, tuple(axis for axis in self.axes if axis[0] not in summed), dims, summed))

    def _isolate(self, *runs: Sequence[str]) -> None:
        """Makes each run an axis, and merges what lies between."""
        pieces = groupby(self.labels, lambda label: [label in run for run in runs])
        self.reshape(tuple(tuple(piece) for _, piece in pieces))


def _runs_within(labels: Labels, chosen: Labels) -> list[Labels]:
    return [tuple(run) for is_chosen, run in groupby(labels, chosen.__contains__) if is_chosen]
