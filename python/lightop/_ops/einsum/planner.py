"""From an equation and its operands' shapes and strides to a plan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .axes import Labels, Shape, bind
from .draft import Draft, among, flat, singly
from .equation import MAX_AXES, parse, refusal
from .layout import Abilities, Layout
from .order import contraction_order
from .products import contract, multiply
from .steps import Groups, Matmul, Product, Reshape, Shaped, Step, Zeros, shape_of

_CACHED_PLANS = 4096
_NOMINAL_EXTENT = 64  # stands for an unknown one when costs are compared

Strides = tuple[int, ...] | None  # None is dense
Merge = Callable[[Any, Any], Any]


class Plan(NamedTuple):
    inputs: tuple[Groups, ...]
    steps: tuple[Step, ...]
    extents: Mapping[str, int]

    def run(self, kit: Any, operands: Sequence[Any]) -> Any:
        tensors = list(operands)
        for step in self.steps:
            tensors[step.slot] = step.run(kit, tensors)
        return tensors[0]

    def resized(self, shapes: Sequence[Sequence[Any]], unify: Merge, broadcast: Merge) -> "Plan":
        """For a trace's symbolic extents.

        Where two extents meet, `broadcast` gives the result's if the framework's operator will itself broadcast them.
        Elsewhere `unify` requires them to be equal.
        """
        held = [_own_extents(axes, shape, unify) for axes, shape in zip(self.inputs, shapes, strict=True)]

        def absorb(extents: dict[str, Any], others: dict[str, Any], broadcasting: Groups) -> None:
            for label, extent in others.items():
                merge = broadcast if (label,) in broadcasting else unify
                extents[label] = merge(extents[label], extent) if label in extents else extent

        steps = []
        for step in self.steps:
            if isinstance(step, Product):
                other = step.right if step.left == step.slot else step.left
                absorb(held[step.slot], held[other], step.axes[:-2] if isinstance(step, Matmul) else step.axes)
            elif isinstance(step, Zeros):
                for others in held[1:]:
                    absorb(held[0], others, singly(others))
            steps.append(step.resized(held[step.slot]) if isinstance(step, Shaped) else step)
        return self._replace(steps=tuple(steps))


def _own_extents(axes: Groups, shape: Sequence[Any], unify: Merge) -> dict[str, Any]:
    extents: dict[str, Any] = {}
    for axis, twin, extent in zip(axes, _primed(axes), shape, strict=True):
        if axis:
            extents[twin[0]] = extent if axis == twin else unify(extents[axis[0]], extent)
    return extents


@functools.lru_cache(maxsize=_CACHED_PLANS)
def make_plan(equation: str, shapes: tuple[Shape, ...], strides: tuple[Strides, ...], abilities: Abilities) -> Plan:
    labels, output, known = bind(parse(equation), shapes)
    if len(output) > abilities.max_rank:
        raise refusal(f"the result would have {len(output)} axes, and this framework's most is {abilities.max_rank}")
    extents = {label: _NOMINAL_EXTENT if extent is None else extent for label, extent in known.items()}
    # An operand is planned without its axes of extent 1, which is all that broadcasting takes.
    inputs = tuple(map(_axes_of, labels, shapes))
    result = _axes_of(output, [extents[label] for label in output])
    if 0 in extents.values():
        return Plan(inputs, (Zeros(0, result, shape_of(result, extents)),), extents)

    steps: list[Step] = []
    drafts = {slot: _start(slot, axes, strides[slot], extents, abilities, steps) for slot, axes in enumerate(inputs)}
    _combine(drafts, flat(result))
    last = drafts[0]
    (last.view if abilities.reads_strides or last.labels == flat(result) else last.copy)(result)
    # The result is never the operand itself, whose flags the caller may go on to change.
    return Plan(inputs, _without_needless_reshapes(steps) or (Reshape(0, result, shape_of(result, extents)),), extents)


def _axes_of(labels: Labels, shape: Sequence[int | None]) -> Groups:
    return tuple(() if extent == 1 else (label,) for label, extent in zip(labels, shape, strict=True))


def _primed(axes: Groups) -> Groups:
    """Tells the repeats of a label apart, as i, i' and i''."""
    return tuple(tuple(label + "'" * axes[:dim].count(axis) for label in axis) for dim, axis in enumerate(axes))


def _start(
    slot: int, axes: Groups, strides: Strides, extents: dict[str, int], abilities: Abilities, steps: list[Step]
) -> Draft:
    """An operand with its diagonals taken. `extents` gains the primed twins of its repeated labels."""
    axes = _primed(axes)
    twins = {label: label.rstrip("'") for label in flat(axes) if label.endswith("'")}
    extents |= {twin: extents[label] for twin, label in twins.items()}

    draft = Draft(slot, axes, Layout.dense(extents, flat(axes)), abilities, steps)
    if strides is not None:
        given = Layout(extents, {axis[0]: stride for axis, stride in zip(axes, strides, strict=True) if axis})
        if abilities.reads_strides:
            draft.layout = given
        elif given.is_dense(given.order) and len(axes) <= abilities.max_working_rank:
            # Undoing a transpose spares the copy that the framework would make.
            draft.layout = given
            draft.view(singly(given.order))
    for twin, label in twins.items():
        draft.take_diagonal(label, twin)
    return draft


def _combine(drafts: dict[int, Draft], output: Labels) -> None:
    """Leaves only the first, with the labels of `output`."""

    def needed_after(*slots: int) -> Labels:
        elsewhere = flat(draft.labels for slot, draft in drafts.items() if slot not in slots)
        return tuple(dict.fromkeys(output + elsewhere))

    for slot, draft in drafts.items():
        draft.sum_all_but(needed_after(slot))
    for slot, other in contraction_order([draft.labels for draft in drafts.values()], output, drafts[0].extents):
        first, second = drafts[slot], drafts.pop(other)
        labels = {*first.labels, *second.labels}
        wanted = among(needed_after(slot), labels)
        if len(wanted) > MAX_AXES:
            raise refusal(f"an intermediate would have {len(wanted)} axes, and the most is {MAX_AXES}")
        (multiply if len(wanted) == len(labels) else contract)(first, second, wanted, len(drafts) == 1)


def _without_needless_reshapes(steps: list[Step]) -> tuple[Step, ...]:
    """Of two in a row, the second does it all."""
    return tuple(
        step
        for step, following in zip(steps, [*steps[1:], None], strict=False)
        if not (isinstance(step, Reshape) and isinstance(following, Reshape) and step.slot == following.slot)
    )
