"""The order in which operands are contracted."""

from collections.abc import Mapping, Sequence

from .axes import Labels


def contraction_order(inputs: Sequence[Labels], output: Labels, extents: Mapping[str, int]) -> list[tuple[int, int]]:
    """Pairs of operand numbers. Each product takes the number of the first in its pair."""
    if len(inputs) < 3:
        return [(0, 1)] * (len(inputs) - 1)
    from opt_einsum import paths  # only here, as most equations have two operands and it is slow to import

    # Sets of strings iterate differently in each process, and all ranks of a job must break ties alike.
    numbers = {label: number for number, label in enumerate(extents)}
    path = paths.auto(
        [frozenset(numbers[label] for label in labels) for labels in inputs],
        frozenset(numbers[label] for label in output),
        dict(enumerate(extents.values())),
    )
    waiting, pairs = list(range(len(inputs))), []
    for positions in path:
        first, *others = sorted(waiting[position] for position in positions)
        pairs += [(first, other) for other in others]
        waiting = [*(operand for operand in waiting if operand != first and operand not in others), first]
    return pairs
