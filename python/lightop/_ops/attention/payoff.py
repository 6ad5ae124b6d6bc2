"""Whether a model's attention is faster on lightop's kernels, by the break-evens of attention/teller.cpp."""

from __future__ import annotations

import functools
from typing import Any

from lightop._core.abi import device_kind, dtype_name
from lightop._core.backend import backend_of, constant_in_graphs
from lightop._core.break_evens import ALWAYS, NEVER, break_even

from .ops import fusing_pays

_NAMES = (
    "attention",
    "attention_queries",
    "masked_attention",
    "decode_attention",
    "causal_attention",
    "stock_attention",
    "stock_causal_attention",
    "padded_attention",
)
_MOST_DECODED_QUERIES, _MOST_NARROW_DEPTH = 8, 128
_PADDED_DEPTHS = 65, 96


class Payoff:
    """For calls on the device of `x` and in its dtype, or in autocast's. An extent below zero is not known yet.

    `training` is a layer's mode. Autograd's would differ between a checkpoint's two passes, and so would their dropout.
    """

    def __init__(self, x: Any, depth: int, value_depth: int, training: bool, bias_dtype: Any = None) -> None:
        backend = backend_of(x)
        self.dtype, tracing = backend.autocast_operand_dtype("matmul", x) or x.dtype, backend.tracing
        call = tracing.constant(depth), tracing.constant(value_depth), self.dtype, tracing.device(x), bias_dtype
        sizes = _least_sizes(backend.stock.library.__name__, training, *call)
        self._scores, self._queries, self._masked, self._decoded, self._causal = sizes[:5]
        self._stock, self._stock_causal, self._padded = sizes[5:]
        self._is_padded = _PADDED_DEPTHS[0] <= call[0] <= _PADDED_DEPTHS[1]
        self._is_wide = max(call[0], call[1]) > _MOST_NARROW_DEPTH

    def beats_softmax(self, batch: int, heads: int, queries: int, keys: int) -> bool:
        """The framework's matmul, softmax and matmul."""
        return _reaches(self._scores, batch, heads, queries, keys) and _reaches(self._queries, queries)

    def beats_fused_kernel(self, queries: int, keys: int, is_masked: bool, causal: bool = False) -> bool:
        """The framework's own attention. A mask is a tensor that it would be given: causality is none."""
        if is_masked:
            return _reaches(self._masked, keys)
        if _reaches(self._causal, keys) and (self._is_wide or (causal and not _reaches(self._stock_causal, keys))):
            return True
        if not _reaches(self._stock, keys) or (self._is_padded and _reaches(self._padded, keys)):
            return True
        return _reaches(self._decoded, keys) and 0 < queries <= _MOST_DECODED_QUERIES


def _reaches(least: float, *extents: int) -> bool:
    """A trace must not depend on a size that does not matter."""
    if least in (ALWAYS, NEVER):
        return least == ALWAYS
    size = 1
    for extent in extents:
        if extent < 0:
            return True
        size *= extent
    return size >= least


@constant_in_graphs
def _least_sizes(framework: str, training: bool, *call: Any) -> tuple[float, ...]:
    return _ask_teller(framework, training, *call)


@functools.lru_cache(maxsize=256)
def _ask_teller(
    framework: str, training: bool, depth: int, value_depth: int, dtype: Any, device: Any, bias_dtype: Any
) -> tuple[float, ...]:
    """Not at import, since the teller asks the driver which cards there are."""
    if not fusing_pays("attention_bshd", depth, dtype, device, value_depth, bias_dtype):
        return tuple(ALWAYS if name == "stock_attention" else NEVER for name in _NAMES)
    setting = {"framework": framework, "device": device_kind(device), "dtype": dtype_name(dtype), "training": training}
    return tuple(break_even(name, **setting) for name in _NAMES)  # type: ignore[arg-type]


def operands_fit(q: Any, k: Any, v: Any, layout: str, may_group: bool) -> bool:
    """Whether the op takes them as they are. Frameworks also broadcast them."""
    if len(q.shape) != 4 or len(k.shape) != 4 or len(v.shape) != 4:
        return False
    heads, kv_heads = q.shape[layout.index("H")], k.shape[layout.index("H")]
    if heads != kv_heads and not (kv_heads > 0 and (kv_heads == 1 or (may_group and heads % kv_heads == 0))):
        return False
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or list(k.shape[:3]) != list(v.shape[:3]):
        return False
    return bool(q.dtype == k.dtype == v.dtype or backend_of(q).autocast_operand_dtype("matmul", q) is not None)


def broadcasts_to(tensor: Any, shape: tuple[int, ...]) -> bool:
    """Not a scalar, which the frameworks take from any device."""
    rank = len(tensor.shape)
    return 0 < rank <= len(shape) and all([own == 1 or own == shape[i - rank] for i, own in enumerate(tensor.shape)])
