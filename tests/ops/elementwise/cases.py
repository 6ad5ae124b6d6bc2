"""The elementwise ops: their formulas and their cases."""

import functools
from dataclasses import replace

import numpy as np

from lightop._ops.elementwise.activation import MlpAct
from tests.ops.common import BAD_SHARES, DROPOUT_OPTIONS, DROPOUT_VARIANTS
from tests.oracle import formulas
from tests.oracle.arrays import Array
from tests.oracle.spec import Layer, Spec, row_shapes

SHAPES = (
    (3, 5, 40),
    (4, 1),
    (7, 3),
    (2, 3, 2, 2, 17),
    (19,),
    (300, 96),
    (33, 255),
    (37, 100),
    (5, 1023),
    (6, 4104),
    (3, 8193),
)
LARGE_SHAPES = {
    "cpu": ((70001, 3), (130, 2052), (1, 1_000_003)),
    # More rows than one turn of the grid takes, at each chunk size, folded and not.
    "cuda": ((700_001, 5), (60_001, 96), (40_003, 100), (2_500, 3072), (701, 8191), (2, 1_000_000)),
}
SCALARS_TOO = (*SHAPES[:5], (), *SHAPES[5:])


def _droppath(mask, x, *, p, training=True, scale_by_keep=True):
    return [(formulas.droppath(x, mask, p, training, scale_by_keep), x.dtype)]


def _add_droppath(mask, x, residual, *, p, training=True, scale_by_keep=True):
    return [(formulas.droppath(x, mask, p, training, scale_by_keep) + residual, residual.dtype)]


def _scale_add(mask, x, scale, shift=None, residual=None, *, p=0.0, training=True, scale_by_keep=True, out_dtype=None):
    def by_row(vectors):
        return vectors if len(vectors.shape) == 1 else vectors[(slice(None), *[None] * (len(x.shape) - 2))]

    if residual is not None:
        return [(formulas.droppath(x * by_row(scale), mask, p, training, scale_by_keep) + residual, residual.dtype)]
    y = x * (by_row(scale) + 1)
    return [(y if shift is None else y + by_row(shift), out_dtype or x.dtype)]


def _dropout_add(mask, x, residual, bias=None, *, p, training=True):
    return [(formulas.dropout(x if bias is None else x + bias, mask, p, training) + residual, residual.dtype)]


