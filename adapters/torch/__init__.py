"""lightop's operators for PyTorch. The first import compiles the adapter."""

from typing import TYPE_CHECKING

from lightop._core.backend import LOADED

from . import _backend, functional, nn
from ._fuse import explain, optimize, restore
from ._generate import generate
from ._quantize import load_quantized, quantize
from .functional import *  # noqa: F403

if not TYPE_CHECKING:  # a checker would take a computed list for an empty one
    __all__ = [*functional.__all__, "explain", "generate", "load_quantized", "nn", "optimize", "quantize", "restore"]

LOADED.append(_backend)
