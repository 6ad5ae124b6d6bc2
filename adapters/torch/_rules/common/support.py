"""Which tensors a fused layer may give to the kernels."""

from torch import Tensor

from lightop._fuse.kit import HAS_CUDA_KERNELS
from lightop._ops.attention.ops import fusing_pays
from lightop.torch._backend.calls import FLOATS, autocast_operand_dtype


def has_kernels(x: Tensor) -> bool:
    """A model may have been cast or moved since it was fused, and torch.fx traces the stock code."""
    return (
        isinstance(x, Tensor)
        and x.dtype in FLOATS
        and ((x.is_cuda and HAS_CUDA_KERNELS) or x.is_cpu)
        and not x.is_nested
    )


def has_fast_attention(x: Tensor, head_size: int) -> bool:
    """For projections of `x`. Where it would only be composed, the stock attention takes less memory."""
    return has_kernels(x) and fusing_pays(
        "attention_bshd", head_size, autocast_operand_dtype("matmul", x) or x.dtype, x.device
    )