def _activation(
    mask,
    x=None,
    bias=None,
    gate=None,
    up=None,
    *,
    act,
    act_param=0.01,
    packed=False,
    gate_last=False,
    approximate="none",
    out_dtype=None,
):
    dtype = out_dtype or (gate if x is None else x).dtype
    if x is not None:
        gate = x if bias is None else x + bias
    if packed:
        gate, up = gate[..., : x.shape[-1] // 2], gate[..., x.shape[-1] // 2 :]
    if gate_last:
        gate, up = up, gate
    y = formulas.activation(gate, "gelu_tanh" if approximate == "tanh" else act, act_param)
    return [(y if up is None else y * up, dtype)]


def _lower(case):
    options = dict(case.options)
    if "approximate" in options:
        options["approximate"] = {"none": False, "tanh": True}[options["approximate"]]
    if "act" in options:
        default = 0.01 if options["act"] == "leaky_relu" else 0.0
        options |= {"act": MlpAct[options["act"]].value, "act_param": options.get("act_param", default)}
    return case.spec.name, options


def _spec(name, reference, tensors, layer=None, *, shapes=SHAPES, halves=1, **fields):
    def tensor_shapes(shape, options=None):
        shape = (*shape[:-1], halves * shape[-1]) if shape else shape
        return {name: shape[-1:] if name == "bias" else shape for name in tensors}

    return Spec(
        name=name,
        reference=reference,
        tensor_shapes=tensor_shapes,
        shapes=shapes,
        large_shapes=LARGE_SHAPES,
        layers=(replace(layer, inputs=tensors),) if layer else (),
        split_axes=lambda options: (0, 1, 2) if halves == 1 else (0, 1),
        lower=_lower,
        **fields,
    )


def _dropout_spec(name, reference, tensors, layer_name, variants=(), **fields):
    layer = Layer(layer_name, arguments=(0.25,), drop_rate=0.25)
    fields |= {"options": DROPOUT_OPTIONS, "variants": DROPOUT_VARIANTS + variants, "bad_options": {"p": BAD_SHARES}}
    return _spec(name, reference, tensors, layer, activations_kept=0, **fields)


def _dropout_add_spec(name, tensors, layer_name, shapes):
    def mask_probe():
        arrays = {name: Array.of(np.full(200 if name == "bias" else (100, 200), name == "x")) for name in tensors}
        return arrays, lambda outputs: outputs[0].values > 0

    return _dropout_spec(name, _dropout_add, tensors, layer_name, shapes=shapes, mask_probe=mask_probe)


def _scale_spec(name, tensors, *, by_sample, **fields):
    def tensor_shapes(shape, options=None):
        vectors = (*shape[: int(by_sample)], shape[-1])
        return {name: shape if name in ("x", "residual") else vectors for name in tensors}

    return Spec(
        name=name,
        reference=_scale_add,
        tensor_shapes=tensor_shapes,
        shapes=(*(shape for shape in SHAPES if len(shape) > 1), (1, 70, 24), (3, 130, 264), (2, 9, 8193)),
        large_shapes={
            "cpu": ((3, 20001, 3), (2, 130, 2052), (70001, 2)),
            "cuda": ((3, 200_001, 5), (128, 197, 384), (5, 4001, 100), (2, 1_500, 3072), (70001, 8)),
        },
        shape_strategy=row_shapes(2),
        **fields,
    )


def _path_probe(**others):
    arrays = {"x": np.ones((20000, 2, 2)), **others, "residual": np.zeros((20000, 2, 2))}
    return {name: Array.of(each) for name, each in arrays.items()}, lambda outputs: outputs[0].values[:, :1, :1] != 0


_DROPS_PATHS = {
    "options": DROPOUT_OPTIONS,
    "variants": (*DROPOUT_VARIANTS, {"scale_by_keep": False}),
    "bad_options": {"p": BAD_SHARES},
}
_ANY_ACT = {
    "options": {"act": "quick_gelu"},
    "variants": (
        *({"act": act.name} for act in MlpAct if act.name not in ("elu", "softcap")),
        *({"act": "elu", "act_param": 0.7}, {"act": "softcap", "act_param": 2.0}),
        {"act": "leaky_relu", "act_param": -0.3},
        {"out_dtype": "float16"},
    ),
}
_SILU, _GELU = functools.partial(_activation, act="silu"), functools.partial(_activation, act="gelu")
_PACKED_SILU = functools.partial(_SILU, packed=True)
_TANH = {"approximate": "tanh"}
_BOTH_GELUS = {"forms": ({}, _TANH), "variants": ({"approximate": "none"}, _TANH)}
_GATED = {"shapes": SCALARS_TOO, "activations_kept": 2}

SPECS = (
    _spec("add_droppath", _add_droppath, ("x", "residual"), activations_kept=0, mask_probe=_path_probe, **_DROPS_PATHS),
    _scale_spec(
        "modulate", ("x", "scale", "shift"), by_sample=True, optional=("shift",), variants=({"out_dtype": "float16"},)
    ),
    _scale_spec("gate_add", ("x", "scale", "residual"), by_sample=True),
    _scale_spec(
        "scale_add",
        ("x", "scale", "residual"),
        by_sample=False,
        mask_probe=lambda: _path_probe(scale=np.ones(2)),
        **_DROPS_PATHS,
    ),
    _spec("bias_act", _activation, ("x", "bias"), optional=("bias",), **_ANY_ACT),
    _spec("bias_relu", functools.partial(_activation, act="relu"), ("x", "bias"), optional=("bias",)),
    _spec(
        "bias_glu",
        functools.partial(_activation, packed=True),
        ("x", "bias"),
        halves=2,
        optional=("bias",),
        forms=({}, {"act": "gelu", "gate_last": True}),
        **_ANY_ACT,
    ),
    _spec("glu", _activation, ("gate", "up"), **_GATED, **_ANY_ACT),
    _dropout_spec(
        "droppath",
        _droppath,
        ("x",),
        "DropPath",
        variants=({"scale_by_keep": False},),
        mask_probe=lambda: ({"x": Array.of(np.ones((20000, 2, 2)))}, lambda outputs: outputs[0].values[:, :1, :1] != 0),
    ),
    _dropout_add_spec("add_dropout", ("x", "residual"), "AddDropout", SCALARS_TOO),
    _dropout_add_spec("bias_dropout_add", ("x", "bias", "residual"), "FuseBiasDropoutAdd", SHAPES),
    _spec("bias_gelu", _GELU, ("x", "bias"), Layer("FuseBiasGelu"), optional=("bias",), **_BOTH_GELUS),
    _spec("bias_swiglu", _PACKED_SILU, ("x", "bias"), Layer("FuseBiasSwiGLU"), halves=2, optional=("bias",)),
    _spec("swiglu", _SILU, ("gate", "up"), Layer("SwiGLU"), **_GATED),
    _spec("geglu", _GELU, ("gate", "up"), Layer("GeGLU", arguments=("tanh",), options=_TANH), **_GATED, **_BOTH_GELUS),
)
