"""Several checkpoints as one, whose output channels are theirs in turn: a gate's and an up projection's."""

from collections.abc import Sequence

import numpy as np

from lightop._core.backend import Array

from .arrays import library_of
from .checkpoint import Checkpoint, refusal


class Joined(Checkpoint):
    def __init__(self, parts: Sequence[Checkpoint], ins: int) -> None:
        """`ins` leaves out the padding of each row's last word."""
        first = parts[0]
        self._parts, self.ins, self.outs = parts, ins, sum(part.outs for part in parts)
        self.experts, self.groups, self.scale = first.experts, first.groups, first.scale
        self.bits, self.is_fp8 = first.bits, first.is_fp8

    def values(self, expert: int) -> Array:
        parts = [part.values(expert)[:, : self.ins] for part in self._parts]
        return parts[0] if len(parts) == 1 else library_of(parts[0]).concatenate(parts)

    def scales(self, expert: int) -> Array:
        return np.concatenate([part.scales(expert) for part in self._parts])

    def zeros(self, expert: int) -> Array:
        return np.concatenate([part.zeros(expert) for part in self._parts])

    def require_true_gptq_version(self) -> None:
        for part in self._parts:
            part.require_true_gptq_version()

    def group_indices(self, expert: int) -> Array | None:
        first, *others = (part.group_indices(expert) for part in self._parts)
        if not all(np.array_equal(first, other) for other in others):  # type: ignore[arg-type]
            raise refusal("g_idx", "be the same for the gate and the up projection", f"two in expert {expert}")
        return first
