"""Finds the user's own code in a model, for a rule that hands tensors between layers in a form of its own."""

import functools
from typing import Any

from lightop.torch._eager import HOOKS
from lightop.torch._kit import KIT

# Their hooks record, move, cast and shard tensors of any shape or layout, and their layers change no other.
LIBRARIES = ("torch", "accelerate", "diffusers", "peft", "transformers", "lightop")


def layers_beneath(layer: Any) -> list[Any]:
    """Several times faster than `modules`, which spells out their names."""
    layers = [part for part in layer._modules.values() if part is not None]
    return layers + [inner for part in layers if part._modules for inner in layers_beneath(part)]


def has_users_hook(layer: Any) -> bool:
    """Or a `forward` of its own."""
    if KIT.is_plain(layer, type(layer)):
        return False
    added = [hook for table in HOOKS for hook in getattr(layer, table).values()] + [layer.__dict__.get("forward")]
    return any([each is not None and _is_users(each) for each in added])


def _is_users(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return home.partition(".")[0] not in LIBRARIES
