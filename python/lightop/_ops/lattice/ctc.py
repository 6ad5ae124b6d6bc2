"""The CTC loss, on raw logits."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Input, Op
from lightop._core.formula import Arguments, Extents, Formula, Maker
from lightop._core.stock import Stock

from .common import (
    BLANK,
    BLANK_IS_A_CLASS,
    CLASSES,
    FRAMES,
    INTEGERS,
    LABELS,
    LENGTHS,
    MEAN,
    RESULTS,
    SAMPLES,
    beside_logits,
    example,
    full_samples,
    is_seen_to_be_nan,
    reduced,
    reduction_arguments,
    saved_output,
)
from .samples import check_ctc_samples

__all__ = ["loss_ctc"]

ZERO_INFINITY = Attr("zero_infinity", "bool", False)


def _ctc(*, concatenated: bool, time_major: bool) -> Op:
    rows = (FRAMES, SAMPLES) if time_major else (SAMPLES, FRAMES)
    logits = Input("logits", (*rows, CLASSES), differentiable=True)
    targets = Input("targets", (LABELS,) if concatenated else (SAMPLES, LABELS), INTEGERS)
    # A sample has a column for the blank, and then one for each label.
    columns = Axes("columns", derived=LABELS.extent + (SAMPLES.extent if concatenated else 1))
    own = () if concatenated else (SAMPLES,)
    saved = (
        saved_output("stats", (*rows, 2)),
        saved_output("occupancy", (*own, FRAMES, columns)),
        saved_output("column_classes", (*own, columns), "int32"),
        saved_output("spans", (SAMPLES, 2), "int64"),
    )
    return Op(
        name="loss_ctc" + "_concatenated" * concatenated + "_batch_major" * (not time_major),
        kernel="ctc",
        inputs=(logits, targets, *LENGTHS),
        outputs=(*RESULTS, *saved),
        attrs=(BLANK, MEAN, ZERO_INFINITY, FOR_BACKWARD),
        checks=(BLANK_IS_A_CLASS,),
        switches={"time_major": time_major},
        shardable=own,
        backward=Backward(saves=(logits, targets, *saved), attrs=(MEAN,)),
    )


OPS = (*(_ctc(concatenated=joined, time_major=major) for joined in (False, True) for major in (True, False)),)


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
    integers = beside_logits("loss_ctc", logits, targets, logit_lengths, target_lengths)
    op = _CTC_OPS[1 if integers[0].ndim == 1 else 0][1 if time_major else 0]
    try:
        outputs = backend.call(op, logits, *integers, blank, mean, zero_infinity)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace(f"lightop.{op}:", "lightop.loss_ctc:")) from None
    if is_seen_to_be_nan(outputs[1]):
        frames = logits.shape[0 if time_major else 1]
        check_ctc_samples(frames, logits.shape[2], blank, *map(backend.tensors.to_numpy, integers))
    loss: Tensor = outputs[result]
    return loss


def _ctc_formula(
    stock: Stock, logits: Any, blank: int, reduction: str, zero_infinity: bool, time_major: bool, **integers: Any
) -> Any:
    targets, logit_lengths, target_lengths = beside_logits("loss_ctc", logits, **integers)
    if targets.ndim == 1:
        targets = _padded(stock, targets, target_lengths, int(target_lengths.max()))
    logits = stock.widened(logits if time_major else stock.permuted(stock.viewable(logits), [1, 0, 2]))
    losses = stock.ctc_loss(logits, targets, (logit_lengths, target_lengths), blank % logits.shape[2], zero_infinity)
    return _reduced_by_length(stock, losses, target_lengths, reduction)


def _padded(stock: Stock, concatenated: Any, lengths: Any, width: int) -> Any:
    counts = stock.cast(lengths, stock.library.int64)
    places = (counts.cumsum(0) - counts).unsqueeze(1) + stock.arange(width, concatenated)
    return concatenated[places.clip(0, concatenated.shape[0] - 1)]


def _reduced_by_length(stock: Stock, losses: Any, lengths: Any, reduction: str) -> Any:
    return reduced(losses / stock.cast(lengths, losses.dtype).clip(1) if reduction == "mean" else losses, reduction)


def _op_formula(stock: Stock, logits: Any, targets: Any, mean: bool, **others: Any) -> Any:
    if targets.ndim == 1:  # to a width that no trace or transform needs the lengths' values for
        targets = _padded(stock, targets, others["target_lengths"], targets.shape[0])
    # Padding may hold NaN, and labels that are no class.
    is_late = stock.arange(logits.shape[0 if others["time_major"] else 1], logits)[:, None] >= others["logit_lengths"]
    logits = logits.masked_fill((is_late if others["time_major"] else is_late.T)[..., None], 0.0)
    targets = targets.clip(0, logits.shape[2] - 1)
    losses = FORMULAS[0].of_op(stock, logits=logits, targets=targets, reduction="none", **others)
    return losses, _reduced_by_length(stock, losses, others["target_lengths"], "mean" if mean else "sum")


def _ctc_arguments(make: Maker, shape: Extents) -> Arguments:
    """At TxNxC, with a label for every four frames."""
    frames, samples, _ = shape = (1, *shape)[-3:]
    return full_samples(make, shape, samples, frames, -(-frames // 4))


FORMULAS = (Formula(loss_ctc, _ctc_formula, example(_ctc_arguments, (24, 3, 29), (120, 60, 240), (2, 3)), results=()),)
OP_FORMULAS = {op.name: functools.partial(_op_formula, time_major=op.switches["time_major"]) for op in OPS}
