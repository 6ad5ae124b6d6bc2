"""lightop's operators for Paddle. The first import compiles the adapter."""

import sys

import paddle

from . import functional, nn
from ._inference import PASSES, enable
from ._optimize import optimize
from .functional import *  # noqa: F403

__all__ = [*functional.__all__, "PASSES", "enable", "nn", "optimize"]

# to_static would rewrite this package's Python, which has no control flow on tensors and gains nothing.
paddle.jit.ignore_module([module for name, module in list(sys.modules.items()) if name.startswith("lightop.")])
