"""Workloads for the losses: CTC at TxNxC, with a label for every four frames, and RNN-T at NxTx(U+1)xV.

Every sample has the full lengths, and leading axes that a shape leaves out have one element.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .workload import Primitives, Shape, Tensors, Workload

_FRAMES_PER_LABEL = 4
_IMPOSSIBLE = -1e30  # a log-probability. -inf would make gradients NaN


def composed_rnnt_loss(host: Any, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
    """In elementary operators, a frame at a time, for full lengths and blank 0."""
    library, log_probs = host.library, host.functional.log_softmax(host.widened(logits), -1)
    _, frames, positions, classes = logits.shape
    order = host.integers(np.arange(positions))
    is_label = (targets.unsqueeze(-1) == host.integers(np.arange(classes, dtype=np.int32))).to(log_probs.dtype)
    emitted = (log_probs[:, :, :-1] * is_label.unsqueeze(1)).sum(-1)
    blanks = log_probs[:, :, :, 0]
    reached = library.concat([library.zeros_like(blanks[:, :, :1]), emitted.cumsum(-1)], -1)
    backwards = (order.unsqueeze(1) < order).to(log_probs.dtype) * _IMPOSSIBLE
    alpha = reached[:, 0]
    for frame in range(1, frames):
        entered = alpha + blanks[:, frame - 1] - reached[:, frame]
        alpha = reached[:, frame] + library.logsumexp(entered.unsqueeze(1) + backwards, -1)
    return -(alpha + blanks[:, -1])[:, -1]


def _workload(op: str, default_shape: Shape, extents: Callable[..., tuple[int, int, int]]) -> Workload:
    """`extents` gives the samples, frames and labels from the logits' leading extents."""

    def whole(shape: Shape) -> Shape:
        return (1,) * (len(default_shape) - len(shape)) + shape

    def integers(shape: Shape) -> dict[str, Any]:
        samples, frames, labels = extents(*whole(shape)[:-1])
        if shape[-1] < 2:
            raise ValueError(f"{op} needs at least 2 classes, got {shape[-1]}")
        return {
            "targets": np.random.default_rng(0).integers(1, shape[-1], (samples, labels), np.int32),
            "logit_lengths": np.full(samples, frames, np.int32),
            "target_lengths": np.full(samples, labels, np.int32),
        }

    def formula(use: Primitives, t: Tensors, p: float) -> Any:
        return use.ctc_loss(**t) if op == "loss_ctc" else use.rnnt_loss(**t)

    return Workload(
        op,
        lambda shape: {"logits": whole(shape)},
        formula,
        3,
        default_shape,
        options=lambda shape: {"blank": 0, "reduction": "none"},
        min_rank=2,
        max_rank=len(default_shape),
        integers=integers,
        result_dtype="float32",
        peers_synchronize=True,
    )


LOSSES = (
    _workload("loss_ctc", (120, 60, 240), lambda frames, samples: (samples, frames, -(-frames // _FRAMES_PER_LABEL))),
    _workload("loss_rnnt", (10, 30, 21, 4000), lambda samples, frames, positions: (samples, frames, positions - 1)),
)
