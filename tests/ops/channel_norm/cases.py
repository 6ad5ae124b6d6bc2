"""Group norm and batch norm: their formulas and their cases. Shapes are [samples, channels, ...] in either format."""

import functools
import math

import numpy as np
from hypothesis import strategies as st

from tests.ops.common import ACTIVATIONS, BAD_EPSILONS, BAD_SHARES, NOT_FINITE, act_param_of
from tests.oracle import formulas
from tests.oracle.arrays import Array
from tests.oracle.spec import Layer, Spec

SHAPES = (
    *((3, 6, 4, 5), (4, 1), (7, 3), (2, 6, 3, 5), (2, 8, 3, 2, 2), (3, 1, 33), (5, 48, 7, 7), (2, 320, 8, 8)),
    *((3, 20, 14, 14), (2, 2100, 3), (40, 4, 6), (1, 3, 9000), (2, 16, 40, 40), (17, 8, 7, 7), (70, 3, 5)),
    *((3, 4, 13, 11), (2, 2, 1301), (17, 1, 1030)),
)
LARGE_SHAPES = {
    "cpu": ((70001, 2, 2), (5, 12, 90, 101), (1, 2, 700, 700)),
    "cuda": (
        *((70001, 2, 2), (16, 320, 32, 32), (1, 128, 200, 200), (96, 256, 14, 14), (64, 512, 7, 7)),
        *((3, 5, 601, 601), (70001, 64), (2, 70001, 8), (2, 2560, 16, 16), (128, 17, 56, 56)),
        *((16, 96, 57, 57), (300, 3, 35, 35)),
    ),
}
SHAPE_STRATEGY = st.builds(
    lambda samples, channels, space: (samples, channels, *space),
    st.integers(0, 5),
    st.integers(1, 12) | st.sampled_from([24, 64, 80, 300]),
    st.lists(st.integers(1, 9), max_size=3),
)
FORMATS = ({}, {"data_format": "NHWC"})
AFFINE = ("weight", "bias")
_STATISTICS = {
    "running_mean": lambda normal: normal,
    "running_var": lambda normal: Array.of(np.abs(normal.values) + 0.25, normal.dtype),
}


def _as_lines(tensor, data_format):
    """As [samples, channels, positions]."""
    tensor = tensor.moveaxis(-1, 1) if data_format == "NHWC" else tensor
    return tensor.reshape((*tensor.shape[:2], math.prod(tensor.shape[2:])))


def _from_lines(lines, shape, data_format):
    return (lines.moveaxis(1, -1) if data_format == "NHWC" else lines).reshape(shape)


def _per_channel(vector):
    return vector.reshape((*vector.shape, 1))


def _affine(n, weight, bias):
    n = n if weight is None else n * _per_channel(weight)
    return n if bias is None else n + _per_channel(bias)


