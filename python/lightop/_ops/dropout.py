"""The arguments that every random op shares. common_kernels/runtime/dropout.h defines the mask."""

from __future__ import annotations

from numbers import Integral, Real

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Attr, Check, Input

P = Attr("p", "float", training_only=True)
P_IS_A_PROBABILITY = Check((P >= 0) & (P <= 1), "p", "be between 0 and 1", P)

# Drawn on the device from the framework's generator, so that seeding, checkpointing and graph capture
# behave as they do for the framework's own dropout.
SEED = Input("seed", (2,), ("int64",), optional=True)
# Used when there is no seed tensor. An attribute needs no copy to the device.
FIXED_SEED = Attr("fixed_seed", "int", 0, varies=True)
SCALE_BY_KEEP = Attr("scale_by_keep", "bool", True)


_INT64_LIMIT = 1 << 63


def mask_arguments(op: str, x: Tensor, p: float, training: bool, seed: int | None) -> tuple[Tensor | None, float, int]:
    """Returns the seed tensor, the probability in force and the fixed seed."""
    if not isinstance(p, (float, Real)):
        raise type_error(op, "p", "a number", p)
    if not training and 0 <= p <= 1:  # any other p goes on to the core, which refuses it
        p = 0.0
    if seed is None:
        if not p > 0:
            return None, p, 0
        backend = backend_of(x)
        if not backend.is_tensor(x):
            raise type_error(op, "x", "a tensor", x)
        return backend.draw_seed(x), p, 0
    if not isinstance(seed, (int, Integral)):
        raise type_error(op, "seed", "an integer or None", seed)
    seed = int(seed)
    if not -_INT64_LIMIT <= seed < 2 * _INT64_LIMIT:
        raise ValueError(f"lightop.{op}: seed must fit in 64 bits, got {seed}")
    return None, p, seed if seed < _INT64_LIMIT else seed - 2 * _INT64_LIMIT


def probability(layer: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"lightop.{type(layer).__name__}: {name} must be between 0 and 1, got {value}")
    return value
