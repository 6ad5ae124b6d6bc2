"""Turns `p`, `training` and `seed` into the arguments of a random op."""

from __future__ import annotations

from numbers import Integral, Real

from ..._argument_types import type_error
from .._backend import Tensor, draw_seed, is_tensor

_INT64_LIMIT = 1 << 63


def mask_arguments(op: str, x: Tensor, p: float, training: bool, seed: int | None) -> tuple[Tensor | None, float, int]:
    """Returns the seed tensor, the probability in force and the fixed seed."""
    if not isinstance(p, (float, Real)):
        raise type_error(op, "p", "a number", p)
    if not training and 0 <= p <= 1:  # any other p goes on to the core, which refuses it
        p = 0.0
    if seed is None:
        if p > 0 and not is_tensor(x):
            raise type_error(op, "x", "a tensor", x)
        return draw_seed(x) if p > 0 else None, p, 0
    if not isinstance(seed, (int, Integral)):
        raise type_error(op, "seed", "an integer or None", seed)
    seed = int(seed)
    if not -_INT64_LIMIT <= seed < 2 * _INT64_LIMIT:
        raise ValueError(f"lightop.{op}: seed must fit in 64 bits, got {seed}")
    return None, p, seed if seed < _INT64_LIMIT else seed - 2 * _INT64_LIMIT
