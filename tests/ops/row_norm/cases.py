"""The row norms: their formula and their cases."""

import functools

import numpy as np

from tests.ops.common import BAD_EPSILONS, BAD_SHARES, DROPOUT_OPTIONS, DROPOUT_VARIANTS
from tests.oracle import formulas
from tests.oracle.arrays import Array, round_to
from tests.oracle.autodiff import Bounded
from tests.oracle.spec import Layer, Spec, row_shapes


def reference(
    mask,
    x,
    residual=None,
    input_bias=None,
    weight=None,
    bias=None,
    *,
    centered,
    droppath,
    p=0.0,
    training=True,
    eps=1e-5,
    weight_offset=0.0,
    scale_by_keep=True,
    return_sum=False,
    out_dtype=None,
):
    z = x if input_bias is None else x + input_bias
    if not droppath:
        z = formulas.dropout(z, mask, p, training)
    if residual is not None:
        z = z + residual
        z = z.with_data(Bounded(round_to(z.data.value, residual.dtype), z.data.size))
    y = formulas.normalised(z, (-1,), eps) if centered else z * ((z * z).mean(-1) + eps) ** -0.5
    y = y if weight is None else y * (weight + weight_offset)
    y = y if bias is None else y + bias
    if droppath:
        y = formulas.droppath(y, mask, p, training, scale_by_keep)
    return [(y, out_dtype or x.dtype), *([(z, residual.dtype)] if return_sum else [])]


SHAPES = (
    (3, 5, 40),
    (4, 1),
    (7, 3),
    (2, 3, 2, 2, 17),
    (1, 8),
    (300, 96),
    (33, 255),
    (9, 768),
    (5, 1023),
    (6, 4100),
    (3, 8193),
    (2, 16384),
)
LARGE_SHAPES = {
    "cpu": ((70001, 3), (130, 2052), (2, 1_000_000)),
    "cuda": (
        # Each group takes more rows than the prefetch ring has stages, at every kind of group and share.
        *((700_001, 5), (60_001, 96), (40_003, 100), (11_000, 512), (7_001, 777), (2_500, 3072), (1_301, 4096)),
        *((1_100, 5120), (700, 8191), (520, 12288), (350, 16384), (201, 30001), (90, 65536)),
        # Too wide for registers.
        *((3, 100_003), (2, 1_000_000)),
    ),
}


def _spec(name, *layers, centered, dropout=False, droppath=False, adds=()):
    parameters = ("weight", "bias") if centered else ("weight",)

    def tensor_shapes(shape, options=None):
        return {name: shape if name in ("x", "residual") else shape[-1:] for name in ("x", *adds, *parameters)}

    def mask_probe():
        if droppath:
            x = Array.of(np.tile([1.0, -1.0], (20000, 2, 2)))
            return {"x": x}, lambda outputs: outputs[0].values[:, :1, :1] != 0
        # Whatever is kept is above its row's mean, and above zero.
        tensors = {name: Array.of(np.full(shape, name == "x")) for name, shape in tensor_shapes((100, 200)).items()}
        return {name: tensors[name] for name in ("x", *adds)}, lambda outputs: outputs[0].values > 0

    random = dropout or droppath
    variants = [{"eps": 0.5}, {"out_dtype": "float16"}]
    if random:
        variants += DROPOUT_VARIANTS
    if not centered:
        variants.append({"weight_offset": 1.0})
    if droppath:
        variants.append({"scale_by_keep": False})
    if adds:
        variants.append({"return_sum": False})
    return Spec(
        name=name,
        reference=functools.partial(reference, centered=centered, droppath=droppath),
        tensor_shapes=tensor_shapes,
        optional=parameters,
        options=(DROPOUT_OPTIONS if random else {}) | ({"return_sum": True} if adds else {}),
        variants=tuple(variants),
        bad_options={"eps": BAD_EPSILONS}
        | ({"p": BAD_SHARES} if random else {})
        | ({} if centered else {"weight_offset": (np.nan, np.inf)}),
        shapes=SHAPES if droppath else (*SHAPES, (19,)),
        large_shapes=LARGE_SHAPES,
        shape_strategy=row_shapes(2 if droppath else 1),
        mask_probe=mask_probe if random else None,
        layers=tuple(map(Layer, layers)),
    )


def _unit_length(mask, x, *, axis=-1, eps=0.0, min_length=1e-12, out_dtype=None):
    squares = (x * x).mean(axis) * x.shape[axis] + eps
    return [(x * squares.clip(min_length**2, np.inf) ** -0.5, out_dtype or x.dtype)]


def _lower_unit_length(case):
    attrs = dict(case.options)
    return "l2_normalize" if attrs.pop("axis", -1) == -1 else "l2_normalize_columns", attrs


SPECS = (
    Spec(
        name="l2_normalize",
        reference=_unit_length,
        tensor_shapes=lambda shape, options=None: {"x": shape},
        options={"eps": 0.0, "min_length": 1e-12},
        # About half of the first shape's rows are shorter than 7.
        variants=(
            {"eps": 0.5, "min_length": 0.0},
            {"min_length": 7.0},
            {"out_dtype": "float16"},
            {"axis": -2, "min_length": 2.5},
        ),
        forms=({}, {"min_length": 1000.0}, {"axis": -2}),
        split_axes=lambda options: (0,) if options.get("axis") == -2 else (0, 1),
        lower=_lower_unit_length,
        shape_strategy=row_shapes(2),
        bad_options={"eps": BAD_EPSILONS, "min_length": (*BAD_EPSILONS, 1e-30)},
        shapes=(*SHAPES[:7], (3, 8193)),
        large_shapes={"cpu": ((2, 100_000),), "cuda": ((601, 100, 96), (2_500, 3072), (3, 100_003))},
    ),
    _spec("layernorm", "LayerNorm", centered=True),
    _spec("ln_dropout", "LnDropout", centered=True, dropout=True),
    _spec("ln_add_dropout", "LnAddDropout", "AddLn", centered=True, dropout=True, adds=("residual",)),
    _spec("ln_add_dropout_bias", "LnAddDropoutBias", centered=True, dropout=True, adds=("residual", "input_bias")),
    _spec("ln_droppath", "LnDropPath", centered=True, droppath=True),
    _spec("rmsnorm", "RMSNorm", centered=False),
    _spec("rn_dropout", "RMSNormDropout", centered=False, dropout=True),
    _spec("rn_add_dropout", "RMSNormAddDropout", "RMSNormAdd", centered=False, dropout=True, adds=("residual",)),
    _spec(
        "rn_add_dropout_bias", "RMSNormAddDropoutBias", centered=False, dropout=True, adds=("residual", "input_bias")
    ),
)
ROW_NORM_LAYERS = {layer.name: spec.name for spec in SPECS for layer in spec.layers}
