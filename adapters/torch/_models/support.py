"""Which tensors a fused layer may give to the kernels."""

from torch import Tensor

from ... import teller
from .._backend import FLOATS

_HAS_CUDA = teller.layernorm([None], dtype="float32", device="cuda").supported


def has_kernels(x: Tensor) -> bool:
    """A model may have been cast or moved since it was fused."""
    return x.dtype in FLOATS and ((x.is_cuda and _HAS_CUDA) or x.is_cpu) and not x.is_nested
