"""The losses as layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import Layer
from lightop._ops.positions import ambiguous

from . import ctc, rnnt
from .common import reduction_arguments

__all__ = ["CTCLoss", "RNNTLoss"]


class _Loss(Layer):
    check_lengths = False

    def __init__(self, blank: int, reduction: str, check_lengths: bool) -> None:
        super().__init__()
        reduction_arguments(type(self).__name__, reduction)
        self.blank = blank
        self.reduction = reduction
        self.check_lengths = check_lengths

    def _require_longest(self, name: str, lengths: Any, extents: Sequence[int]) -> None:
        """`check_lengths` refuses padding that no sample needs. It reads only lengths that are on the host."""
        values = self._backend.tensors.values_at_hand(lengths) if self._backend.is_tensor(lengths) else lengths
        if values is None or len(values) == 0:
            return
        for extent in extents:
            if extent not in (max(values), -1):  # -1 is Paddle's unknown extent
                raise ValueError(
                    f"lightop.{type(self).__name__}: with check_lengths, the longest of {name} must be the padded "
                    f"length, {extent}, got {max(values)}"
                )

    def _padded_length(self, targets: Any) -> list[int]:
        """Concatenated targets have none."""
        if self._backend.is_tensor(targets):
            return list(targets.shape)[1:]
        return [len(row) for row in targets[:1] if isinstance(row, Sequence)]

    def extra_repr(self) -> str:
        return f"blank={self.blank}, reduction={self.reduction!r}" + ", check_lengths=True" * bool(self.check_lengths)


class CTCLoss(_Loss):
    """`loss_ctc`, on raw logits. It cannot clamp its gradient, so `clamp` must not be positive."""

    def __init__(
        self,
        blank: int = 0,
        clamp: float = -1.0,
        reduction: str = "mean",
        logits_time_major: bool = True,
        *refused: object,
        zero_infinity: bool = False,
        check_lengths: bool = False,
    ) -> None:
        if refused:
            raise ambiguous(self, 4, refused[0], "zero_infinity", "check_lengths")
        super().__init__(blank, reduction, check_lengths)
        if not clamp <= 0:
            raise ValueError(f"lightop.{type(self).__name__}: clamp must not be positive, got {clamp}")
        self.logits_time_major = logits_time_major
        self.zero_infinity = zero_infinity

    def forward(
        self,
        logits: Tensor,
        targets: Tensor | Sequence[int] | Sequence[Sequence[int]],
        logit_lengths: Tensor | Sequence[int],
        target_lengths: Tensor | Sequence[int],
    ) -> Tensor:
        loss = ctc.loss_ctc(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
            time_major=self.logits_time_major,
        )
        if self.check_lengths:
            self._require_longest("logit_lengths", logit_lengths, [logits.shape[0 if self.logits_time_major else 1]])
            self._require_longest("target_lengths", target_lengths, self._padded_length(targets))
        return loss

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, logits_time_major={self.logits_time_major}, zero_infinity={self.zero_infinity}"


class RNNTLoss(_Loss):
    """`loss_rnnt`, on raw logits."""

    def __init__(
        self,
        blank: int = 0,
        clamp: float = -1.0,
        reduction: str = "mean",
        *refused: object,
        fastemit_lambda: float = 0.0,
        check_lengths: bool = False,
    ) -> None:
        if refused:
            raise ambiguous(self, 3, refused[0], "fastemit_lambda", "check_lengths")
        super().__init__(blank, reduction, check_lengths)
        self.clamp = float(clamp)
        self.fastemit_lambda = float(fastemit_lambda)

    def forward(
        self,
        logits: Tensor,
        targets: Tensor | Sequence[Sequence[int]],
        logit_lengths: Tensor | Sequence[int],
        target_lengths: Tensor | Sequence[int],
    ) -> Tensor:
        loss = rnnt.loss_rnnt(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            blank=self.blank,
            reduction=self.reduction,
            clamp=self.clamp,
            fastemit_lambda=self.fastemit_lambda,
        )
        if self.check_lengths:
            self._require_longest("logit_lengths", logit_lengths, [logits.shape[1]])
            self._require_longest(
                "target_lengths", target_lengths, [max(logits.shape[2] - 1, -1), *self._padded_length(targets)]
            )
        return loss

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, clamp={self.clamp}, fastemit_lambda={self.fastemit_lambda}"
