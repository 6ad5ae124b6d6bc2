"""Convolution: its fused formula and its cases. A "shape" is a whole Problem, since no tensor's implies the others."""

import functools
import math
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.ops.common import ACTIVATIONS, act_param_of
from tests.ops.conv.oracle import as_pair, axis_plans, convolve, four_pads
from tests.oracle import formulas
from tests.oracle.arrays import MANTISSA_BITS, SMALLEST_EXPONENT, Array, random_array
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded, Variable
from tests.oracle.spec import Case, Layer, Spec


class Problem(NamedTuple):
    batch: int
    image: int | tuple
    in_channels: int
    out_channels: int
    kernel: int | tuple = 1
    stride: int | tuple = 1
    padding: int | tuple | str = 0
    dilation: int | tuple = 1
    groups: int = 1

    @property
    def options(self):
        return {name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups")}

    @property
    def out_image(self):
        plans = axis_plans(as_pair(self.image), as_pair(self.kernel), self.stride, self.padding, self.dilation)
        return tuple(extent for *_, extent in plans)


def depthwise(batch, image, channels, *geometry):
    return Problem(batch, image, channels, channels, *geometry)._replace(groups=channels)


def _stored(value, dtype):
    """Known only to a last place of a 16-bit `dtype`: Paddle's casts truncate."""
    if dtype == "float32":
        return value
    spacing = np.maximum(np.abs(value.data.value), 2.0 ** SMALLEST_EXPONENT[dtype]) * 2.0 ** -MANTISSA_BITS[dtype]
    return value.with_data(Bounded(value.data.value, value.data.size + spacing / ARITHMETIC_ERROR))


def _stock_activation(z, name, parameter):
    """Frameworks' smooth activations and their slopes are right to a few last places of 1 or z, not of the result."""
    y, scale = formulas.activation(z, name, parameter), 4 * np.maximum(np.abs(z.data.value), 1)
    if name not in ("softrelu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"):
        return y
    zeros = np.zeros(z.shape)
    return y + Variable(Bounded(zeros, scale), [(z, lambda g: Bounded(zeros, scale * np.abs(g.value)))])


def _reference(mask, x, weight, bias=None, residual=None, *, unfused=False, **options):
    store, activation = (_stored, _stock_activation) if unfused else (lambda value, dtype: value, formulas.activation)
    dtype, planar = (x if residual is None else residual).dtype, options["data_format"] == "NCHW"
    geometry = {name: options[name] for name in ("stride", "padding", "dilation", "groups") if name in options}
    z = store(convolve(x.moveaxis(1, -1) if planar else x, weight, **geometry), x.dtype)
    z = z if bias is None else store(z + bias, x.dtype)
    z = z.moveaxis(-1, 1) if planar else z
    z = z if residual is None else store(z + residual, dtype)
    return [(store(activation(z, options["act"], act_param_of(options)), dtype), dtype)]


def _packed_reference(mask, x, packed, *, out_channels, pack_version=1, out_scale=1.0, out_shift=0.0, **arguments):
    panels, height, width, depth, lanes = packed.shape
    weight = packed.data.value.transpose(0, 4, 3, 1, 2).reshape(panels * lanes, depth, height, width)
    ((y, dtype),) = _reference(mask, x, Variable(weight[:out_channels]), **arguments)
    return [(y if (out_scale, out_shift) == (1, 0) else y * out_scale + out_shift, dtype)]


def _panels(weight, lanes):
    whole = np.pad(weight, [(0, -len(weight) % lanes), (0, 0), (0, 0), (0, 0)])
    return whole.reshape(len(whole) // lanes, lanes, *weight.shape[1:]).transpose(0, 3, 4, 2, 1)


def _pack_reference(mask, weight, *, lanes, out_dtype=None):
    return [(Variable(_panels(weight.data.value, lanes)), out_dtype or weight.dtype)]


def _lower(case):
    options = dict(case.options)
    padding, planar = options.pop("padding", 0), options.pop("data_format") == "NCHW"
    attrs = dict(zip(("pad_top", "pad_bottom", "pad_left", "pad_right"), four_pads(padding), strict=True))
    for name in ("stride", "dilation"):
        attrs[f"{name}_h"], attrs[f"{name}_w"] = as_pair(options.pop(name, 1))
    attrs |= {"same": padding == "same", "channel_axis": 1 if planar else -1}
    attrs |= {"channels_last": planar and case.tensors["x"].layout == "channels_last"}
    attrs |= {"act": list(ACTIVATIONS).index(options["act"]), "act_param": act_param_of(options)}
    return case.spec.name, options | attrs


def _tensor_shapes(problem, options):
    def activation(image, channels):
        planar = options["data_format"] == "NCHW"
        return (problem.batch, channels, *image) if planar else (problem.batch, *image, channels)

    return {
        "x": activation(as_pair(problem.image), problem.in_channels),
        "weight": (problem.out_channels, problem.in_channels // problem.groups, *as_pair(problem.kernel)),
        "bias": (problem.out_channels,),
        "residual": activation(problem.out_image, problem.out_channels),
    }


DENSE, DEPTHWISE = Problem(2, (7, 6), 8, 24, 3, 1, 1), depthwise(2, (7, 9), 24, 3, 1, 1)
SHAPES = (
    *(DENSE, DEPTHWISE, Problem(2, (6, 7), 6, 9, (2, 3), (2, 1), (0, 1, 2, 0), (1, 2), 3)),
    # Pointwise: channel counts round each vector width, and pixel counts round each tile.
    *(Problem(1, (1, pixels), 8, out) for pixels, out in [(1, 8), (2, 16), (3, 40), (4, 72), (5, 136), (13, 1)]),
    *(Problem(1, 5, 58, 58), Problem(3, 9, 16, 24, 1, 2), Problem(1, 4, 7, 35, 1, 1, 1), Problem(2, 1, 264, 200)),
    *(Problem(1, 21, 8, 8), Problem(1, 8, 256, 200)),
    # General.
    *(Problem(1, (17, 14), 3, 20, 7, 2, 3), Problem(2, 8, 16, 8, 3, 2, "same"), Problem(1, 5, 80, 72, 3, 1, 1)),
    *(Problem(1, 9, 8, 16, 3, 1, "same", 2), Problem(1, (4, 9), 8, 8, (4, 2), (1, 3), "valid")),
    *(Problem(1, 2, 8, 8, 5, 1, (4, 1, 2, 6)), Problem(1, 9, 8, 8, 2, 4, "same"), Problem(1, 3, 8, 8, 3, 90, 100)),
    # One or two filters, along long runs.
    *(Problem(2, (4, 11), 13, 1, 3, 1, 1), Problem(1, (7, 20), 16, 2, (3, 2), 2, 1, (2, 1))),
    # Grouped, and depthwise with a multiplier.
    *(Problem(1, 5, 8, 32, 3, 1, 1, 1, 2), Problem(2, 4, 12, 60, 1, 1, 0, 1, 3), Problem(1, 5, 4, 8, 3, 1, 1, 1, 4)),
    # Depthwise.
    *(depthwise(1, (9, 11), c, k, s, k // 2) for c, k, s in [(32, 3, 2), (58, 3, 1), (40, 5, 1), (19, 5, 2)]),
    *(depthwise(2, 8, 16, 3, 2, "same"), depthwise(1, (3, 70), 8, 3, 1, 1), depthwise(3, 1, 8, 5, 1, 2)),
    *(depthwise(1, 8, 16, 7, 1, 3), depthwise(1, 9, 8, 3, 1, 2, 2), depthwise(1, 10, 3, (2, 4), 3, (0, 2, 5, 0))),
    *(depthwise(1, 8, 8, (5, 3), (1, 2), (2, 0), (2, 1)), depthwise(2, 4, 1, 1), depthwise(1, 3, 8, 3, 2, 6)),
)
EMPTY_SHAPES = (
    *(Problem(0, 5, 8, 8, 3), depthwise(0, 5, 8, 3), Problem(2, 4, 8, 0), Problem(2, 4, 0, 8, 3, 1, 1)),
    *(Problem(2, (0, 4), 8, 8, 3, 1, "same"), Problem(1, (0, 3), 8, 8, 1, 1, 1), depthwise(1, (3, 0), 8, 3, 1, 2)),
)
LARGE_SHAPES = {
    "cpu": (
        *(Problem(70001, 1, 8, 8), depthwise(70001, (1, 2), 8, (1, 3), 1, (0, 1)), Problem(1, 64, 3, 32, 3, 2, 1)),
        *(Problem(2, 14, 256, 64, 3, 1, 1), Problem(1, 7, 2048, 96), depthwise(2, 28, 144, 3, 1, 1)),
        *(depthwise(1, 20, 8, 31, 1, "same"), depthwise(1, 4, 2, 47, 1, "same")),
    ),
    "cuda": (
        *(Problem(70001, 1, 8, 8), depthwise(70001, (1, 2), 8, 3, 1, 1), Problem(2, 224, 8, 64, 7, 2, 3)),
        *(Problem(4, 56, 64, 64, 3, 1, 1), Problem(4, 56, 64, 256), Problem(4, 28, 128, 128, 3, 2, 1)),
        *(
            Problem(8, 14, 1024, 256),
            Problem(8, 7, 512, 512, 3, 1, 1),
            Problem(4, 56, 24, 144),
            Problem(32, 1, 960, 240),
        ),
        *(depthwise(4, 112, 32, 3, 1, 1), depthwise(2, 112, 96, 3, 2, 1), depthwise(8, 28, 120, 5, 1, 2)),
        *(depthwise(8, 14, 672, 5, 2, 2), depthwise(32, 7, 960, 3, 1, 1), depthwise(4, 28, 58, 3, 1, 1)),
        *(depthwise(2, 28, 192, 7, 1, 3), Problem(2, 28, 64, 64, 3, 1, 1, 1, 4), depthwise(1, (70001, 1), 8, 3, 1, 1)),
    ),
}


@st.composite
def _problems(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    channels = st.integers(1, 20) | st.sampled_from([8, 16, 24, 40, 72])
    groups, depth, filters = draw(
        st.tuples(st.just(1), channels, channels)
        | st.tuples(st.just(1), st.sampled_from([8, 24]), st.sampled_from([8, 16, 72]))
        | st.tuples(channels, st.just(1), st.just(1))
        | st.tuples(st.integers(2, 3), st.integers(1, 5), channels)
    )
    kernel, stride = draw(st.sampled_from([(1, 1), (3, 3), (5, 5), pair(1, 5)])), pair(1, 3)
    dilation = draw(st.sampled_from([(1, 1), pair(1, 3)]))
    padding = draw(st.sampled_from(["same", "valid", pair(0, 2), (*pair(0, 3), *pair(0, 3))]))
    pads, image = four_pads(padding), list(pair(1, 12))
    for axis in range(2 * (padding != "same")):
        image[axis] = max(image[axis], (kernel[axis] - 1) * dilation[axis] + 1 - sum(pads[2 * axis : 2 * axis + 2]))
    sizes = draw(st.integers(1, 3)), tuple(image), groups * depth, groups * filters
    return Problem(*sizes, kernel, stride, padding, dilation, groups)


_LIKELY = {
    **dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w"), (1, 1, 1, 1, 2, 2, 3, 7)),
    **dict.fromkeys(("pad_top", "pad_bottom", "pad_left", "pad_right"), (0, 1, 1, 2, 9)),
    **{"channel_axis": (1, -1), "groups": (1, 1, 2, 3, 8, 17), "lanes": (1, 3, 8, 16, 32), "pack_version": (1,)},
}


def _meet_checks(drawer, known):
    groups, (depth,), (filters,) = known["groups"], known["group_channels"], known["filters"]
    if drawer.rng.random() < 0.35:
        groups, depth, filters = drawer.extent(), 1, 1
        known["kernel_h"] = known["kernel_w"] = (drawer.rng.choice([1, 3, 3, 5, 7]),)
    filters *= groups
    known |= {"groups": groups, "group_channels": (depth,), "filters": (filters,), "out_channels": filters % 2**63}
    known["axis_1" if known["channel_axis"] == 1 else "axis_3"] = (groups * depth,)
    known["channels_last"] &= known["channel_axis"] == 1
    if "panel_lanes" in known:
        lanes = drawer.rng.choice([*_LIKELY["lanes"], max(filters, 1)])
        known |= {"panel_lanes": (lanes,), "panels": (-(-filters // lanes),)}


class _ConvSpec(Spec):
    def case(self, shape=None, dtype="float32", dtypes=None, without=(), **options):
        """A random call that wants no gradient. Its sums have a deviation near 3, to reach every activation's kinks."""
        problem = self.shapes[0] if shape is None else shape
        rng, options = np.random.default_rng(zlib.crc32(repr(problem).encode())), self.options | options
        tensors = {
            name: random_array(rng, tensor_shape, (dtypes or {}).get(name, dtype))
            for name, tensor_shape in self.tensor_shapes(problem, options).items()
            if name not in without
        }
        weight = tensors["weight"]
        tensors["weight"] = Array.of(weight.values * 3 / max(math.prod(weight.shape[1:]), 1) ** 0.5, weight.dtype)
        return Case(self, tensors, problem.options | options, (None,), ())


CONV = _ConvSpec(
    name="conv2d_bias_act",
    reference=_reference,
    tensor_shapes=_tensor_shapes,
    optional=("bias", "residual"),
    options={"act": "hardswish", "data_format": "NHWC"},
    variants=(
        *({"act": act, "act_param": parameter} for act, parameter in ACTIVATIONS.items()),
        *({"act": a, "act_param": p} for a, p in [("leaky_relu", -0.5), ("hardsigmoid", 0.2), ("power", 3.0)]),
    ),
    forms=({}, {"data_format": "NCHW"}),
    shapes=SHAPES,
    empty_shapes=EMPTY_SHAPES,
    large_shapes=LARGE_SHAPES,
    shape_strategy=_problems(),
    layers=(Layer("Conv2dBiasAct"),),
    generic=False,
    lower=_lower,
    likely_attributes=_LIKELY,
    meet_checks=_meet_checks,
)
# The formula as a framework's own operators compute it, with each step's result stored in its dtype.
UNFUSED = replace(CONV, reference=functools.partial(_reference, unfused=True))
# These two have no public function. Their cases are made from CONV's, below.
PACKED = replace(CONV, name="conv2d_packed", reference=_packed_reference, layers=())
PACK = Spec("conv2d_pack", _pack_reference, None, generic=False, likely_attributes=_LIKELY)
SPECS = (CONV, PACKED, PACK)


def packing(case, lanes, **options):
    return Case(PACK, {"weight": case.tensors["weight"]}, {"lanes": lanes} | options, (None,), ())


def with_packed_weight(case, lanes):
    tensors = dict(case.tensors)
    weight = tensors.pop("weight")
    tensors["packed"] = Array(_panels(weight.values, lanes), weight.dtype)
    return replace(case, spec=PACKED, tensors=tensors, options=case.options | {"out_channels": weight.shape[0]})


def with_gradients(case, wanted=None):
    ((y, dtype),) = case.evaluate(None)[1]
    incoming = random_array(np.random.default_rng(1), y.shape, dtype)
    return replace(case, grads=(incoming,), wanted=tuple(wanted or case.tensors))
