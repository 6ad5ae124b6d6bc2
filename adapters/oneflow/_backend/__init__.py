"""OneFlow's side of the shared functions and layers, as `lightop._core.backend.Backend` describes it."""

from typing import Any

from . import einsum_steps, layer_bases, tensors, tracing
from .calls import (
    FLOAT32,
    FLOATS,
    VALUE_TYPES,
    autocast_dtype,
    autocast_operand_dtype,
    call,
    cast,
    draw_seed,
    is_channels_last,
    is_tensor,
    wants_gradient,
)
from .chunking import chunking
from .operators import stock
from .splitting import splitting

__all__ = [
    "CLASSES",
    "FLOAT32",
    "FLOATS",
    "VALUE_TYPES",
    "autocast_dtype",
    "autocast_operand_dtype",
    "call",
    "cast",
    "chunking",
    "draw_seed",
    "einsum_steps",
    "is_channels_last",
    "is_tensor",
    "layer_bases",
    "splitting",
    "stock",
    "tensors",
    "tracing",
    "wants_gradient",
]

CLASSES: dict[str, Any] = {}
