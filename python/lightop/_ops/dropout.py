"""The arguments that every random op shares. common_kernels/runtime/dropout.h defines the mask."""

from .declaration import Attr, Check, Input

P = Attr("p", "float", training_only=True)
P_IS_A_PROBABILITY = Check((P >= 0) & (P <= 1), "p", "be between 0 and 1", P)

# Drawn on the device from the framework's generator, so that seeding, checkpointing and graph capture
# behave as they do for the framework's own dropout.
SEED = Input("seed", (2,), ("int64",), optional=True)
# Used when there is no seed tensor. An attribute needs no copy to the device.
FIXED_SEED = Attr("fixed_seed", "int", 0, varies=True)
SCALE_BY_KEEP = Attr("scale_by_keep", "bool", True)
