"""The losses as layers."""

from __future__ import annotations

from collections.abc import Sequence

from lightop._core.backend import Tensor
from lightop._core.layers import Layer

from . import ops
from .ops import reduction_arguments

__all__ = ["CTCLoss", "RNNTLoss"]


class _Loss(Layer):
    def __init__(self, blank: int, reduction: str) -> None:
        super().__init__()
        reduction_arguments(type(self).__name__, reduction)
        self.blank = blank
        self.reduction = reduction

    def extra_repr(self) -> str:
        return f"blank={self.blank}, reduction={self.reduction!r}"


class CTCLoss(_Loss):
    """`loss_ctc`, on raw logits. It cannot clamp its gradient, so `clamp` must not be positive."""

    def __init__(
        self,
        blank: int = 0,
        clamp: float = -1.0,
        reduction: str = "mean",
        logits_time_major: bool = True,
        zero_infinity: bool = False,
    ) -> None:
        super().__init__(blank, reduction)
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
        return ops.loss_ctc(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
            time_major=self.logits_time_major,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, logits_time_major={self.logits_time_major}, zero_infinity={self.zero_infinity}"


class RNNTLoss(_Loss):
    """`loss_rnnt`, on raw logits."""

    def __init__(
        self, blank: int = 0, clamp: float = -1.0, reduction: str = "mean", fastemit_lambda: float = 0.0
    ) -> None:
        super().__init__(blank, reduction)
        self.clamp = float(clamp)
        self.fastemit_lambda = float(fastemit_lambda)

    def forward(
        self,
        logits: Tensor,
        targets: Tensor | Sequence[Sequence[int]],
        logit_lengths: Tensor | Sequence[int],
        target_lengths: Tensor | Sequence[int],
    ) -> Tensor:
        return ops.loss_rnnt(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            blank=self.blank,
            reduction=self.reduction,
            clamp=self.clamp,
            fastemit_lambda=self.fastemit_lambda,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, clamp={self.clamp}, fastemit_lambda={self.fastemit_lambda}"
