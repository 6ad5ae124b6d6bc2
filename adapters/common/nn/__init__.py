"""A layer for each op, written once.

This package is installed under each adapter, where `.._norm_bases` gives that framework's base classes.
"""

from ._row_norm import (
    LayerNorm,
    LnAddDropout,
    LnAddDropoutBias,
    LnDropout,
    LnDropPath,
    RMSNorm,
    RMSNormAddDropout,
    RMSNormAddDropoutBias,
    RMSNormDropout,
)

__all__ = [
    "LayerNorm",
    "LnAddDropout",
    "LnAddDropoutBias",
    "LnDropPath",
    "LnDropout",
    "RMSNorm",
    "RMSNormAddDropout",
    "RMSNormAddDropoutBias",
    "RMSNormDropout",
]

# Pickled models name their classes, and must not name the private file that a class happens to be in.
for _name in __all__:
    globals()[_name].__module__ = __name__
