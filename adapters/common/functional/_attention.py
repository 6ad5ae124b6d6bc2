"""Attention: fused where the teller says that pays, else composed of the framework's matmul and our softmax."""

from __future__ import annotations

import functools
from numbers import Real
from typing import Any

from ... import _core
from ..._argument_types import positive_integer, type_error
from ..._named_options import choose
from ..._ops import OPS
from ..._ops.attention import LAYOUTS, PACKED_LAYOUTS
from .. import _stock_attention as stock
from .. import _tracing as tracing
from .._backend import Tensor, call, is_tensor
from ._autocast import as_matmul_operands
from ._composed_attention import composed_attention
from ._dropout import mask_arguments

_SEPARATE_OPS = {layout: f"attention_{layout.lower()}" for layout in LAYOUTS}
_PACKED_OPS = {layout: f"self_attention_{layout.lower()}" for layout in PACKED_LAYOUTS}
_NO_DROPOUT = {"p": 0.0}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str,
    scale: float | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    masked_out: Tensor | None = None,
    causal: bool = False,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`dropout(softmax(scale * q @ k.T + bias + relative_bias)) @ v` for each sample and head.

    `layout` is "BSHD", "SBHD" or "BHSD", for the inputs and the result. k and v may have any divisor of q's heads.
    `scale=None` is `1 / sqrt(D)`. `bias` and `masked_out` broadcast to [B, H, Sq, Sk], and True hides a key.
    `relative_bias` is [H, Sq + Sk - 1], read at `key - query + Sq - 1`. `causal` lines the last query up with the last
    key. A query that sees no key gives zeros.
    """
    name = "attention"
    op = choose(name, "layout", layout, _SEPARATE_OPS)
    _require_tensors(name, q=q, k=k, v=v)
    extras, options = _arguments(name, q, masked_out, bias, relative_bias, p, training, seed, scale, causal)
    return _attend(op, layout, (q, k, v), extras, options)


def fused_self_attention(
    qkv: Tensor,
    num_heads: int,
    *,
    layout: str = "SBHD",
    scale: float | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    masked_out: Tensor | None = None,
    causal: bool = False,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`attention` straight from a packed projection.

    `qkv` is [S, B, H * 3 * D], or [B, S, H * 3 * D] for "BSHD", ordered by head, then q, k and v, then D. The result
    has H * D in its last axis.
    """
    name = "fused_self_attention"
    op = choose(name, "layout", layout, _PACKED_OPS)
    _require_tensors(name, qkv=qkv)
    heads = positive_integer(name, "num_heads", num_heads)
    extras, options = _arguments(name, qkv, masked_out, bias, relative_bias, p, training, seed, scale, causal)
    if len(qkv.shape) != 3:
        raise ValueError(f"lightop.{name}: qkv must have 3 axes, got {len(qkv.shape)}")
    if qkv.shape[2] >= 0 and qkv.shape[2] % (3 * heads) != 0:
        raise ValueError(
            f"lightop.{name}: the last axis of qkv must be a multiple of 3 * num_heads, {3 * heads}, got {qkv.shape[2]}"
        )
    outer, inner, width = tracing.extents(qkv)
    by_head = stock.viewable(qkv).reshape([outer, inner, heads, width // heads])
    y = _attend(op, layout, (by_head,), extras, options)
    return stock.with_viewable_gradient(y.reshape([outer, inner, width // 3]))


def _require_tensors(name: str, **tensors: object) -> None:
    for argument, tensor in tensors.items():
        if not is_tensor(tensor):
            raise type_error(name, argument, "a tensor", tensor)


def _arguments(
    name: str,
    first: Tensor,
    masked_out: Tensor | None,
    bias: Tensor | None,
    relative_bias: Tensor | None,
    p: float,
    training: bool,
    seed: int | None,
    scale: float | None,
    causal: bool,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The optional tensors and the attributes, in the order that the ops declare them."""
    for argument, tensor in (("masked_out", masked_out), ("bias", bias), ("relative_bias", relative_bias)):
        if tensor is not None and not is_tensor(tensor):
            raise type_error(name, argument, "a tensor", tensor)
    if scale is not None and not isinstance(scale, (float, Real)):
        raise type_error(name, "scale", "a number or None", scale)
    seed_tensor, p, fixed_seed = mask_arguments(name, first, p, training, seed)
    options = p, fixed_seed, 1.0 if scale is None else scale, scale is not None, causal
    return (masked_out, bias, relative_bias, seed_tensor), options


def _attend(
    op: str, layout: str, operands: tuple[Tensor, ...], extras: tuple[Any, ...], options: tuple[Any, ...]
) -> Tensor:
    operands = tuple(as_matmul_operands(operands))
    first, tensors = operands[0], (*operands, *extras)
    width = tracing.constant(first.shape[3]) if len(first.shape) == 4 else 0
    fuses = fusing_pays(op, width, first.dtype, tracing.device(first)) or not stock.can_compose(tensors)
    if fuses or not _is_composable(op, tracing.describe(tensors)):
        y: Tensor = call(op, *tensors, *options)[0]
        return y
    return composed_attention(layout, operands, extras, options)


@tracing.constant_in_graphs
def fusing_pays(op: str, width: int, dtype: Any, device: Any) -> bool:
    return _ask_teller(op, width, dtype, device)


@functools.lru_cache(maxsize=256)
def _ask_teller(op: str, width: int, dtype: Any, device: Any) -> bool:
    """A call that is invalid or unsupported goes to the op too, which says why."""
    operand = _core.TensorType((None, None, None, width), _core.dtype_name(dtype))
    operands = [operand for tensor in OPS[op].inputs if not tensor.optional]
    verdict = _core.tell(OPS[op], operands, _NO_DROPOUT, _core.device_kind(device))
    return bool(verdict.profitable or not verdict.supported)


@tracing.constant_in_graphs
def _is_composable(op: str, tensors: tuple[Any, ...]) -> bool:
    """Checks a call's tensors, given each one's (shape, dtype, device). Frameworks refuse most empty operands."""
    types = [tensor and _core.TensorType(tensor[0], _core.dtype_name(tensor[1])) for tensor in tensors]
    _core.infer(OPS[op], types, _NO_DROPOUT)
    return all(0 not in tensor[0] and tensor[2] == tensors[0][2] for tensor in tensors if tensor)
