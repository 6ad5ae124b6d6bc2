"""What the losses share. common_kernels/lattice/problem.h says what they make of each sample.

Each gives every sample's loss and their sum or mean, and both are differentiable. Forward does all the work on the
lattice, and what it saves is private to the device that made it.
"""

from __future__ import annotations

import functools
import math
from numbers import Integral
from typing import Any

from lightop._core.arguments import choose, type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Check, Input, Output, Shape
from lightop._core.formula import Arguments, Example, Extents, Maker, moves

BLANK = Attr("blank", "int")
MEAN = Attr("mean", "bool", False)

SAMPLES, FRAMES, CLASSES, LABELS = Axes("samples"), Axes("frames"), Axes("classes"), Axes("labels")
INTEGERS = ("int32", "int64")
LENGTHS = tuple(Input(name, (SAMPLES,), INTEGERS) for name in ("logit_lengths", "target_lengths"))
RESULTS = tuple(
    Output(name, shape, ("float32",), differentiable=True) for name, shape in (("losses", (SAMPLES,)), ("loss", ()))
)
BLANK_IS_A_CLASS = Check(
    (CLASSES.extent * -1 <= BLANK) & (CLASSES.extent > BLANK),
    "blank",
    ("name one of the ", CLASSES.extent, " classes"),
    BLANK,
)


def saved_output(name: str, shape: Shape, dtype: str = "float32") -> Output:
    return Output(name, shape, (dtype,), produced_if=FOR_BACKWARD)


def is_seen_to_be_nan(total: Tensor) -> bool:
    """The kernels give an invalid sample NaN, so only then are the samples searched for a mistake."""
    value = backend_of(total).tensors.values_at_hand(total)
    return value is not None and math.isnan(value.item())


def beside_logits(
    op: str, logits: Tensor, targets: Any, logit_lengths: Any, target_lengths: Any
) -> tuple[Tensor, Tensor, Tensor]:
    if not backend_of(logits).is_tensor(logits):
        raise type_error(op, "logits", "a tensor", logits)
    return (
        _as_tensor(op, "targets", targets, logits),
        _as_tensor(op, "logit_lengths", logit_lengths, logits),
        _as_tensor(op, "target_lengths", target_lengths, logits),
    )


def _as_tensor(op: str, name: str, values: Any, logits: Tensor) -> Tensor:
    backend = backend_of(logits)
    if backend.is_tensor(values):
        return backend.tensors.sent_from_host(values, logits)
    if not isinstance(values, (list, tuple)):
        raise type_error(op, name, "a tensor, a list or a tuple", values)
    rows = values if values and all(isinstance(row, (list, tuple)) for row in values) else [values]
    for row in rows:
        if len(row) != len(rows[0]):
            raise ValueError(f"lightop.{op}: {name} must have rows of one length, got {len(rows[0])} and {len(row)}")
        for value in row:
            if not isinstance(value, (int, Integral)):
                raise type_error(op, f"each of {name}", "an integer", value)
    return backend.tensors.from_integers(values, logits)


_REDUCTIONS = {"none": (0, False), "sum": (1, False), "mean": (1, True)}


def reduction_arguments(op: str, reduction: str) -> tuple[int, bool]:
    """Which of a loss op's results to return, and its `mean`."""
    return choose(op, "reduction", reduction, _REDUCTIONS)


def reduced(losses: Any, reduction: str) -> Any:
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def full_samples(make: Maker, shape: Extents, samples: int, frames: int, labels: int) -> Arguments:
    """A loss's arguments, with every sample at the full lengths."""
    if shape[-1] < 2:
        raise ValueError(f"a loss needs at least 2 classes, got {shape[-1]}")
    return {
        "logits": make.normal(shape),
        "targets": make.integers((samples, labels), 1, shape[-1]),
        "logit_lengths": make.integers((samples,), frames, frames + 1),
        "target_lengths": make.integers((samples,), labels, labels + 1),
        "blank": 0,
        "reduction": "none",
    }


example = functools.partial(Example, floor=moves(3), peers_synchronize=True)
