"""lightop's operators for Paddle. The first import compiles the adapter."""

from types import ModuleType
from typing import TYPE_CHECKING

import paddle

import lightop
from lightop._core.backend import LOADED

from . import _backend, functional, nn
from ._everywhere import enabled
from ._fuse import explain, optimize, restore
from ._inference import PASSES, enable
from ._quantize import quantize
from .functional import *  # noqa: F403

if not TYPE_CHECKING:  # a checker would take a computed list for an empty one
    __all__ = [*functional.__all__, "PASSES", "enable", "enabled", "explain", "nn", "optimize", "quantize", "restore"]

LOADED.append(_backend)

# to_static would rewrite this package's Python, which has no control flow on tensors and gains nothing. It goes by an
# ignored module's folder, but also lists all that the module can reach for each call that it converts.
# So the module that it gets is empty.
_folder = ModuleType("lightop")
_folder.__file__ = lightop.__file__
paddle.jit.ignore_module([_folder])
