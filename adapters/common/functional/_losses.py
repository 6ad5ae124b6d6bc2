"""The CTC and RNN-T losses, on raw logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

from ..._argument_types import type_error
from ..._loss_samples import check_ctc_samples, check_rnnt_samples
from ..._named_options import reduction_arguments
from .. import _tensors as tensors
from .._backend import Tensor, call, is_tensor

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
    result, mean = reduction_arguments("loss_ctc", reduction)
    integers = _beside_logits("loss_ctc", logits, targets, logit_lengths, target_lengths)
    op = _CTC_OPS[1 if integers[0].ndim == 1 else 0][1 if time_major else 0]
    try:
        outputs = call(op, logits, *integers, blank, mean, zero_infinity)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace(f"lightop.{op}:", "lightop.loss_ctc:")) from None
    if _is_seen_to_be_nan(outputs[1]):
        frames = logits.shape[0 if time_major else 1]
        check_ctc_samples(frames, logits.shape[2], blank, *map(tensors.to_numpy, integers))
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
    result, mean = reduction_arguments("loss_rnnt", reduction)
    integers = _beside_logits("loss_rnnt", logits, targets, logit_lengths, target_lengths)
    outputs = call("loss_rnnt", logits, *integers, blank, mean, clamp, fastemit_lambda)
    if _is_seen_to_be_nan(outputs[1]):
        _, frames, positions, classes = logits.shape
        check_rnnt_samples(frames, positions, classes, blank, *map(tensors.to_numpy, integers))
    loss: Tensor = outputs[result]
    return loss


def _is_seen_to_be_nan(total: Tensor) -> bool:
    """The kernels give an invalid sample NaN, so only then are the samples searched for a mistake."""
    value = tensors.values_at_hand(total)
    return value is not None and math.isnan(value.item())


def _beside_logits(
    op: str, logits: Tensor, targets: Any, logit_lengths: Any, target_lengths: Any
) -> tuple[Tensor, Tensor, Tensor]:
    if not is_tensor(logits):
        raise type_error(op, "logits", "a tensor", logits)
    return (
        _as_tensor(op, "targets", targets, logits),
        _as_tensor(op, "logit_lengths", logit_lengths, logits),
        _as_tensor(op, "target_lengths", target_lengths, logits),
    )


def _as_tensor(op: str, name: str, values: Any, logits: Tensor) -> Tensor:
    if is_tensor(values):
        return tensors.sent_from_host(values, logits)
    if not isinstance(values, (list, tuple)):
        raise type_error(op, name, "a tensor, a list or a tuple", values)
    rows = values if values and all(isinstance(row, (list, tuple)) for row in values) else [values]
    for row in rows:
        if len(row) != len(rows[0]):
            raise ValueError(f"lightop.{op}: {name} must have rows of one length, got {len(rows[0])} and {len(row)}")
        for value in row:
            if not isinstance(value, (int, Integral)):
                raise type_error(op, f"each of {name}", "an integer", value)
    return tensors.from_integers(values, logits)
