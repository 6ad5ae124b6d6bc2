"""Convolution with a bias, a residual and an activation, on plain or packed weights, and the packing itself."""

from __future__ import annotations

from dataclasses import replace

from lightop._core.declaration import Attr, Axes, Check, Input, Op, Output
from lightop._core.expr import Expr, Select
from lightop._ops.activation import ACT, ACT_CHECKS, ACT_PARAM
from lightop._ops.channel_norm.common import CHANNEL_AXIS, CHANNELS_LAST, LAYOUT_CHECKS
from lightop._ops.common import OUT_DTYPE

from .options import OP

PACK_VERSION = 1
# Bounds strides, pads, dilations and kernel sizes, so that no sum or product of them overflows.
LARGEST_STEP = 1 << 24
_MOST_CHANNELS = 1 << 56

STRIDES = (Attr("stride_h", "int", 1), Attr("stride_w", "int", 1))
PADS = tuple(Attr(f"pad_{side}", "int", 0) for side in ("top", "bottom", "left", "right"))
# Pad so that the result has ceil(size / stride) pixels, with the odd one at the end. The pads are then ignored.
SAME = Attr("same", "bool", False)
DILATIONS = (Attr("dilation_h", "int", 1), Attr("dilation_w", "int", 1))
GROUPS = Attr("groups", "int", 1)
OUT_CHANNELS = Attr("out_channels", "int", 0)
VERSION = Attr("pack_version", "int", PACK_VERSION)
LANES = Attr("lanes", "int")
# The result is out_scale * act(...) + out_shift.
AFTER_ACT = (Attr("out_scale", "float", 1.0, since=2), Attr("out_shift", "float", 0.0, since=2))
# Allows Winograd's method, whose error follows the largest values near a pixel and not the pixel's own terms.
WINOGRAD = Attr("winograd", "bool", False, since=2)

SAMPLES, FILTERS, DEPTH = Axes("samples"), Axes("filters"), Axes("group_channels")
KERNEL = (Axes("kernel_h"), Axes("kernel_w"))
PANELS, PANEL_LANES = Axes("panels"), Axes("panel_lanes")
# What these three mean depends on `channel_axis`.
FEATURES = (Axes("axis_1"), Axes("axis_2"), Axes("axis_3"))

X = Input("x", (SAMPLES, *FEATURES))
WEIGHT = Input("weight", (FILTERS, DEPTH, *KERNEL), lowers_with_input=True)
PACKED = Input("packed", (PANELS, *KERNEL, DEPTH, PANEL_LANES), lowers_with_input=True)


def _by_layout(channels_first: Expr, channels_innermost: Expr) -> Expr:
    return Select(CHANNEL_AXIS.equals(1), channels_first, channels_innermost)


def _in_range(value: Expr, name: str, least: int, most: int = LARGEST_STEP) -> Check:
    return Check((value >= least) & (value <= most), name, f"be between {least} and {most}", value)


def _ceil_div(value: Expr, divisor: Expr) -> Expr:
    return (value + divisor - 1) // divisor


