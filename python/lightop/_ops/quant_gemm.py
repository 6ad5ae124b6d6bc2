"""Quantised products: per-token quantisation, the dense int8 GEMM, and GEMMs over a mixture of experts.

common_kernels/quant_gemm/format.h describes the packed experts.
"""

from dataclasses import dataclass

from .common import OUT_DTYPE, ROWS, WIDTH
from .declaration import Attr, Axes, Check, Input, Op, Output
from .expr import Expr, Select

PACK_VERSION = 1
SLAB_CHANNELS, STEP_DEPTH = 16, 128
GROUP_SIZES = (32, 64, 128)
_MOST_CHANNELS = 1 << 30
_INT8 = ("int8",)

VERSION = Attr("pack_version", "int", PACK_VERSION)
ACTIVATION_BITS = Attr("activation_bits", "int")

TOKENS, SLOTS, EXPERTS, DEPTH = Axes("tokens"), Axes("top_k"), Axes("experts"), Axes("depth")
TOPK_IDS = Input("topk_ids", (TOKENS, SLOTS), ("int32", "int64"))

_HAS_OUT_DTYPE = Check(OUT_DTYPE.differs_from(0), "out_dtype", "be float32, float16 or bfloat16", OUT_DTYPE)
_VERSION_CHECKS = (
    Check(VERSION <= PACK_VERSION, "pack_version", f"be {PACK_VERSION} (a later one needs a newer lightop)", VERSION),
    Check(VERSION >= PACK_VERSION, "pack_version", f"be {PACK_VERSION}", VERSION),
)


def _one_of(value: Expr, *choices: int) -> Expr:
    first, *others = choices
    return value.equals(first) | _one_of(value, *others) if others else value.equals(first)


@dataclass(frozen=True)
class _Packed:
    """One set of packed experts, as arguments whose names begin with a prefix."""

    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    checks: tuple[Check, ...]

    def attr(self, suffix: str) -> Attr:
        return next(attr for attr in self.attrs if attr.name.endswith(suffix))


