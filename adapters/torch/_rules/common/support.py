"""Which tensors a fused layer may give to the kernels."""

from typing import Any

from torch import Tensor

from lightop._fuse.kit import HAS_CUDA_KERNELS
from lightop._ops.attention.ops import fusing_pays
from lightop.torch._backend.calls import FLOATS, autocast_operand_dtype


def has_kernels(*tensors: Any) -> bool:
    """A model may have been cast or moved since it was fused, and torch.fx traces the stock code."""
    for x in tensors:
        if not isinstance(x, Tensor) or x.dtype not in FLOATS or x.is_nested:
            return False
        if not ((x.is_cuda and HAS_CUDA_KERNELS) or x.is_cpu):
            return False
    return True


def has_fast_attention(x: Tensor, head_size: int) -> bool:
    """For projections of `x`. Where it would only be composed, the stock attention takes less memory."""
    return has_kernels(x) and fusing_pays(
        "attention_bshd", head_size, autocast_operand_dtype("matmul", x) or x.dtype, x.device
    )
