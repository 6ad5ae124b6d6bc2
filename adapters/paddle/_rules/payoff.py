"""When a fused op beats Paddle's own. Calling a custom op costs as much as a small tensor's arithmetic."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import paddle

from lightop._fuse.swap import HAS_CUDA_KERNELS
from lightop.paddle._backend.calls import FLOAT32, FLOATS, Tensor, is_tensor

# The fewest float32 elements that pay on the CPU, in training and evaluation. See benchmarks/blocks.py.
_SMALLEST = {
    "dropout": (1 << 15, math.inf),
    "row_norm": (1 << 16, math.inf),
    "gelu": (1 << 18, math.inf),
    "group_norm": (1 << 16, 1 << 18),
    "batch_norm": (1 << 20, 1 << 20),
    "attention": (1 << 16, 1 << 16),  # of the scores
}
_MAY_BE_ON_GPU = paddle.is_compiled_with_cuda()


def has_kernels(x: Any) -> bool:
    """A model may have been cast or moved since it was fused."""
    return is_tensor(x) and x.dtype in FLOATS and (HAS_CUDA_KERNELS or not _is_on_gpu(x))


def pays(op: str, layer: Any, x: Tensor, shape: Sequence[int] | None = None) -> bool:
    """For an op that stands in for `layer`, and works on `shape`, or else x's. An unknown extent counts as large."""
    smallest, shape = _SMALLEST[op][0 if layer.training else 1], x.shape if shape is None else shape
    if paddle.in_dynamic_mode():
        # A small layer asks several times a call, and comparing dtypes or places takes a microsecond.
        return math.prod(shape) >= smallest or x.element_size() != 4 or (_MAY_BE_ON_GPU and x.is_cuda)
    if op == "batch_norm" and not layer.training:
        return False  # the predictor folds a stock batch norm into its convolution
    elements = math.prod(shape) if -1 not in shape else sys.maxsize
    return elements >= smallest or x.dtype != FLOAT32 or _is_on_gpu(x)


def _is_on_gpu(x: Tensor) -> bool:
    return bool(x.is_cuda if paddle.in_dynamic_mode() else paddle.get_device().startswith("gpu"))
