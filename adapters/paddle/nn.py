"""lightop's layers for Paddle. They are written once, beside their ops in lightop/_ops."""

from typing import TYPE_CHECKING

from lightop._ops import LAYERS, exports

from . import _backend

if TYPE_CHECKING:
    from lightop._ops.layers import *  # noqa: F403

globals().update(exports(LAYERS, _backend, __name__))
