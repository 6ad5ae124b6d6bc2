"""The CTC and RNN-T losses, on raw logits. common_kernels/lattice/problem.h says what they make of each sample.

Each gives every sample's loss and their sum or mean, and both are differentiable. Forward does all the work on the
lattice, and what it saves is private to the device that made it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from lightop._core.arguments import choose, type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape

from .samples import check_ctc_samples, check_rnnt_samples

__all__ = ["loss_ctc", "loss_rnnt"]


BLANK = Attr("blank", "int")
MEAN = Attr("mean", "bool", False)
ZERO_INFINITY = Attr("zero_infinity", "bool", False)
CLAMP = Attr("clamp", "float", -1.0)
FASTEMIT = Attr("fastemit_lambda", "float", 0.0)

SAMPLES, FRAMES, CLASSES, LABELS = Axes("samples"), Axes("frames"), Axes("classes"), Axes("labels")
_INTEGERS = ("int32", "int64")
_LENGTHS = tuple(Input(name, (SAMPLES,), _INTEGERS) for name in ("logit_lengths", "target_lengths"))
_RESULTS = tuple(
    Output(name, shape, ("float32",), differentiable=True) for name, shape in (("losses", (SAMPLES,)), ("loss", ()))
)
_BLANK_IS_A_CLASS = Check(
    (CLASSES.extent * -1 <= BLANK) & (CLASSES.extent > BLANK),
    "blank",
    ("name one of the ", CLASSES.extent, " classes"),
    BLANK,
)


def _saved(name: str, shape: Shape, dtype: str = "float32") -> Output:
    return Output(name, shape, (dtype,), produced_if=FOR_BACKWARD)


def _ctc(*, concatenated: bool, time_major: bool) -> Op:
    rows = (FRAMES, SAMPLES) if time_major else (SAMPLES, FRAMES)
    logits = Input("logits", (*rows, CLASSES), differentiable=True)
    targets = Input("targets", (LABELS,) if concatenated else (SAMPLES, LABELS), _INTEGERS)
    # A sample has a column for the blank, and then one for each label.
    columns = Axes("columns", derived=LABELS.extent + (SAMPLES.extent if concatenated else 1))
    own = () if concatenated else (SAMPLES,)
    saved = (
        _saved("stats", (*rows, 2)),
        _saved("occupancy", (*own, FRAMES, columns)),
        _saved("column_classes", (*own, columns), "int32"),
        _saved("spans", (SAMPLES, 2), "int64"),
    )
    return Op(
        name="loss_ctc" + "_concatenated" * concatenated + "_batch_major" * (not time_major),
        kernel="ctc",
        inputs=(logits, targets, *_LENGTHS),
        outputs=(*_RESULTS, *saved),
        attrs=(BLANK, MEAN, ZERO_INFINITY, FOR_BACKWARD),
        checks=(_BLANK_IS_A_CLASS,),
        switches={"time_major": time_major},
        shardable=own,
        backward=Backward(saves=(logits, targets, *saved), attrs=(MEAN,)),
    )


def _rnnt() -> Op:
    cells = (SAMPLES, FRAMES, Axes("positions"))
    logits = Input("logits", (*cells, CLASSES), differentiable=True)
    targets = Input("targets", (SAMPLES, LABELS), _INTEGERS)
    stats = _saved("stats", (*cells, 4))
    return Op(
        name="loss_rnnt",
        kernel="rnnt",
        inputs=(logits, targets, *_LENGTHS),
        outputs=(*_RESULTS, stats),
        attrs=(BLANK, MEAN, CLAMP, FASTEMIT, FOR_BACKWARD),
        checks=(
            _BLANK_IS_A_CLASS,
            Check(CLAMP.equals(CLAMP), "clamp", "be a number", CLAMP),
            Check((FASTEMIT >= 0) & FASTEMIT.is_finite(), "fastemit_lambda", "be finite and not negative", FASTEMIT),
        ),
        shardable=(SAMPLES,),
        backward=Backward(saves=(logits, targets, stats), attrs=(BLANK, MEAN, CLAMP)),
    )


OPS = (*(_ctc(concatenated=joined, time_major=major) for joined in (False, True) for major in (True, False)), _rnnt())


# By whether the targets are concatenated, and then by whether the logits are time-major.
_CTC_OPS = (("loss_ctc_batch_major", "loss_ctc"), ("loss_ctc_concatenated_batch_major", "loss_ctc_concatenated"))


def loss_ctc(
    logits: Tensor,
    targets: Tensor | Sequence[int] | Sequence[Sequence[int]],
    logit_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    *,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    time_major: bool = True,
) -> Tensor:
    """The CTC loss, in float32, of raw logits [T, N, C], or [N, T, C] without `time_major`.

    `targets` are padded, [N, S], or concatenated. A negative `blank` counts from the end. `reduction` is "none", "sum"
    or "mean", which first divides each loss by its target's length. A target that does not fit in its frames has an
    infinite loss, unless `zero_infinity` makes that and its gradient zero.
    """
    backend = backend_of(logits)
    result, mean = reduction_arguments("loss_ctc", reduction)
    integers = _beside_logits("loss_ctc", logits, targets, logit_lengths, target_lengths)
    op = _CTC_OPS[1 if integers[0].ndim == 1 else 0][1 if time_major else 0]
    try:
        outputs = backend.call(op, logits, *integers, blank, mean, zero_infinity)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace(f"lightop.{op}:", "lightop.loss_ctc:")) from None
    if _is_seen_to_be_nan(outputs[1]):
        frames = logits.shape[0 if time_major else 1]
        check_ctc_samples(frames, logits.shape[2], blank, *map(backend.tensors.to_numpy, integers))
    loss: Tensor = outputs[result]
    return loss


def loss_rnnt(
    logits: Tensor,
    targets: Tensor | Sequence[Sequence[int]],
    logit_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    *,
    blank: int,
    reduction: str = "mean",
    clamp: float = -1.0,
    fastemit_lambda: float = 0.0,
) -> Tensor:
    """The RNN-T loss, in float32, of raw logits [N, T, U + 1, V] and padded `targets` [N, U].

    A negative `blank` counts from the end. `reduction` is "none", "sum" or "mean". A positive `clamp` limits each
    element of a sample's gradient, before the incoming gradient scales it. FastEmit scales the gradient of label
    transitions by `1 + fastemit_lambda`, and leaves the loss as it is.
    """
    backend = backend_of(logits)
    result, mean = reduction_arguments("loss_rnnt", reduction)
    integers = _beside_logits("loss_rnnt", logits, targets, logit_lengths, target_lengths)
    outputs = backend.call("loss_rnnt", logits, *integers, blank, mean, clamp, fastemit_lambda)
    if _is_seen_to_be_nan(outputs[1]):
        _, frames, positions, classes = logits.shape
        check_rnnt_samples(frames, positions, classes, blank, *map(backend.tensors.to_numpy, integers))
    loss: Tensor = outputs[result]
    return loss


def _is_seen_to_be_nan(total: Tensor) -> bool:
    """The kernels give an invalid sample NaN, so only then are the samples searched for a mistake."""
    value = backend_of(total).tensors.values_at_hand(total)
    return value is not None and math.isnan(value.item())


def _beside_logits(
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
