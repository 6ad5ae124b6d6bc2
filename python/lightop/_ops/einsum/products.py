"""Multiplies two tensors, in the arrangement that moves the least memory.

Costs count elements read or written. `wanted` holds the labels that outlive the product. If `is_last`, they are the
result's, in its order.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .axes import Labels
from .draft import Draft, among, flat, singly
from .steps import Groups, GuardGradient, Matmul, Multiply

_COPY_COST = 2.0
_TRANSPOSING_COPY_COST = 2.5  # where the innermost axis changes
_STRIDED_RESULT_COST = 0.5  # only ever breaks a tie
# Paddle's and OneFlow's matmul and broadcasting take this many axes in both directions. Up to it, axes stay apart,
# which saves reshapes and keeps a sharded axis split.
_PLAIN_RANK = 5


def _copy_cost(tensor: Draft, order: Labels) -> float:
    return tensor.size * (_COPY_COST if order[-1:] == tensor.layout.order[-1:] else _TRANSPOSING_COPY_COST)


def _result_cost(tensor: Draft, order: Labels, wanted: Labels, is_last: bool) -> float:
    if not is_last or order == wanted:
        return 0
    if tensor.abilities.reads_strides:
        return _STRIDED_RESULT_COST
    return tensor.size_of(order) * (_COPY_COST if order[-1] == wanted[-1] else _TRANSPOSING_COPY_COST)


def multiply(first: Draft, second: Draft, wanted: Labels, is_last: bool) -> None:
    """Where nothing is summed. The product replaces `first`."""
    reads_strides = first.abilities.reads_strides

    def axes_for(order: Labels) -> Groups:
        if reads_strides or len(order) <= _PLAIN_RANK:
            return singly(order)
        runs = itertools.groupby(order, lambda label: (label in first.labels, label in second.labels))
        return tuple(tuple(run) for _, run in runs)

    def cost(order: Labels) -> float:
        moved = [tensor for tensor in (first, second) if among(order, tensor.labels) != tensor.layout.order]
        return sum(_copy_cost(t, among(order, t.labels)) for t in moved) + _result_cost(first, order, wanted, is_last)

    one, other = first.layout.order, second.layout.order
    orders = [
        tuple(dict.fromkeys(order)) for order in (wanted, one + other, other + one, among(one, other) + one + other)
    ]
    axes = axes_for(min((order for order in orders if reads_strides or len(axes_for(order)) <= _PLAIN_RANK), key=cost))
    for tensor in (first, second):
        own = tuple(among(axis, tensor.labels) for axis in axes)
        (tensor.view if reads_strides or flat(own) == tensor.labels else tensor.copy)(own)
    first.add_dense(Multiply(first.slot, axes, first.slot, second.slot))


class _Factor(NamedTuple):
    """A tensor as a batch of matrices."""

    tensor: Draft
    batch: Labels
    rows: Labels  # as they lie in memory
    columns: Labels
    is_transposed: bool
    cost: float  # 0 if it is read in place

    def arrange(self) -> None:
        axes = (*_batch_axes(self.tensor, self.batch), self.rows, self.columns)
        (self.tensor.copy if self.cost else self.tensor.view)(axes)


def _batch_axes(tensor: Draft, batch: Labels) -> Groups:
    stay_apart = not tensor.abilities.reads_strides and len(batch) + 2 <= _PLAIN_RANK
    return singly(batch) if stay_apart or not batch else (batch,)


def _factor(tensor: Draft, batch: Labels, rows: Labels, columns: Labels) -> _Factor:
    layout, batch = tensor.layout, among(batch, tensor.labels)
    # The axis that is innermost stays so, which is both the only way to need no copy and the cheapest copy.
    is_transposed = bool(columns) and among(layout.order, rows + columns)[-1] in rows
    if is_transposed:
        rows, columns = columns, rows
    order = batch + rows + columns
    is_in_place = (
        layout.is_row_major(batch, rows, columns) if tensor.abilities.reads_strides else order == tensor.labels
    )
    return _Factor(tensor, batch, rows, columns, is_transposed, 0 if is_in_place else _copy_cost(tensor, order))


class _Arrangement(NamedTuple):
    left: _Factor
    right: _Factor
    batch: Labels
    rows: Labels
    columns: Labels
    summed: Labels

    def cost(self, wanted: Labels, is_last: bool) -> float:
        tensor, factors = self.left.tensor, (self.left, self.right)
        # A factor without the batch is read once for each matrix, and its gradient is written as often.
        rereading = sum(f.tensor.size * tensor.size_of(self.batch) for f in factors if f.batch != self.batch)
        result = _result_cost(tensor, self.batch + self.rows + self.columns, wanted, is_last)
        return self.left.cost + self.right.cost + rereading + result


def _arrangements(left: Draft, right: Draft, wanted: Labels) -> Iterator[_Arrangement]:
    def orders(labels: set[str]) -> list[Labels]:
        guides = (among(guide, labels) for guide in (left.layout.order, right.layout.order, wanted))
        return list(dict.fromkeys(order for order in guides if len(order) == len(labels)))

    shared = set(left.labels) & set(right.labels)
    summed, batches = shared - set(wanted), [shared & set(wanted)]
    if not batches[0]:
        # Axes outside the summed ones can serve as a batch, so that in `nchw,cd` nothing has to move.
        outer = (set(itertools.takewhile(lambda label: label not in summed, t.layout.order)) for t in (left, right))
        batches += filter(None, outer)
    for batch in batches:
        groups = batch, set(left.labels) - shared - batch, set(right.labels) - shared - batch, summed
        for b, m, n, k in itertools.product(*map(orders, groups)):
            yield _Arrangement(_factor(left, b, m, k), _factor(right, b, k, n), b, m, n, k)


def contract(first: Draft, second: Draft, wanted: Labels, is_last: bool) -> None:
    """By one matmul. The product replaces `first`."""
    candidates = [*_arrangements(first, second, wanted), *_arrangements(second, first, wanted)]
    left, right, batch, rows, columns, summed = min(candidates, key=lambda each: each.cost(wanted, is_last))
    left.arrange()
    right.arrange()
    axes = (*_batch_axes(first, batch), rows, columns)
    slots, flags = (left.tensor.slot, right.tensor.slot), (left.is_transposed, right.is_transposed)
    first.add_dense(Matmul(first.slot, axes, *slots, *flags, summed))
    if first.abilities.reads_strides:
        first.reshape(singly(first.labels))
        first.add_view(GuardGradient(first.slot, first.axes, len(batch), len(rows)))
