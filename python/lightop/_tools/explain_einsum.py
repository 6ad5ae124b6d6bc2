"""A plan in words, for `lightop explain`."""

import math
from collections.abc import Sequence

from lightop._core.table import aligned
from lightop._ops.einsum.draft import flat
from lightop._ops.einsum.layout import ABILITIES
from lightop._ops.einsum.planner import Plan, make_plan
from lightop._ops.einsum.steps import Copy, Groups, GuardGradient, Matmul, Multiply, Product, Step, Sum

from . import spelling


def explain_einsum(equation: str, shape_words: Sequence[str], framework: str) -> str:
    """For dense operands."""
    shapes = tuple(map(_parse_shape, spelling.shape_texts(shape_words)))
    plan = make_plan(equation, shapes, (None,) * len(shapes), ABILITIES[framework])
    held = dict(enumerate(plan.inputs))
    lines = [["step", "of", "gives", "shape", "FLOPs", "copied"]]
    for step in plan.steps:
        if not isinstance(step, GuardGradient):
            counts = (f"{count:,}" if count else "" for count in (flops(plan, step), copied(plan, step)))
            shape = "x".join(str(_size(plan, axis)) for axis in step.axes) or "scalar"
            result = _tensor(step.slot, step.axes)
            lines.append([type(step).__name__.lower(), _sources(step, held), result, shape, *counts])
        held[step.slot] = step.axes
    copies = [copied(plan, step) for step in plan.steps if isinstance(step, Copy)]
    return (
        f"{equation} on {framework}\n{aligned(lines, text_columns=4)}\n"
        f"FLOPs: {sum(flops(plan, step) for step in plan.steps):,}\n"
        f"Copies: {len(copies)}" + f", of {sum(copies):,} elements in all" * bool(copies)
    )


def flops(plan: Plan, step: Step) -> int:
    if isinstance(step, Matmul | Sum):
        return _size(plan, flat(step.axes) + step.summed) * (2 if isinstance(step, Matmul) else 1)
    return _size(plan, flat(step.axes)) if isinstance(step, Multiply) else 0


def copied(plan: Plan, step: Step) -> int:
    return _size(plan, flat(step.axes)) if isinstance(step, Copy) else 0


def _parse_shape(word: str) -> tuple[int, ...]:
    shape = () if word.lower() in ("scalar", "()", "[]") else spelling.extents(word)
    if shape is None:
        raise ValueError(f"a shape must be extents, such as 384x128, or the word scalar; got {word!r}")
    return shape


def _size(plan: Plan, labels: Sequence[str]) -> int:
    return math.prod(plan.extents[label] for label in labels)


def _tensor(slot: int, axes: Groups) -> str:
    return f"x{slot}[{', '.join(' '.join(axis) or '1' for axis in axes)}]"


def _sources(step: Step, held: dict[int, Groups]) -> str:
    if not isinstance(step, Product):
        return _tensor(step.slot, held[step.slot])
    left, right = _tensor(step.left, held[step.left]), _tensor(step.right, held[step.right])
    if isinstance(step, Matmul):
        return f"{left}{'.T' * step.transpose_left} @ {right}{'.T' * step.transpose_right}"
    return f"{left} * {right}"
