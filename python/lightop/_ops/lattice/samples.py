"""Says what is wrong with a sample that a loss's kernel found invalid, by common_kernels/lattice/problem.h."""

from lightop._core.backend import Array


def check_ctc_samples(
    frames: int, classes: int, blank: int, targets: Array, logit_lengths: Array, target_lengths: Array
) -> None:
    op, start = "loss_ctc", 0
    for sample, length in enumerate(target_lengths.tolist()):
        labels = targets[start:] if targets.ndim == 1 else targets[sample]
        _check_length(op, "logit_lengths", sample, logit_lengths[sample], 0, frames)
        _check_length(op, "target_lengths", sample, length, 0, len(labels))
        _check_labels(op, sample, labels[:length], classes, blank)
        start += length


def check_rnnt_samples(
    frames: int, positions: int, classes: int, blank: int, targets: Array, logit_lengths: Array, target_lengths: Array
) -> None:
    op = "loss_rnnt"
    for sample, length in enumerate(target_lengths.tolist()):
        _check_length(op, "logit_lengths", sample, logit_lengths[sample], 1, frames)
        _check_length(op, "target_lengths", sample, length, 0, min(targets.shape[1], positions - 1))
        _check_labels(op, sample, targets[sample, :length], classes, blank)


def _check_length(op: str, name: str, sample: int, length: int, least: int, most: int) -> None:
    if not least <= length <= most:
        raise ValueError(f"lightop.{op}: {name} must be from {least} to {most} for sample {sample}, got {length}")


def _check_labels(op: str, sample: int, labels: Array, classes: int, blank: int) -> None:
    blank %= classes
    for position, label in enumerate(labels.tolist()):
        if not 0 <= label < classes or label == blank:
            raise ValueError(
                f"lightop.{op}: targets must be from 0 to {classes - 1} and not the blank, {blank}, "
                f"for sample {sample}, got {label} at position {position}"
            )
