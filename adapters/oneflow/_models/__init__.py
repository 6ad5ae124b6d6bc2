"""OneFlow's side of the fused blocks."""

from ..._blocks.steps import FusedSteps
from . import parts


class Steps(FusedSteps):
    _lightop_kit = parts