def _spatial_axis(index: int, name: str) -> tuple[Expr, Check]:
    """The result's extent along it, and the check that there is one."""
    size = _by_layout(FEATURES[index + 1].extent, FEATURES[index].extent)
    padded = size + PADS[2 * index] + PADS[2 * index + 1]
    span = (KERNEL[index].extent - 1) * DILATIONS[index] + 1
    fits = Check(SAME | (padded >= span), f"the padded {name} of x", ("be at least the kernel's ", span), padded)
    return Select(SAME, _ceil_div(size, STRIDES[index]), (padded - span) // STRIDES[index] + 1), fits


def _convolution(
    name: str, weight: Input, filters: Axes, attrs: tuple[Attr, ...] = (), checks: tuple[Check, ...] = ()
) -> Op:
    count = filters.derived or filters.extent
    channels = _by_layout(FEATURES[0].extent, FEATURES[2].extent)
    (height, height_fits), (width, width_fits) = _spatial_axis(0, "height"), _spatial_axis(1, "width")
    extents = (_by_layout(count, height), _by_layout(height, width), _by_layout(width, count))
    shape = (SAMPLES, *(Axes(f"out_axis_{axis}", derived=extent) for axis, extent in enumerate(extents, 1)))
    residual = Input("residual", shape, optional=True)
    activation = (replace(ACT, default=0), replace(ACT_PARAM, default=0.0))
    return Op(
        name=name,
        kernel="conv",
        inputs=(X, weight, Input("bias", (filters,), optional=True), residual),
        outputs=(Output("y", shape, (residual, X), channels_last=CHANNELS_LAST),),
        attrs=(*STRIDES, *PADS, SAME, *DILATIONS, GROUPS, *activation, CHANNEL_AXIS, CHANNELS_LAST, *attrs),
        checks=(
            *checks,
            *LAYOUT_CHECKS,
            *ACT_CHECKS,
            *(_in_range(step, step.name, 1) for step in (*STRIDES, *DILATIONS)),
            *(_in_range(pad, pad.name, 0) for pad in PADS),
            _in_range(KERNEL[0].extent, "the kernel's height", 1),
            _in_range(KERNEL[1].extent, "the kernel's width", 1),
            Check(GROUPS >= 1, "groups", "be at least 1", GROUPS),
            Check((channels % GROUPS).equals(0), "groups", ("divide the ", channels, " input channels"), GROUPS),
            Check((count % GROUPS).equals(0), "groups", ("divide the ", count, " output channels"), GROUPS),
            Check(
                (channels // GROUPS).equals(DEPTH.extent),
                weight.name,
                ("have ", channels // GROUPS, " input channels, those of x over groups"),
                DEPTH.extent,
            ),
            height_fits,
            width_fits,
        ),
        shardable=(SAMPLES,),
    )


_PANELS_NEEDED = _ceil_div(OUT_CHANNELS, PANEL_LANES.extent)
_PACKED_CHECKS = (
    Check(VERSION <= PACK_VERSION, "pack_version", f"be {PACK_VERSION} (a later one needs a newer lightop)", VERSION),
    Check(VERSION >= PACK_VERSION, "pack_version", f"be {PACK_VERSION}", VERSION),
    _in_range(OUT_CHANNELS, "out_channels", 0, _MOST_CHANNELS),
    Check(PANEL_LANES.extent >= 1, "packed", "have at least 1 lane", PANEL_LANES.extent),
    Check(
        PANELS.extent.equals(_PANELS_NEEDED),
        "packed",
        ("have ", _PANELS_NEEDED, " panels for ", OUT_CHANNELS, " out_channels"),
        PANELS.extent,
    ),
)


def _pack() -> Op:
    """Output channel `panel * lanes + lane` goes to [panel, :, :, :, lane], and the spare lanes are zero."""
    panels, lanes = Axes("panels", derived=_ceil_div(FILTERS.extent, LANES)), Axes("panel_lanes", derived=LANES)
    return Op(
        name="conv2d_pack",
        kernel="conv_pack",
        inputs=(WEIGHT,),
        outputs=(Output("packed", (panels, *KERNEL, DEPTH, lanes), (OUT_DTYPE, WEIGHT)),),
        attrs=(LANES, OUT_DTYPE),
        checks=(_in_range(LANES, "lanes", 1),),
    )


ON_PLAIN_WEIGHTS = _convolution(OP, WEIGHT, FILTERS)

OPS = (
    ON_PLAIN_WEIGHTS,
    _convolution(
        "conv2d_packed",
        PACKED,
        Axes("filters", derived=OUT_CHANNELS),
        (OUT_CHANNELS, VERSION, *AFTER_ACT, WINOGRAD),
        _PACKED_CHECKS,
    ),
    _pack(),
)