def _packed(prefix: str) -> _Packed:
    names = ("bits", "out_channels", "in_channels", "group_size", "scale_dtype")
    bits, outs, ins, group, dtype = (Attr(prefix + name, "int") for name in names)
    has_zeros = Attr(prefix + "has_zero_points", "bool")
    slabs, steps = (outs + SLAB_CHANNELS - 1) // SLAB_CHANNELS, (ins + STEP_DEPTH - 1) // STEP_DEPTH

    def axes(**extents: Expr) -> tuple[Axes, ...]:
        return EXPERTS, *(Axes(prefix + name, derived=extent) for name, extent in extents.items())

    records = Select(group.equals(0), group + 1, steps * STEP_DEPTH // group)
    record_bytes = (dtype.equals(1) * 2 + 2 + has_zeros) * SLAB_CHANNELS
    inputs = (
        Input(prefix + "weight", axes(rows=slabs * SLAB_CHANNELS, row_bytes=steps * bits * (STEP_DEPTH // 8)), _INT8),
        Input(prefix + "scales", axes(slabs=slabs, records=records, record_bytes=record_bytes), ("uint8",)),
        Input(prefix + "order", axes(depth_order=steps * STEP_DEPTH), ("int32",), optional=True),
    )
    is_narrow = bits.equals(4)
    checks = (
        Check(_one_of(bits, 4, 8), bits.name, "be 4 or 8", bits),
        *(
            Check((n >= 1) & (n <= _MOST_CHANNELS), n.name, f"be between 1 and {_MOST_CHANNELS}", n)
            for n in (outs, ins)
        ),
        Check(_one_of(group, 0, *GROUP_SIZES), group.name, "be 32, 64, 128, or 0 for a scale per channel", group),
        Check(_one_of(dtype, 1, 2, 3), dtype.name, "be the number of float32, float16 or bfloat16", dtype),
        Check(is_narrow | group.equals(0), group.name, "be 0 for 8-bit weights", group),
        Check(is_narrow | has_zeros.equals(False), has_zeros.name, "be false for 8-bit weights", has_zeros),
    )
    return _Packed(inputs, (bits, outs, ins, group, dtype, has_zeros), checks)


def _quantize() -> Op:
    x = Input("x", (ROWS, WIDTH))
    outputs = Output("quantized", x.shape, _INT8), Output("scale", (ROWS, 1), ("float32",))
    return Op(name="quantize_per_token", kernel="quantize", inputs=(x,), outputs=outputs, shardable=(ROWS,))


def _dense(transposed: bool) -> Op:
    """linear_w8a8 takes `b` as layers store it, because Paddle and OneFlow would copy the view `weight.T`."""
    channels = Axes("channels")
    return Op(
        name="linear_w8a8" if transposed else "gemm_w8a8",
        kernel="dense_gemm",
        inputs=(
            Input("a", (TOKENS, DEPTH), _INT8),
            Input("b", (channels, DEPTH) if transposed else (DEPTH, channels), _INT8, transposed=transposed),
            Input("scale_a", (Axes("scale_a_axes", True),), broadcasts_to=(TOKENS, 1)),
            Input("scale_b", (Axes("scale_b_axes", True),), broadcasts_to=(1, channels)),
            Input("bias", (channels,), optional=True),
        ),
        outputs=(Output("y", (TOKENS, channels), (OUT_DTYPE,)),),
        attrs=(OUT_DTYPE,),
        checks=(_HAS_OUT_DTYPE,),
        shardable=(TOKENS, channels),
    )


def _moe_gemm(weight_bits: int, activation_bits: int) -> Op:
    experts, own_slots = _packed(""), Axes("own_slots", variadic=True)
    bits, ins = experts.attr("bits"), experts.attr("in_channels")
    if is_quantized := activation_bits == 8:
        rows = Input("a", (TOKENS, own_slots, DEPTH), _INT8)
        operands: tuple[Input, ...] = (
            rows,
            Input("scale_a", (Axes("scale_axes", True),), broadcasts_to=(TOKENS, own_slots, 1)),
        )
    else:
        rows = Input("x", (TOKENS, own_slots, DEPTH))
        operands = (rows,)
    shape = (TOKENS, SLOTS, Axes("channels", derived=experts.attr("out_channels")))
    return Op(
        name=f"moe_gemm_w{weight_bits}a{activation_bits}",
        kernel="moe_gemm",
        inputs=(*operands, TOPK_IDS, Input("topk_weights", TOPK_IDS.shape, optional=True), *experts.inputs),
        outputs=(Output("y", shape, (OUT_DTYPE if is_quantized else rows,)),),
        attrs=(*experts.attrs, VERSION, *[OUT_DTYPE] * is_quantized),
        checks=(
            *_VERSION_CHECKS,
            *experts.checks,
            *[_HAS_OUT_DTYPE] * is_quantized,
            Check(bits.equals(weight_bits), "experts", f"have {weight_bits} bits", bits),
            Check(rows.rank <= 3, rows.name, "have 2 or 3 axes", rows.rank),
            Check(
                rows.rank.equals(2) | rows.extent(1).equals(SLOTS.extent),
                rows.name,
                ("have one row for each token, or the ", SLOTS.extent, " of top_k"),
                rows.extent(1),
            ),
            Check(DEPTH.extent.equals(ins), rows.name, ("have the experts' ", ins, " input channels"), DEPTH.extent),
        ),
        shardable=(TOKENS,),
    )


def _fused_experts() -> Op:
    x, first, second = Input("x", (TOKENS, DEPTH)), _packed("w1_"), _packed("w2_")
    hidden, inner, both_halves = first.attr("in_channels"), second.attr("in_channels"), first.attr("out_channels")
    all_narrow = first.attr("bits").equals(4) & second.attr("bits").equals(4)
    return Op(
        name="fused_experts",
        kernel="fused_experts",
        inputs=(x, TOPK_IDS, Input("topk_weights", TOPK_IDS.shape), *first.inputs, *second.inputs),
        outputs=(Output("y", x.shape, (x,)),),
        attrs=(*first.attrs, *second.attrs, ACTIVATION_BITS, VERSION),
        checks=(
            *_VERSION_CHECKS,
            *first.checks,
            *second.checks,
            Check(_one_of(ACTIVATION_BITS, 8, 16), "activation_bits", "be 8 or 16", ACTIVATION_BITS),
            Check(all_narrow | ACTIVATION_BITS.equals(8), "activation_bits", "be 8 for 8-bit weights", ACTIVATION_BITS),
            Check(DEPTH.extent.equals(hidden), "x", ("have w1's ", hidden, " input channels"), DEPTH.extent),
            Check(
                both_halves.equals(inner * 2),
                "w1",
                ("have ", inner * 2, " output channels, twice w2's input"),
                both_halves,
            ),
            Check(
                second.attr("out_channels").equals(hidden),
                "w2",
                ("have ", hidden, " output channels, like w1's input"),
                second.attr("out_channels"),
            ),
        ),
        shardable=(TOKENS,),
    )


OPS = (_quantize(), _dense(False), _dense(True), _moe_gemm(8, 8), _moe_gemm(4, 8), _moe_gemm(4, 16), _fused_experts())
