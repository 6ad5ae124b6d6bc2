"""The Paddle classes that `optimize` knows by name."""

from . import norms, transformer

SWAPS = norms.SWAPS | transformer.SWAPS
