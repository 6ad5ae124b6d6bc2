"""lightop's operators for OneFlow. The first import compiles the adapter."""

from . import functional, nn
from ._optimize import optimize
from ._transposes import cancel_transposes
from .functional import *  # noqa: F403

__all__ = [*functional.__all__, "cancel_transposes", "nn", "optimize"]