def _group_norm(
    mask,
    x,
    weight=None,
    bias=None,
    *,
    act,
    celu,
    num_groups,
    alpha=1.0,
    eps=1e-5,
    data_format="NCHW",
    out_dtype=None,
    act_param=None,
):
    lines = _as_lines(formulas.celu(x, alpha) if celu else x, data_format)
    samples, channels, positions = lines.shape
    sets = lines.reshape((samples, num_groups, channels // num_groups * positions))
    z = _affine(formulas.normalised(sets, (-1,), eps).reshape(lines.shape), weight, bias)
    return [(_from_lines(formulas.activation(z, act, act_param), x.shape, data_format), out_dtype or x.dtype)]


def _batch_norm(mask, x, running_mean=None, running_var=None, weight=None, bias=None, residual=None, **options):
    data_format, eps, act = options.get("data_format"), options.get("eps", 1e-5), options.get("act", "relu")
    lines = _as_lines(x, data_format)
    if options["training"]:
        n = formulas.normalised(lines, (0, 2), eps)
    else:
        n = (lines - _per_channel(running_mean)) * (_per_channel(running_var) + eps) ** -0.5
    z = _from_lines(_affine(n, weight, bias), x.shape, data_format)
    y = formulas.activation(z if residual is None else z + residual, act, act_param_of(options))
    return [(y, options.get("out_dtype") or (x if residual is None else residual).dtype)]


def _channel_affine(mask, x, bias=None, residual=None, weight=None, running_mean=None, running_var=None, **options):
    data_format = options.get("data_format")
    n = _as_lines(x, data_format)
    n = n if running_mean is None else n - _per_channel(running_mean)
    n = n if running_var is None else n * (_per_channel(running_var) + options.get("eps", 1e-5)) ** -0.5
    z = _from_lines(_affine(n, weight, bias), x.shape, data_format)
    y = formulas.activation(z if residual is None else z + residual, options.get("act", "relu"), act_param_of(options))
    return [(y, options.get("out_dtype") or (x if residual is None else residual).dtype)]


def _running_statistics(x, data_format="NCHW", momentum=0.1, unbiased_running_var=True, **arguments):
    lines = _as_lines(x, data_format)
    count, deviation = lines.shape[0] * lines.shape[2], lines - lines.mean(0, 2)
    variance = (deviation * deviation).mean(0, 2) * (count / max(count - unbiased_running_var, 1))
    momentum = momentum if count else 0
    return {
        name: arguments[name] * (1 - momentum) + batch.reshape((lines.shape[1],)) * momentum
        for name, batch in (("running_mean", lines.mean(0, 2)), ("running_var", variance))
        if name in arguments
    }


def _lower(case):
    name, attrs, x = case.spec.name, dict(case.options), case.tensors["x"]
    attrs["channel_axis"] = {"NCHW": 1, "NHWC": -1}[attrs.pop("data_format", "NCHW")]
    attrs["channels_last"] = attrs["channel_axis"] == 1 and x.layout == "channels_last"
    if "act" in attrs:
        attrs |= {"act": list(ACTIVATIONS).index(attrs["act"]), "act_param": act_param_of(attrs)}
    if attrs.pop("training", True):
        return name, attrs
    return f"{name}_eval", {n: value for n, value in attrs.items() if n not in ("momentum", "unbiased_running_var")}


def _spec(name, reference, tensors, **fields):
    def tensor_shapes(shape, options=None):
        whole = (shape[0], *shape[2:], shape[1]) if (options or {}).get("data_format") == "NHWC" else shape
        return {name: whole if name in ("x", "residual") else shape[1:2] for name in tensors}

    return Spec(
        name=name,
        reference=reference,
        tensor_shapes=tensor_shapes,
        shapes=SHAPES,
        empty_shapes=((0, 5, 9), (3, 4, 0), (2, 0, 5)),
        large_shapes=LARGE_SHAPES,
        shape_strategy=SHAPE_STRATEGY,
        lower=_lower,
        likely_attributes={"channel_axis": (1, -1), "num_groups": (1, 1, 2, 3, 4)},
        **fields,
    )


def _group_spec(name, layer_name, *, act="identity", celu=False, options=None, variants=()):
    def fit_options(shape, options):
        channels, groups = shape[1], options["num_groups"]
        return {"num_groups": next(count for count in range(groups, 0, -1) if channels % count == 0)}

    variants = [*variants, {"eps": 0.5}, {"out_dtype": "float16"}, {"num_groups": 1}, {"num_groups": 6}]
    settings = {"eps": 0.25} | ({"alpha": 2.0} if celu else {})
    layer = Layer(layer_name, ("x",), (3, 6, *settings.values()), options=settings | {"num_groups": 3}, state=AFFINE)
    return _spec(
        name,
        functools.partial(_group_norm, act=act, celu=celu),
        ("x", "weight", "bias"),
        optional=AFFINE,
        options={"num_groups": 2} | (options or {}),
        variants=(*variants, *([{"alpha": -3.0}, {"alpha": 0.5}] if celu else []), FORMATS[1]),
        forms=(*FORMATS, *(form | {"num_groups": 32} for form in FORMATS)),
        fit_options=fit_options,
        bad_options={"eps": BAD_EPSILONS, "num_groups": (4, 0, -2, 12)} | ({"alpha": (0, *NOT_FINITE)} if celu else {}),
        layers=(layer,) if layer_name else (),
        split_axes=lambda options: (0,),
    )


def _batch_spec(name, layers, options, variants=(), optional=(*AFFINE, "residual")):
    def fit_options(shape, options):
        return {"unbiased_running_var": False} if math.prod(shape) == shape[1] else {}

    return _spec(
        name,
        _batch_norm,
        ("x", "running_mean", "running_var", "weight", "bias", "residual"),
        optional=optional,
        constants=_STATISTICS,
        updated=("running_mean", "running_var"),
        updates=_running_statistics,
        options={"training": True} | options,
        variants=(
            *variants,
            *({"eps": 0.5}, {"out_dtype": "float16"}, {"momentum": 0.0}, {"momentum": 1.0}),
            *({"unbiased_running_var": False}, FORMATS[1], {"training": False}),
        ),
        forms=(*FORMATS, *(form | {"training": False} for form in FORMATS)),
        fit_options=fit_options,
        bad_options={"eps": BAD_EPSILONS, "momentum": BAD_SHARES},
        layers=layers,
        activations_kept=2,  # with the residual
        split_axes=lambda options: (),
    )


_EVERY_ACTIVATION = [{"act": act, "act_param": parameter} for act, parameter in ACTIVATIONS.items()]
_OTHER_PARAMETERS = [
    {"act": a, "act_param": p} for a, p in [("leaky_relu", -0.5), ("hardsigmoid", 0.2), ("power", 5.0)]
]
_LEAKY = {"act": "leaky_relu", "act_param": 0.5}
_batch_layer = functools.partial(Layer, arguments=(6,), state=(*AFFINE, "running_mean", "running_var"))
_ACT_LAYERS = (_batch_layer("FuseBatchNormAct2d", ("x",), keywords=_LEAKY, options=_LEAKY),)
_RELU_LAYERS = (
    _batch_layer("FuseBatchNormRelu1d", ("x",), shape=(4, 6)),
    _batch_layer("FuseBatchNormRelu2d", ("x", "residual")),
    _batch_layer("FuseBatchNormRelu3d", ("x",), shape=(2, 6, 2, 3, 2)),
)

SPECS = (
    _group_spec("groupnorm", "GroupNorm"),
    _group_spec("gn_silu", "GNSilu", act="silu"),
    _group_spec("celu_gn", "CeluGN", celu=True),
    _batch_spec("bn_act", _ACT_LAYERS, {"act": "hardswish"}, _EVERY_ACTIVATION + _OTHER_PARAMETERS),
    _batch_spec("bn_relu", _RELU_LAYERS, {}),
    _batch_spec("bn_add_relu", (), {}, optional=AFFINE),
    _group_spec("gn_act", None, options={"act": "relu"}, variants=({"act": "gelu"}, _LEAKY)),
    _spec(
        "channel_bias_act",
        _channel_affine,
        ("x", "bias"),
        optional=("bias",),
        options={"act": "silu"},
        variants=({"act": "gelu"}, {"act": "identity"}, _LEAKY, {"out_dtype": "float16"}, FORMATS[1]),
        forms=FORMATS,
        split_axes=lambda options: (0,),
    ),
    _spec(
        "channel_affine_relu",
        _channel_affine,
        ("x", "bias", "residual", "weight", *_STATISTICS),
        optional=("bias", "residual", "weight", *_STATISTICS),
        constants=_STATISTICS | {"weight": lambda normal: normal},
        variants=({"eps": 0.5}, {"out_dtype": "float16"}, FORMATS[1]),
        forms=FORMATS,
        bad_options={"eps": BAD_EPSILONS},
        split_axes=lambda options: (),
    ),
)
