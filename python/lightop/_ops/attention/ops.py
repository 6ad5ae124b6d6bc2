"""Attention over padded samples: the functions, and their choice between the op and a composition."""

from __future__ import annotations

import functools
import math
from typing import Any

from lightop._core import abi
from lightop._core.arguments import choose, positive_integer
from lightop._core.backend import Tensor, backend_of, constant_in_graphs
from lightop._core.declaration import Input
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.autocast import as_matmul_operands
from lightop._ops.dropout import mask_arguments
from lightop._ops.softmax.ops import without_row_guard

from . import declarations
from .arguments import (
    refuse_bad_lengths,
    require_tensors,
    require_tensors_or_none,
    scale_attributes,
    window_and_softcap,
)
from .formula import attend, attend_packed, thirds, unfused_attention, zeros_that_depend_on

__all__ = ["attention", "fused_self_attention"]


_SEPARATE_OPS = {layout: f"attention_{layout.lower()}" for layout in declarations.LAYOUTS}
_PACKED_OPS = {layout: f"self_attention_{layout.lower()}" for layout in declarations.PACKED_LAYOUTS}
_JOINED_OPS = {layout: f"joined_attention_{layout.lower()}" for layout in declarations.PACKED_LAYOUTS}
_DECLARED = {op.name: op for op in declarations.OPS}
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
    window: int | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`dropout(softmax(scale * q @ k.T + bias + relative_bias)) @ v` for each sample and head.

    `layout` is "BSHD", "SBHD" or "BHSD", for the inputs and the result. k and v may have any divisor of q's heads, and
    v a head size of its own. `scale=None` is `1 / sqrt(D)`. `bias` and `masked_out` broadcast to [B, H, Sq, Sk], and
    True hides a key. `relative_bias` is [H, Sq + Sk - 1], read at `key - query + Sq - 1`.

    The last query lines up with the last key. `causal` hides later keys, and `window` those that are that far from a
    query or further. `key_lengths`, int32 [B], ends each sample's keys, and the last query then lines up with that end.
    `softcap=c` turns a scaled score into `c * tanh(score / c)` before the biases. `sinks` [H] adds `exp(sink)` to each
    softmax's denominator. A query that sees no key gives zeros.
    """
    name = "attention"
    op = choose(name, "layout", layout, _SEPARATE_OPS)
    require_tensors(name, q=q, k=k, v=v)
    extras, options = _arguments(
        name, q, masked_out, bias, relative_bias, sinks, key_lengths, p, training, seed, scale, causal, window, softcap
    )
    return _attend(op, layout, (q, k, v), extras, options)


def fused_self_attention(
    qkv: Tensor,
    num_heads: int,
    *,
    layout: str = "SBHD",
    by_head: bool = True,
    scale: float | None = None,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    masked_out: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    key_lengths: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`attention` straight from a packed projection.

    `qkv` is [S, B, H * 3 * D], or [B, S, H * 3 * D] for "BSHD", ordered by head, then q, k and v, then D. With
    `by_head=False` it is all of q, then k, then v, as in `nn.MultiheadAttention`, GPT-2 and timm. The result has H * D
    in its last axis.
    """
    backend = backend_of(qkv)
    stock = backend.stock
    name = "fused_self_attention"
    op = choose(name, "layout", layout, _PACKED_OPS if by_head else _JOINED_OPS)
    require_tensors(name, qkv=qkv)
    heads = positive_integer(name, "num_heads", num_heads)
    extras, options = _arguments(
        name,
        qkv,
        masked_out,
        bias,
        relative_bias,
        sinks,
        key_lengths,
        p,
        training,
        seed,
        scale,
        causal,
        window,
        softcap,
    )
    if len(qkv.shape) != 3:
        raise ValueError(f"lightop.{name}: qkv must have 3 axes, got {len(qkv.shape)}")
    # An extent is -1 where Paddle does not know it, and a tensor under torch.jit.trace.
    if not backend.is_tensor(qkv.shape[2]) and qkv.shape[2] >= 0 and qkv.shape[2] % (3 * heads) != 0:
        raise ValueError(
            f"lightop.{name}: the last axis of qkv must be a multiple of 3 * num_heads, {3 * heads}, got {qkv.shape[2]}"
        )
    outer, inner, width = backend.tracing.extents(qkv)
    row = [heads, width // heads] if by_head else [3, heads, width // (3 * heads)]
    y = _attend(op, layout, (stock.viewable(qkv).reshape([outer, inner, *row]),), extras, options)
    return stock.with_viewable_gradient(y.reshape([outer, inner, width // 3]))


def _arguments(
    name: str,
    first: Tensor,
    masked_out: Tensor | None,
    bias: Tensor | None,
    relative_bias: Tensor | None,
    sinks: Tensor | None,
    key_lengths: Tensor | None,
    p: float,
    training: bool,
    seed: int | None,
    scale: float | None,
    causal: bool,
    window: int | None,
    softcap: float | None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The optional tensors and the attributes, in the order that the ops declare them."""
    require_tensors_or_none(
        name, first, masked_out=masked_out, bias=bias, relative_bias=relative_bias, sinks=sinks, key_lengths=key_lengths
    )
    seed_tensor, p, fixed_seed = mask_arguments(name, first, p, training, seed)
    options = p, fixed_seed, *scale_attributes(name, scale), causal, *window_and_softcap(name, window, softcap)
    return (masked_out, bias, relative_bias, seed_tensor, sinks, key_lengths), options


def _attend(
    op: str, layout: str, operands: tuple[Tensor, ...], extras: tuple[Any, ...], options: tuple[Any, ...]
) -> Tensor:
    backend = backend_of(operands[0])
    tracing = backend.tracing
    operands = tuple(as_matmul_operands(operands))
    first, last, tensors = operands[0], operands[-1], (*operands, *extras)
    width = tracing.constant(first.shape[-1]) if len(first.shape) >= 4 else 0
    value_width = tracing.constant(last.shape[-1]) if len(last.shape) >= 4 else 0
    if extras[-1] is not None and not backend.stock.survives_kernel_errors and len(last.shape) >= 4:
        refuse_bad_lengths(op, extras[-1], last.shape[layout.index("S")])
    bias_dtype = None if extras[1] is None else extras[1].dtype
    fuses = fusing_pays(op, width, first.dtype, tracing.device(first), value_width, bias_dtype)
    fuses = fuses or not backend.stock.can_merge_axes(tensors)
    if fuses or _has_bad_number(options) or not _is_composable(op, tracing.describe(tensors)):
        # Those of the op's first form come first.
        y: Tensor = backend.call(op, *tensors[:-2], *options[:-2], *tensors[-2:], *options[-2:])[0]
        return y
    return unfused_attention(layout, operands, extras, options)


def _has_bad_number(options: tuple[Any, ...]) -> bool:
    """The op then refuses the call in its own name, and not in that of the softmax which stands in for it."""
    p, _, scale, *_ = options
    return not (0 <= p <= 1 and -math.inf < scale < math.inf)


@constant_in_graphs
def fusing_pays(
    op: str, width: int, dtype: Any, device: Any, value_width: int | None = None, bias_dtype: Any = None
) -> bool:
    return _ask_teller(op, width, width if value_width is None else value_width, dtype, device, bias_dtype)


@functools.lru_cache(maxsize=256)
def _ask_teller(op: str, width: int, value_width: int, dtype: Any, device: Any, bias_dtype: Any) -> bool:
    """A call that is invalid or unsupported goes to the op too, which says why."""

    def type_of(tensor: Input) -> abi.TensorType | None:
        if tensor.name == "bias" and bias_dtype is not None:
            return abi.TensorType((None,) * 4, abi.dtype_name(bias_dtype))
        extents = *[None] * (len(tensor.shape) - 1), value_width if tensor.name == "v" else width
        return None if tensor.optional else abi.TensorType(extents, abi.dtype_name(dtype))

    inputs = [type_of(tensor) for tensor in _DECLARED[op].inputs]
    verdict = abi.tell(_DECLARED[op], inputs, _NO_DROPOUT, abi.device_kind(device))
    return bool(verdict.profitable or not verdict.supported)


@constant_in_graphs
def _is_composable(op: str, tensors: tuple[Any, ...]) -> bool:
    """Checks a call's tensors, given each one's (shape, dtype, device). Frameworks refuse most empty operands."""
    types = [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors]
    abi.infer(_DECLARED[op], types, _NO_DROPOUT)
    return all(0 not in tensor[0] and tensor[2] == tensors[0][2] for tensor in tensors if tensor)


def _separate_arguments(make: Maker, shape: Extents, keys: int | None = None) -> Arguments:
    """At BxHxSxD, with a dense bias that the samples share."""
    batch, heads, queries, depth = shape
    k, v = (make.normal((batch, heads, keys or queries, depth)) for _ in range(2))
    bias = make.normal((1, heads, queries, keys or queries))
    return {"q": make.normal(shape), "k": k, "v": v, "bias": bias, "layout": "BHSD"}


def _packed_arguments(make: Maker, shape: Extents) -> Arguments:
    """At BxHxSxD, with a relative bias."""
    batch, heads, length, depth = shape
    qkv, relative_bias = make.normal((length, batch, heads * 3 * depth)), make.normal((heads, 2 * length - 1))
    return {"qkv": qkv, "num_heads": heads, "relative_bias": relative_bias}


_CHECKED, _TIMED = (2, 3, 72, 64), (2, 12, 512, 64)
_example = functools.partial(
    Example, ranks=(4, 4), dtypes=ON_TENSOR_CORES, for_peers=without_row_guard, often_composed=("attention",)
)
FORMULAS = (
    Formula(
        attention,
        attend,
        _example(_separate_arguments, _CHECKED, _TIMED),
        _example(functools.partial(_separate_arguments, keys=136), _CHECKED, variant="across"),
        results=("q",),
    ),
    Formula(fused_self_attention, attend_packed, _example(_packed_arguments, _CHECKED, _TIMED), results=("qkv",)),
)


def _op_formula(stock: Stock, q: Any, k: Any, v: Any, **others: Any) -> Any:
    q_shape, k_shape, v_shape = [shape for shape, _, _ in backend_of(q).tracing.describe((q, k, v))]
    if 0 not in (*q_shape[:3], *k_shape[:3], v_shape[3]):
        return FORMULAS[0].of_op(stock, q=q, k=k, v=v, **others)
    extras = [others[name] for name in ("bias", "relative_bias", "sinks")]
    return zeros_that_depend_on(stock, [*q.shape[:3], v.shape[3]], q, k, v, *extras)


def _packed_op_formula(stock: Stock, qkv: Any, **others: Any) -> Any:
    return _op_formula(stock, **dict(zip("qkv", thirds(qkv), strict=True)), **others)


OP_FORMULAS = {
    op: functools.partial(formula, layout=layout)
    for ops, formula in (
        (_SEPARATE_OPS, _op_formula),
        (_PACKED_OPS, _packed_op_formula),
        (_JOINED_OPS, _packed_op_formula),
    )
    for layout, op in ops.items()
}
