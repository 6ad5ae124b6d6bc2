"""lightop's operators for PyTorch. The first import compiles the adapter."""

from . import functional, nn
from ._optimize import optimize
from .functional import *  # noqa: F403

__all__ = [*functional.__all__, "nn", "optimize"]
