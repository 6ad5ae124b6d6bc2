"""Attention with a bias, a mask and dropout. common_kernels/attention/problem.h has the formula.

There is an op for each layout, and for each that a packed projection can have.
"""

from __future__ import annotations

import functools
import math
from numbers import Real
from typing import Any

from lightop._core import abi
from lightop._core.arguments import choose, positive_integer, type_error
from lightop._core.backend import Tensor, backend_of, constant_in_graphs
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.autocast import as_matmul_operands
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P, mask_arguments
from lightop._ops.softmax.ops import CAUSAL, SCALE_IS_FINITE, without_row_guard

from .formula import attend, attend_packed, unfused_attention

__all__ = ["attention", "fused_self_attention"]


LAYOUTS = ("BSHD", "SBHD", "BHSD")
PACKED_LAYOUTS = ("BSHD", "SBHD")

# Without `has_scale` the scale is 1 / sqrt(depth), which a graph may not know yet.
SCALE = Attr("scale", "float", 1.0)
HAS_SCALE = Attr("has_scale", "bool", False, spelling=lambda op: {"scale": op["scale"] if op["has_scale"] else None})
BATCH, HEADS, QUERIES, KEYS = map(Axes, ("batch", "heads", "queries", "keys"))
KV_HEADS = Axes("kv_heads", groups=HEADS)


def _shape(layout: str, length: Axes, heads: Axes, depth: Axes) -> Shape:
    return tuple({"B": BATCH, "S": length, "H": heads, "D": depth}[letter] for letter in layout)


def _op(name: str, layout: str, operands: tuple[Input, ...], keys: Axes, depth: Axes, *checks: Check) -> Op:
    scores = (BATCH, HEADS, QUERIES, keys)
    lengths = QUERIES.extent + keys.extent
    offsets = Axes("offsets", derived=lengths - (lengths > 0))
    extras = (
        Input("masked_out", (Axes("mask_axes", True),), ("bool",), optional=True, broadcasts_to=scores),
        Input("bias", (Axes("bias_axes", True),), optional=True, differentiable=True, broadcasts_to=scores),
        Input("relative_bias", (HEADS, offsets), optional=True, differentiable=True),
        SEED,
    )
    y = Output("y", _shape(layout, QUERIES, HEADS, depth), operands[:1], differentiable=True)
    stats = Output("stats", (BATCH, HEADS, QUERIES, 2), ("float32",), produced_if=FOR_BACKWARD)
    attrs = (P, FIXED_SEED, SCALE, HAS_SCALE, CAUSAL)
    return Op(
        name=f"{name}_{layout.lower()}",
        kernel="attention",
        inputs=(*operands, *extras),
        outputs=(y, stats),
        attrs=(*attrs, FOR_BACKWARD),
        checks=(SCALE_IS_FINITE, P_IS_A_PROBABILITY, *checks),
        switches={"batch_axis": layout.index("B"), "head_axis": layout.index("H")},
        shardable=(BATCH, HEADS),
        backward=Backward(saves=(*operands, y, stats, *extras), attrs=attrs),
    )


def _separate(layout: str) -> Op:
    depth = Axes("depth")
    q = Input("q", _shape(layout, QUERIES, HEADS, depth), differentiable=True)
    k, v = (Input(name, _shape(layout, KEYS, KV_HEADS, depth), differentiable=True, dtype_of=q) for name in "kv")
    heads, kv_heads = HEADS.extent, KV_HEADS.extent
    divides = heads.equals(kv_heads) | ((kv_heads > 0) & (heads % kv_heads).equals(0))
    check = Check(divides, "the heads of k and v", ("divide the ", heads, " of q"), kv_heads)
    return _op("attention", layout, (q, k, v), KEYS, depth, check)


