"""OneFlow's side of the fused blocks."""

from lightop._fuse.blocks.steps import FusedSteps

from . import parts


class Steps(FusedSteps):
    _lightop_kit = parts
