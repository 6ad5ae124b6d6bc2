"""lightop's functions for PyTorch. They are written once, beside their ops in lightop/_ops."""

from typing import TYPE_CHECKING

from lightop._ops import FUNCTIONS, exports

from . import _backend

if TYPE_CHECKING:
    from lightop._ops.functions import *  # noqa: F403

globals().update(exports(FUNCTIONS, _backend, __name__))
