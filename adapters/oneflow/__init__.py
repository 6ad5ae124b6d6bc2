"""lightop's operators for OneFlow. The first import compiles the adapter."""

from typing import TYPE_CHECKING

from lightop._core.backend import LOADED

from . import _amp, _backend, functional, nn
from ._fuse import explain, optimize, restore
from ._quantize import quantize
from ._transposes import cancel_transposes
from .functional import *  # noqa: F403

if not TYPE_CHECKING:  # a checker would take a computed list for an empty one
    __all__ = [*functional.__all__, "cancel_transposes", "explain", "nn", "optimize", "quantize", "restore"]

LOADED.append(_backend)
_amp.install()