def _packed(layout: str) -> Op:
    """Each head's row holds its q, k and v, one after the other."""
    width = Axes("width")
    qkv = Input("qkv", _shape(layout, QUERIES, HEADS, width), differentiable=True)
    check = Check((width.extent % 3).equals(0), "each head of qkv", "hold 3 equal parts", width.extent)
    return _op("self_attention", layout, (qkv,), QUERIES, Axes("depth", derived=width.extent // 3), check)


OPS = (*map(_separate, LAYOUTS), *map(_packed, PACKED_LAYOUTS))


_SEPARATE_OPS = {layout: f"attention_{layout.lower()}" for layout in LAYOUTS}
_PACKED_OPS = {layout: f"self_attention_{layout.lower()}" for layout in PACKED_LAYOUTS}
_DECLARED = {op.name: op for op in OPS}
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
    backend = backend_of(qkv)
    stock = backend.stock
    name = "fused_self_attention"
    op = choose(name, "layout", layout, _PACKED_OPS)
    _require_tensors(name, qkv=qkv)
    heads = positive_integer(name, "num_heads", num_heads)
    extras, options = _arguments(name, qkv, masked_out, bias, relative_bias, p, training, seed, scale, causal)
    if len(qkv.shape) != 3:
        raise ValueError(f"lightop.{name}: qkv must have 3 axes, got {len(qkv.shape)}")
    # An extent is -1 where Paddle does not know it, and a tensor under torch.jit.trace.
    if not backend.is_tensor(qkv.shape[2]) and qkv.shape[2] >= 0 and qkv.shape[2] % (3 * heads) != 0:
        raise ValueError(
            f"lightop.{name}: the last axis of qkv must be a multiple of 3 * num_heads, {3 * heads}, got {qkv.shape[2]}"
        )
    outer, inner, width = backend.tracing.extents(qkv)
    by_head = stock.viewable(qkv).reshape([outer, inner, heads, width // heads])
    y = _attend(op, layout, (by_head,), extras, options)
    return stock.with_viewable_gradient(y.reshape([outer, inner, width // 3]))


def _require_tensors(name: str, **tensors: object) -> None:
    for argument, tensor in tensors.items():
        if not backend_of(tensor).is_tensor(tensor):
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
        if tensor is not None and not backend_of(first).is_tensor(tensor):
            raise type_error(name, argument, "a tensor", tensor)
    if scale is not None and not isinstance(scale, (float, Real)):
        raise type_error(name, "scale", "a number or None", scale)
    seed_tensor, p, fixed_seed = mask_arguments(name, first, p, training, seed)
    options = p, fixed_seed, 1.0 if scale is None else scale, scale is not None, causal
    return (masked_out, bias, relative_bias, seed_tensor), options


def _attend(
    op: str, layout: str, operands: tuple[Tensor, ...], extras: tuple[Any, ...], options: tuple[Any, ...]
) -> Tensor:
    backend = backend_of(operands[0])
    tracing = backend.tracing
    operands = tuple(as_matmul_operands(operands))
    first, tensors = operands[0], (*operands, *extras)
    width = tracing.constant(first.shape[3]) if len(first.shape) == 4 else 0
    fuses = fusing_pays(op, width, first.dtype, tracing.device(first)) or not backend.stock.can_merge_axes(tensors)
    if fuses or _has_bad_number(options) or not _is_composable(op, tracing.describe(tensors)):
        y: Tensor = backend.call(op, *tensors, *options)[0]
        return y
    return unfused_attention(layout, operands, extras, options)


def _has_bad_number(options: tuple[Any, ...]) -> bool:
    """The op then refuses the call in its own name, and not in that of the softmax which stands in for it."""
    p, _, scale, *_ = options
    return not (0 <= p <= 1 and -math.inf < scale < math.inf)


@constant_in_graphs
def fusing_pays(op: str, width: int, dtype: Any, device: Any) -> bool:
    return _ask_teller(op, width, dtype, device)


@functools.lru_cache(maxsize=256)
def _ask_teller(op: str, width: int, dtype: Any, device: Any) -> bool:
    """A call that is invalid or unsupported goes to the op too, which says why."""
    operand = abi.TensorType((None, None, None, width), abi.dtype_name(dtype))
    operands = [operand for tensor in _DECLARED[op].inputs if not tensor.optional]
    verdict = abi.tell(_DECLARED[op], operands, _NO_DROPOUT, abi.device_kind(device))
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
    if all(0 not in shape for shape, _, _ in backend_of(q).tracing.describe((q, k))):
        return FORMULAS[0].of_op(stock, q=q, k=k, v=v, **others)
    # Sums of nothing give each input its gradient of zeros.
    inputs = [each for each in (q, k, v, others["bias"], others["relative_bias"]) if each is not None]
    return stock.library.zeros_like(q) + sum(each.flatten()[:0].sum() for each in inputs)


def _packed_op_formula(stock: Stock, qkv: Any, **others: Any) -> Any:
    return _op_formula(stock, **dict(zip("qkv", qkv.chunk(3, 3), strict=True)), **others)


OP_FORMULAS = {
    op: functools.partial(formula, layout=layout)
    for ops, formula in ((_SEPARATE_OPS, _op_formula), (_PACKED_OPS, _packed_op_formula))
    for layout, op in ops.items()
}
