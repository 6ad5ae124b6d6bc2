"""Attention's ops. common_kernels/attention/problem.h has the formula.

There is one for each layout, one for each layout and order that a packed projection can have, and one for packed
samples.
"""

from __future__ import annotations

from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P
from lightop._ops.softmax.ops import CAUSAL, SCALE_IS_FINITE

LAYOUTS = ("BSHD", "SBHD", "BHSD")
PACKED_LAYOUTS = ("BSHD", "SBHD")

BATCH, HEADS, QUERIES, KEYS, DEPTH, VALUE_DEPTH = map(
    Axes, ("batch", "heads", "queries", "keys", "depth", "value_depth")
)
KV_HEADS = Axes("kv_heads", groups=HEADS)

# Without `has_scale` the scale is 1 / sqrt(depth), which a graph may not know yet.
SCALE = Attr("scale", "float", 1.0)
HAS_SCALE = Attr("has_scale", "bool", False, spelling=lambda op: {"scale": op["scale"] if op["has_scale"] else None})

_HEADS_MAKE_GROUPS = Check(
    HEADS.extent.equals(KV_HEADS.extent) | ((KV_HEADS.extent > 0) & (HEADS.extent % KV_HEADS.extent).equals(0)),
    "the heads of k and v",
    ("divide the ", HEADS.extent, " of q"),
    KV_HEADS.extent,
)


def _options(since: int) -> tuple[tuple[Attr, ...], tuple[Check, ...]]:
    """What all the ops have. A window or a soft cap of zero is none."""
    window = Attr("window", "int", 0, since=since, spelling=lambda op: {"window": op["window"] or None})
    softcap = Attr("softcap", "float", 0.0, since=since, spelling=lambda op: {"softcap": op["softcap"] or None})
    return (P, FIXED_SEED, SCALE, HAS_SCALE, CAUSAL, window, softcap), (
        SCALE_IS_FINITE,
        P_IS_A_PROBABILITY,
        Check(window >= 0, "window", "not be negative", window),
        Check((softcap >= 0) & softcap.is_finite(), "softcap", "be finite and not negative", softcap),
    )


def _sinks(since: int) -> Input:
    return Input("sinks", (HEADS,), optional=True, differentiable=True, since=since)


def _operands(q_shape: Shape, k_shape: Shape, v_shape: Shape) -> tuple[Input, ...]:
    q = Input("q", q_shape, differentiable=True, lowers_with_input=True)
    return q, Input("k", k_shape, differentiable=True, dtype_of=q), Input("v", v_shape, differentiable=True, dtype_of=q)


def _shape(layout: str, length: Axes, heads: Axes, depth: Axes) -> Shape:
    return tuple({"B": BATCH, "S": length, "H": heads, "D": depth}[letter] for letter in layout)


def _padded(name: str, layout: str, operands: tuple[Input, ...], keys: Axes, value_depth: Axes, *own: Check) -> Op:
    scores = (BATCH, HEADS, QUERIES, keys)
    lengths = QUERIES.extent + keys.extent
    offsets = Axes("offsets", derived=lengths - (lengths > 0))
    extras = (
        Input("masked_out", (Axes("mask_axes", True),), ("bool",), optional=True, broadcasts_to=scores),
        Input("bias", (Axes("bias_axes", True),), optional=True, differentiable=True, broadcasts_to=scores),
        Input("relative_bias", (HEADS, offsets), optional=True, differentiable=True),
        SEED,
        _sinks(since=2),
        Input("key_lengths", (BATCH,), ("int32",), optional=True, since=2),
    )
    y = Output("y", _shape(layout, QUERIES, HEADS, value_depth), operands[:1], differentiable=True)
    stats = Output("stats", (BATCH, HEADS, QUERIES, 2), ("float32",), produced_if=FOR_BACKWARD)
    attrs, checks = _options(since=2)
    return Op(
        name=f"{name}_{layout.lower()}",
        kernel="attention",
        inputs=(*operands, *extras),
        outputs=(y, stats),
        attrs=(*attrs, FOR_BACKWARD),
        checks=(*checks, *own),
        switches={"batch_axis": layout.index("B"), "head_axis": layout.index("H")},
        shardable=(BATCH, HEADS),
        backward=Backward(saves=(*operands, y, stats, *extras), attrs=attrs),
    )


def _separate(layout: str) -> Op:
    k_shape, v_shape = (_shape(layout, KEYS, KV_HEADS, depth) for depth in (DEPTH, VALUE_DEPTH))
    operands = _operands(_shape(layout, QUERIES, HEADS, DEPTH), k_shape, v_shape)
    return _padded("attention", layout, operands, KEYS, VALUE_DEPTH, _HEADS_MAKE_GROUPS)


def _from_projection(layout: str) -> Op:
    """Each head's row holds its q, k and v, one after the other."""
    width = Axes("width")
    qkv = Input("qkv", _shape(layout, QUERIES, HEADS, width), differentiable=True)
    check = Check((width.extent % 3).equals(0), "each head of qkv", "hold 3 equal parts", width.extent)
    return _padded("self_attention", layout, (qkv,), QUERIES, Axes("depth", derived=width.extent // 3), check)


def _from_projection_by_part(layout: str) -> Op:
    """Each token's row holds all its heads of q, then those of k, then those of v."""
    outer, inner, *_ = _shape(layout, QUERIES, HEADS, DEPTH)
    qkv = Input("qkv", (outer, inner, 3, HEADS, DEPTH), differentiable=True)
    return _padded("joined_attention", layout, (qkv,), QUERIES, DEPTH)


def _varlen() -> Op:
    """Its queries and keys are those of all the samples, end to end."""
    operands = _operands((QUERIES, HEADS, DEPTH), (KEYS, KV_HEADS, DEPTH), (KEYS, KV_HEADS, VALUE_DEPTH))
    starts = Axes("starts")
    extras = (*(Input(name, (starts,), ("int32",)) for name in ("q_starts", "k_starts")), _sinks(since=1), SEED)
    y = Output("y", (QUERIES, HEADS, VALUE_DEPTH), operands[:1], differentiable=True)
    stats = Output("stats", (HEADS, QUERIES, 2), ("float32",), produced_if=FOR_BACKWARD)
    longest = [Attr(name, "int", varies=True) for name in ("max_q", "max_k")]
    options, checks = _options(since=1)
    return Op(
        name="attention_varlen",
        kernel="attention",
        inputs=(*operands, *extras),
        outputs=(y, stats),
        attrs=(*longest, *options, FOR_BACKWARD),
        checks=(
            *checks,
            *(Check(each >= 0, each.name, "not be negative", each) for each in longest),
            Check(starts.extent > 0, "q_starts", "have one more element than there are samples", starts.extent),
            _HEADS_MAKE_GROUPS,
        ),
        switches={"batch_axis": -1, "head_axis": 1},
        shardable=(HEADS,),
        backward=Backward(saves=(*operands, y, stats, *extras), attrs=(*longest, *options)),
    )


OPS = (
    *map(_separate, LAYOUTS),
    *map(_from_projection, PACKED_LAYOUTS),
    *map(_from_projection_by_part, PACKED_LAYOUTS),
    _varlen(),
)
