"""Guards for the views that lightop takes of other people's tensors.

In eager mode a detached slice forgets its offset. Kernels still read it rightly, but its views read other memory.
"""

import oneflow as flow

from ._backend import Tensor


def viewable(tensor: Tensor) -> Tensor:
    """Nothing tells a detached slice from any other leaf that claims to begin its storage."""
    return tensor.clone() if _has_views(tensor) and tensor.is_leaf and tensor.storage_offset() == 0 else tensor


def with_viewable_gradient(result: Tensor) -> Tensor:
    """For a result whose backward may take a view of the incoming gradient."""
    if _has_views(result) and result.requires_grad:
        result.register_hook(viewable)
    return result


def _has_views(tensor: Tensor) -> bool:
    return tensor.is_local and not flow._oneflow_internal.lazy_mode.is_enabled()
