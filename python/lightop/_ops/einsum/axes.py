"""Gives every axis of every operand a label, and every label an extent."""

from collections.abc import Sequence
from typing import NamedTuple

from .equation import ELLIPSIS, MAX_AXES, Equation, Term, refusal

Labels = tuple[str, ...]
Shape = tuple[int | None, ...]  # None is an extent that only a run will know


class Axes(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels
    extents: dict[str, int | None]


def bind(equation: Equation, shapes: Sequence[Shape]) -> Axes:
    if len(shapes) != len(equation.inputs):
        raise refusal(f"the equation is for {len(equation.inputs)} operand(s), got {len(shapes)}")
    spans = [
        _ellipsis_span(term, shape, n) for n, (term, shape) in enumerate(zip(equation.inputs, shapes, strict=True))
    ]
    widest = max(spans)

    def spelled_out(term: Term, span: int) -> Labels:
        hidden = [f"{ELLIPSIS}{index}" for index in range(widest - span, widest)]
        return tuple(label for token in term for label in (hidden if token == ELLIPSIS else [token]))

    inputs, output = tuple(map(spelled_out, equation.inputs, spans)), spelled_out(equation.output, widest)
    if len(output) > MAX_AXES:
        raise refusal(f"the result would have {len(output)} axes, and the most is {MAX_AXES}")
    return Axes(inputs, output, _extents(inputs, shapes))


def _ellipsis_span(term: Term, shape: Shape, operand: int) -> int:
    if len(shape) > MAX_AXES:
        raise refusal(f"operand {operand} has {len(shape)} axes, and the most is {MAX_AXES}")
    letters = len(term) - (ELLIPSIS in term)
    if len(shape) < letters or (len(shape) > letters and ELLIPSIS not in term):
        wanted = f"{'at least ' * (ELLIPSIS in term)}{letters}"
        raise refusal(f"{''.join(term)!r} names {wanted} axes, but operand {operand} has shape {list(shape)}")
    return len(shape) - letters


def _extents(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[str, int | None]:
    def clash(label: str, rule: str, *places: tuple[int, int]) -> ValueError:
        both = " and ".join(f"{shapes[operand][axis]} at axis {axis} of operand {operand}" for operand, axis in places)
        return refusal(f"{ELLIPSIS if label.startswith(ELLIPSIS) else label!r} is {both}, {rule}")

    extents: dict[str, int | None] = {}
    sources: dict[str, tuple[int, int]] = {}
    for operand, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for axis, (label, extent) in enumerate(zip(labels, shape, strict=True)):
            first = labels.index(label)
            pair = {extent, shape[first]}
            if len(pair) == 2 and (None not in pair or 1 in pair):
                raise clash(label, "but a diagonal needs equal extents", (operand, first), (operand, axis))
            so_far = extents.get(label, 1)
            if so_far == 1 or (so_far is None and extent != 1):
                extents[label], sources[label] = extent, (operand, axis)
            elif extent not in (1, None, so_far):
                raise clash(label, "which do not broadcast", sources[label], (operand, axis))
    return extents
