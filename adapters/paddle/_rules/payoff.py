"""When a fused op beats Paddle's own, by the teller's break-evens."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import paddle

from lightop._core.break_evens import break_evens
from lightop._fuse.kit import BREAK_EVENS, HAS_CUDA_KERNELS
from lightop.paddle._backend.calls import FLOAT32, FLOATS, Tensor, is_tensor

_OPS = (*BREAK_EVENS, "attention")
# Eagerly, the size of an element stands for its dtype.
_DTYPES = {1: "other", 2: "float16", 4: "float32", 8: "other", 16: "other"}
_EAGER = {op: {size: break_evens(op, "paddle", dtype=dtype) for size, dtype in _DTYPES.items()} for op in _OPS}
_EAGER["any"] = {
    size: tuple(tuple(min(_EAGER[op][size][mode][on] for op in BREAK_EVENS) for on in (0, 1)) for mode in (0, 1))
    for size in _DTYPES
}
_RECORDED = {
    op: {size: break_evens(op, "paddle", dtype=_DTYPES[size], recorded=True) for size in (2, 4)} for op in _OPS
}
_MAY_BE_ON_GPU = paddle.is_compiled_with_cuda()


def has_kernels(x: Any) -> bool:
    """A model may have been cast or moved since it was fused."""
    return is_tensor(x) and x.dtype in FLOATS and (HAS_CUDA_KERNELS or not _is_on_gpu(x))


def pays(op: str, layer: Any, x: Tensor, shape: Sequence[int] | None = None) -> bool:
    """For an op that stands in for `layer`, and works on `shape`, or else x's. An unknown extent counts as large."""
    shape = x.shape if shape is None else shape
    if paddle.in_dynamic_mode():
        # A small layer asks several times a call, and comparing dtypes or places takes a microsecond.
        on_cpu, on_gpu = _EAGER[op][x.element_size()][layer.training]
        elements = math.prod(shape)
        if _MAY_BE_ON_GPU and (elements >= on_cpu) != (elements >= on_gpu) and x.is_cuda:
            return elements >= on_gpu
        return elements >= on_cpu
    on_cpu, on_gpu = _RECORDED[op][4 if x.dtype == FLOAT32 else 2][1 if layer.training else 0]
    elements = math.prod(shape) if -1 not in shape else sys.maxsize
    return elements >= (on_gpu if _is_on_gpu(x) else on_cpu)


def any_may_pay(layer: Any, *tensors: Any) -> bool:
    """A quick first test in dygraph, where the steps' own checks cost a small layer as much as its arithmetic."""
    for x in tensors:
        if not isinstance(x, paddle.Tensor):
            return True
        on_cpu, on_gpu = _EAGER["any"][x.element_size()][layer.training]
        if math.prod(x.shape) >= (on_gpu if _MAY_BE_ON_GPU and x.is_cuda else on_cpu):
            return True
    return False


def _is_on_gpu(x: Tensor) -> bool:
    if not _MAY_BE_ON_GPU:
        return False
    return bool(x.is_cuda if paddle.in_dynamic_mode() else paddle.get_device().startswith("gpu"))
