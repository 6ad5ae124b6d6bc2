"""Guards for the views that lightop takes of other people's tensors.

In eager mode a detached slice forgets its offset. Kernels still read it rightly, but its views read other memory.
"""

import oneflow as flow

from .calls import Tensor

_CHEAPER_TO_COPY = 1 << 16  # elements, than to wait for the tensor and compare addresses


def viewable(tensor: Tensor) -> Tensor:
    # A parameter's clone() breaks autograd.grad.
    return flow._C.identity(tensor) if _may_have_lost_its_offset(tensor) else tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    """For a result whose backward may take a view of the incoming gradient."""
    if _has_views(result) and result.requires_grad:
        result.register_hook(viewable)
    return result


def _has_views(tensor: Tensor) -> bool:
    return tensor.is_local and not flow._oneflow_internal.lazy_mode.is_enabled()


def _may_have_lost_its_offset(tensor: Tensor) -> bool:
    if not _has_views(tensor) or tensor.storage_offset() != 0:
        return False
    # An op that works in place gives a detached slice a history, but a product always has memory of its own.
    if not tensor.is_leaf and "matmul" in tensor.grad_fn.name():
        return False
    if (tensor.is_leaf and tensor.numel() < _CHEAPER_TO_COPY) or tensor.is_cuda or tensor.dtype == flow.bfloat16:
        return True
    # Only NumPy's view shows where a tensor really begins.
    return bool(tensor.numpy().ctypes.data != tensor.detach().as_strided([1], [1], 0).numpy().ctypes.data)
