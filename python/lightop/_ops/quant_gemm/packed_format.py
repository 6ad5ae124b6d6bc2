"""Packed experts as an op's arguments. common_kernels/quant_gemm/format.h describes their bytes."""

from dataclasses import dataclass

from lightop._core.declaration import Attr, Axes, Check, Input
from lightop._core.expr import Expr, Select

PACK_VERSION = 1
SLAB_CHANNELS, STEP_DEPTH = 16, 128
GROUP_SIZES = (32, 64, 128)
_MOST_CHANNELS = 1 << 30
INT8, FP8 = ("int8",), ("float8_e4m3fn",)
LARGEST_FP8 = 448

VERSION = Attr("pack_version", "int", PACK_VERSION)

EXPERTS = Axes("experts")

VERSION_CHECKS = (
    Check(VERSION <= PACK_VERSION, "pack_version", f"be {PACK_VERSION} (a later one needs a newer lightop)", VERSION),
    Check(VERSION >= PACK_VERSION, "pack_version", f"be {PACK_VERSION}", VERSION),
)


def one_of(value: Expr, *choices: int) -> Expr:
    first, *others = choices
    return value.equals(first) | one_of(value, *others) if others else value.equals(first)


@dataclass(frozen=True)
class PackedArguments:
    """One set of packed experts, as arguments whose names begin with a prefix."""

    inputs: tuple[Input, ...]
    attrs: tuple[Attr, ...]
    checks: tuple[Check, ...]

    def attr(self, suffix: str) -> Attr:
        return next(attr for attr in self.attrs if attr.name.endswith(suffix))


def packed_arguments(prefix: str, fp8: Expr | bool = False) -> PackedArguments:
    """`fp8` says whether 8-bit weights are FP8, or is the attribute that does."""
    names = ("bits", "out_channels", "in_channels", "group_size", "scale_dtype")
    bits, outs, ins, group, dtype = (Attr(prefix + name, "int") for name in names)
    has_zeros = Attr(prefix + "has_zero_points", "bool")
    slabs, steps = (outs + SLAB_CHANNELS - 1) // SLAB_CHANNELS, (ins + STEP_DEPTH - 1) // STEP_DEPTH

    def axes(**extents: Expr) -> tuple[Axes, ...]:
        return EXPERTS, *(Axes(prefix + name, derived=extent) for name, extent in extents.items())

    records = Select(group.equals(0), group + 1, steps * STEP_DEPTH // group)
    record_bytes = (dtype.equals(1) * 2 + 2 + has_zeros) * SLAB_CHANNELS
    inputs = (
        Input(prefix + "weight", axes(rows=slabs * SLAB_CHANNELS, row_bytes=steps * bits * (STEP_DEPTH // 8)), INT8),
        Input(prefix + "scales", axes(slabs=slabs, records=records, record_bytes=record_bytes), ("uint8",)),
        Input(prefix + "order", axes(depth_order=steps * STEP_DEPTH), ("int32",), optional=True),
    )
    is_narrow, by_steps = bits.equals(4), group.equals(STEP_DEPTH)
    if isinstance(fp8, Expr):
        of_kind: tuple[Check, ...] = (
            Check(bits.equals(8) | fp8.equals(False), bits.name, "be 8 for FP8 weights", bits),
            Check(
                is_narrow | group.equals(0) | fp8 & by_steps,
                group.name,
                "be 0 for 8-bit weights, or 128 for FP8",
                group,
            ),
        )
    elif fp8:
        of_kind = (Check(is_narrow | group.equals(0) | by_steps, group.name, "be 0 or 128 for FP8 weights", group),)
    else:
        of_kind = (Check(is_narrow | group.equals(0), group.name, "be 0 for 8-bit weights", group),)
    checks = (
        Check(one_of(bits, 4, 8), bits.name, "be 4 or 8", bits),
        *(
            Check((n >= 1) & (n <= _MOST_CHANNELS), n.name, f"be between 1 and {_MOST_CHANNELS}", n)
            for n in (outs, ins)
        ),
        Check(one_of(group, 0, *GROUP_SIZES), group.name, "be 32, 64, 128, or 0 for a scale per channel", group),
        Check(one_of(dtype, 1, 2, 3), dtype.name, "be the number of float32, float16 or bfloat16", dtype),
        *of_kind,
        Check(is_narrow | has_zeros.equals(False), has_zeros.name, "be false for 8-bit weights", has_zeros),
    )
    return PackedArguments(inputs, (bits, outs, ins, group, dtype, has_zeros), checks)


PACKED = packed_arguments("")
