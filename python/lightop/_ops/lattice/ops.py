"""The CTC and RNN-T losses, on raw logits. common_kernels/lattice/problem.h says what they make of each sample.

Each gives every sample's loss and their sum or mean, and both are differentiable. Forward does all the work on the
lattice, and what it saves is private to the device that made it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from lightop._core.arguments import choose, type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker, moves
from lightop._core.stock import Stock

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


def _ctc_formula(
    stock: Stock, logits: Any, blank: int, reduction: str, zero_infinity: bool, time_major: bool, **integers: Any
) -> Any:
    targets, logit_lengths, target_lengths = _beside_logits("loss_ctc", logits, **integers)
    if targets.ndim == 1:
        counts = stock.cast(target_lengths, stock.library.int64)
        places = (counts.cumsum(0) - counts).unsqueeze(1) + stock.arange(int(counts.max()), logits)
        targets = targets[places.clip(0, targets.shape[0] - 1)]
    logits = stock.widened(logits if time_major else stock.permuted(stock.viewable(logits), [1, 0, 2]))
    losses = stock.ctc_loss(logits, targets, (logit_lengths, target_lengths), blank % logits.shape[2], zero_infinity)
    return _reduced(
        losses / stock.cast(target_lengths, losses.dtype).clip(1) if reduction == "mean" else losses, reduction
    )


def _rnnt_formula(
    stock: Stock, logits: Any, blank: int, reduction: str, clamp: float, fastemit_lambda: float, **integers: Any
) -> Any:
    targets, *lengths = _beside_logits("loss_rnnt", logits, **integers)
    logits, blank = stock.widened(logits), blank % logits.shape[3]

    def losses_of(logits: Any) -> Any:
        if not fastemit_lambda and stock.offers("rnnt_loss", logits):
            frames, labels = [backend_of(logits).tensors.to_numpy(each).tolist() for each in lengths]
            if min(frames) > 1 and min(labels) > 0:  # GPU kernels in the style of warp-rnnt skip a lattice of one line
                return stock_losses(logits, max(frames), max(labels))
        return _transducer_losses(stock, logits, targets, lengths[0], lengths[1], blank, fastemit_lambda)

    def stock_losses(logits: Any, frames: int, labels: int) -> Any:
        if (frames, labels + 1) != tuple(logits.shape[1:3]):
            logits = logits[:, :frames, : labels + 1].contiguous()
        narrow = [stock.cast(each, stock.library.int32).contiguous() for each in (targets[:, :labels], *lengths)]
        return stock.rnnt_loss(logits, narrow[0], (narrow[1], narrow[2]), blank)

    if clamp <= 0 or not stock.may_need_gradient([logits]):
        return _reduced(losses_of(logits), reduction)
    # The gradient is taken now and limited, and a term that is zero hands it on.
    losses = losses_of(copy := logits * 1)
    (gradient,) = stock.gradients([losses], [copy], [stock.library.ones_like(losses)])
    carrier = (logits - logits.detach()) * gradient.detach().clip(-clamp, clamp)
    return _reduced(losses.detach() + carrier.sum([1, 2, 3]), reduction)


def _transducer_losses(
    stock: Stock, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any, blank: int, fastemit: float
) -> Any:
    """A frame at a time. Within one, the recursion over the labels is a cumulative log-sum."""
    library, (samples, frames, positions, classes) = stock.library, logits.shape
    norms = library.logsumexp(logits, -1)
    labels = library.concat([targets, targets.new_zeros([samples, positions])], 1)[:, :positions]
    labels = stock.cast(labels, library.int64).clip(0, classes - 1).reshape([samples, 1, positions, 1])
    emitted = stock.gather(logits, 3, labels.tile([1, frames, 1, 1])).squeeze(3) - norms
    emitted = emitted + fastemit * (emitted - emitted.detach())
    climbs, blanks = emitted.cumsum(2) - emitted, logits[:, :, :, blank] - norms
    leaving = [climbs[:, 0] + blanks[:, 0]]
    for frame in range(1, frames):
        climb = climbs[:, frame]
        leaving.append(climb + _cumulative_log_sum(stock, leaving[-1] - climb) + blanks[:, frame])
    ends = stock.cast(logit_lengths - 1, library.int64) * positions + stock.cast(target_lengths, library.int64)
    return -stock.gather(library.concat(leaving, 1), 1, ends.unsqueeze(1)).squeeze(1)


def _cumulative_log_sum(stock: Stock, rows: Any) -> Any:
    if stock.offers("logcumsumexp", rows):
        return stock.logcumsumexp(rows)
    order = stock.arange(rows.shape[1], rows)
    later = stock.cast(order.unsqueeze(1) < order, rows.dtype) * -1e30  # -inf would make gradients NaN
    return stock.library.logsumexp(rows.unsqueeze(1) + later, -1)


def _reduced(losses: Any, reduction: str) -> Any:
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


def _ctc_arguments(make: Maker, shape: Extents) -> Arguments:
    """At TxNxC, with a label for every four frames."""
    frames, samples, _ = shape = (1, *shape)[-3:]
    return full_samples(make, shape, samples, frames, -(-frames // 4))


def _rnnt_arguments(make: Maker, shape: Extents) -> Arguments:
    """At NxTx(U+1)xV."""
    samples, frames, positions, _ = shape = (1, 1, *shape)[-4:]
    return full_samples(make, shape, samples, frames, positions - 1)


_example = functools.partial(Example, floor=moves(3), peers_synchronize=True)
FORMULAS = (
    Formula(loss_ctc, _ctc_formula, _example(_ctc_arguments, (24, 3, 29), (120, 60, 240), (2, 3)), results=()),
    Formula(loss_rnnt, _rnnt_formula, _example(_rnnt_arguments, (3, 9, 5, 29), (10, 30, 21, 4000), (2, 4)), results=()),
)
