"""Attention with a bias, a mask and dropout. common_kernels/attention/problem.h has the formula.

There is an op for each layout, and for each that a packed projection can have.
"""

from .declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output, Shape
from .dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P
from .softmax import CAUSAL, SCALE_IS_FINITE

LAYOUTS = ("BSHD", "SBHD", "BHSD")
PACKED_LAYOUTS = ("BSHD", "SBHD")

# Without `has_scale` the scale is 1 / sqrt(depth), which a graph may not know yet.
SCALE, HAS_SCALE = Attr("scale", "float", 1.0), Attr("has_scale", "bool", False)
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
