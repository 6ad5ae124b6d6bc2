"""The RNN-T loss, on raw logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op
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
from .samples import check_rnnt_samples

__all__ = ["loss_rnnt"]

CLAMP = Attr("clamp", "float", -1.0)
FASTEMIT = Attr("fastemit_lambda", "float", 0.0)


def _rnnt() -> Op:
    cells = (SAMPLES, FRAMES, Axes("positions"))
    logits = Input("logits", (*cells, CLASSES), differentiable=True)
    targets = Input("targets", (SAMPLES, LABELS), INTEGERS)
    stats = saved_output("stats", (*cells, 4))
    return Op(
        name="loss_rnnt",
        kernel="rnnt",
        inputs=(logits, targets, *LENGTHS),
        outputs=(*RESULTS, stats),
        attrs=(BLANK, MEAN, CLAMP, FASTEMIT, FOR_BACKWARD),
        checks=(
            BLANK_IS_A_CLASS,
            Check(CLAMP.equals(CLAMP), "clamp", "be a number", CLAMP),
            Check((FASTEMIT >= 0) & FASTEMIT.is_finite(), "fastemit_lambda", "be finite and not negative", FASTEMIT),
        ),
        shardable=(SAMPLES,),
        backward=Backward(saves=(logits, targets, stats), attrs=(BLANK, MEAN, CLAMP)),
    )


OPS = (_rnnt(),)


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
    integers = beside_logits("loss_rnnt", logits, targets, logit_lengths, target_lengths)
    outputs = backend.call("loss_rnnt", logits, *integers, blank, mean, clamp, fastemit_lambda)
    if is_seen_to_be_nan(outputs[1]):
        _, frames, positions, classes = logits.shape
        check_rnnt_samples(frames, positions, classes, blank, *map(backend.tensors.to_numpy, integers))
    loss: Tensor = outputs[result]
    return loss


def _rnnt_formula(
    stock: Stock, logits: Any, blank: int, reduction: str, clamp: float, fastemit_lambda: float, **integers: Any
) -> Any:
    targets, *lengths = beside_logits("loss_rnnt", logits, **integers)
    logits, blank = stock.widened(logits), blank % logits.shape[3]
    if clamp <= 0 or not stock.may_need_gradient([logits]):
        return reduced(_losses(stock, logits, targets, lengths, blank, fastemit_lambda), reduction)
    # The gradient is taken now and limited, and a term that is zero hands it on.
    losses, gradient = stock.with_gradient(
        lambda x: _losses(stock, x, targets, lengths, blank, fastemit_lambda), logits
    )
    carrier = (logits - logits.detach()) * gradient.detach().clip(-clamp, clamp)
    return reduced(losses.detach() + carrier.sum([1, 2, 3]), reduction)


def _op_formula(stock: Stock, logits: Any, mean: bool, **others: Any) -> Any:
    is_late = stock.arange(logits.shape[1], logits) >= others["logit_lengths"][:, None]
    is_past = stock.arange(logits.shape[2], logits) > others["target_lengths"][:, None]
    logits = logits.masked_fill(is_late[:, :, None, None] | is_past[:, None, :, None], 0.0)  # padding may hold NaN
    losses = FORMULAS[0].of_op(stock, logits=logits, reduction="none", **others)
    return losses, reduced(losses, "mean" if mean else "sum")


def _losses(stock: Stock, logits: Any, targets: Any, lengths: list[Any], blank: int, fastemit: float) -> Any:
    if not fastemit and stock.offers("rnnt_loss", logits):
        frames, labels = [backend_of(logits).tensors.to_numpy(each).tolist() for each in lengths]
        if min(frames) > 1 and min(labels) > 0:  # torchaudio's GPU kernel writes no cost for any other sample
            if (max(frames), max(labels) + 1) != tuple(logits.shape[1:3]):
                logits = logits[:, : max(frames), : max(labels) + 1].contiguous()
            integers = [stock.cast(each, stock.library.int32) for each in (targets[:, : max(labels)], *lengths)]
            return stock.rnnt_loss(logits, integers[0].contiguous(), (integers[1], integers[2]), blank)
    return _composed_losses(stock, logits, targets, lengths[0], lengths[1], blank, fastemit)


def _composed_losses(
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


def _rnnt_arguments(make: Maker, shape: Extents) -> Arguments:
    """At NxTx(U+1)xV."""
    samples, frames, positions, _ = shape = (1, 1, *shape)[-4:]
    return full_samples(make, shape, samples, frames, positions - 1)


FORMULAS = (
    Formula(loss_rnnt, _rnnt_formula, example(_rnnt_arguments, (3, 9, 5, 29), (10, 30, 21, 4000), (2, 4)), results=()),
)
OP_FORMULAS = {"loss_rnnt": _op_formula}
