"""lightop's operators for Paddle. The first import compiles the adapter."""

import sys
from typing import TYPE_CHECKING

import paddle

from lightop._core.backend import LOADED

from . import _backend, functional, nn
from ._fuse import optimize
from ._inference import PASSES, enable
from .functional import *  # noqa: F403

if not TYPE_CHECKING:  # a checker would take a computed list for an empty one
    __all__ = [*functional.__all__, "PASSES", "enable", "nn", "optimize"]

LOADED.append(_backend)

# to_static would rewrite this package's Python, which has no control flow on tensors and gains nothing.
paddle.jit.ignore_module([module for name, module in list(sys.modules.items()) if name.startswith("lightop.")])
