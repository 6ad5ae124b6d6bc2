"""The softmaxes: their formulas and their cases."""

import functools

import numpy as np

from tests.ops.common import BAD_SHARES, DROPOUT_OPTIONS, DROPOUT_VARIANTS, NOT_FINITE
from tests.oracle import formulas
from tests.oracle.arrays import Array, last_place
from tests.oracle.spec import Layer, Spec

SHAPES = (
    *((3, 5, 40), (4, 1), (7, 3), (2, 3, 2, 2, 17), (19,), (300, 96), (2, 33, 255)),
    *((2, 3, 70, 64), (5, 1023), (6, 4100), (3, 8193), (2, 16384)),
)
LARGE_SHAPES = {
    "cpu": ((70001, 3), (4, 33, 2052), (2, 1_000_000)),
    "cuda": (
        # Each group takes more rows than the prefetch ring has stages, at every kind of group and share.
        *((700_001, 5), (3, 20_001, 128), (40_003, 100), (2, 4, 600, 1024), (2_500, 3072), (700, 8191)),
        *((350, 16384), (150, 50257), (70, 131072), (3, 4, 577, 577)),
        # Too wide for registers.
        *((3, 200_003), (2, 1_000_000)),
    ),
}


def _softmax_along(z, axis, dtype, *, logarithm=False, from_result=True, empty_rows_are_zero=False):
    """With `from_result`, backward sees the probabilities only as they were rounded into the result."""
    maximum = np.fmax.reduce(z.data.value, axis, keepdims=True, initial=np.finfo(np.float32).min)
    shifted = z - maximum
    exponentials = shifted.apply("exp").data
    total = exponentials.value.sum(axis, keepdims=True)
    error = 0
    if from_result and dtype != "float64":
        result = shifted.data.value - np.log(total) if logarithm else exponentials.value / total
        rounding = last_place(result, dtype) / 2
        error = np.nan_to_num(np.expm1(rounding) * exponentials.value if logarithm else rounding * total)

    def formula(stored):
        summed = stored.with_data(exponentials).sum(axis)
        summed = summed.where(total != 0, 1) if empty_rows_are_zero else summed
        return shifted - summed.apply("log") if logarithm else stored * summed**-1

    return formula(shifted.exp_within(error)).with_data(formula(shifted.exp_within(0)).data)


def _plain(mask, x, *, logarithm, dim=-1, out_dtype=None):
    dtype = out_dtype or x.dtype
    return [(_softmax_along(x.reshape(x.shape or (1,)), dim, dtype, logarithm=logarithm).reshape(x.shape), dtype)]


def _attention(mask, x, masked_out=None, bias=None, *, scale=1.0, causal=False, p=0.0, training=True, out_dtype=None):
    z = x * scale if bias is None else x * scale + bias
    kept = np.ones(x.shape, bool) if masked_out is None else np.broadcast_to(masked_out.data.value == 0, x.shape)
    if causal:
        kept = np.tril(kept, x.shape[-1] - x.shape[-2])
    dtype = out_dtype or x.dtype
    y = _softmax_along(z.where(kept, -np.inf), -1, dtype, from_result=p == 0 or not training, empty_rows_are_zero=True)
    return [(formulas.dropout(y, mask, p, training), dtype)]


def _attention_shapes(shape, options=None):
    """As in a transformer, the mask lacks the axis of heads and the bias that of the batch."""
    mask_shape = tuple(1 if axis == 1 and len(shape) > 2 else extent for axis, extent in enumerate(shape))
    return {"x": shape, "masked_out": mask_shape, "bias": shape[len(shape) > 1 :]}


def _lower_attention(case):
    options = case.options
    if options["p"] == 0 or (not options.get("training", True) and 0 <= options["p"] <= 1):
        return f"{case.spec.name}_eval", {n: v for n, v in options.items() if n not in ("p", "seed", "training")}
    return case.spec.name, options


def _plain_spec(name, layer, *, logarithm):
    return Spec(
        name=name,
        reference=functools.partial(_plain, logarithm=logarithm),
        tensor_shapes=lambda shape, options=None: {"x": shape},
        variants=({"dim": 0}, {"dim": 2}, {"dim": -2}, {"out_dtype": "float32"}, {"out_dtype": "float16"}, {"dim": 1}),
        forms=({}, {"dim": -2}),
        fit_options=lambda shape, options: {} if -len(shape) <= options.get("dim", -1) < len(shape) else {"dim": 0},
        shapes=(*SHAPES[:5], (), *SHAPES[5:]),
        large_shapes=LARGE_SHAPES,
        bad_options={"dim": (3, -4, 2**40)},
        layers=(layer,),
        split_axes=lambda options: {0, 1, 2} - {options.get("dim", -1) % 3},
        likely_attributes={"dim": range(-3, 3)},
    )


SPECS = (
    _plain_spec("softmax", Layer("FuseSoftmax", ("x",)), logarithm=False),
    _plain_spec(
        "log_softmax",
        Layer("FuseLogSoftmax", ("x",), (True, 1), options={"dim": 1, "out_dtype": "float32"}),
        logarithm=True,
    ),
    Spec(
        name="scale_mask_softmax_dropout",
        reference=_attention,
        tensor_shapes=_attention_shapes,
        optional=("masked_out", "bias"),
        constants={"masked_out": lambda normal: Array(np.where(normal.values > 1, 1.0, 0.0), "bool")},
        broadcasting=("masked_out", "bias"),
        options=DROPOUT_OPTIONS | {"scale": 0.75},
        variants=(
            *DROPOUT_VARIANTS,
            {"scale": -2.0},
            {"out_dtype": "float16"},
            {"causal": True},
            {"causal": True, "p": 0.0},
        ),
        forms=({}, {"p": 0.0, "causal": True}),
        fit_options=lambda shape, options: {"causal": False} if len(shape) < 2 else {},
        shapes=SHAPES,
        large_shapes=LARGE_SHAPES,
        bad_options={"p": BAD_SHARES, "scale": NOT_FINITE},
        layers=(
            Layer(
                "FusedScaleMaskSoftmax",
                ("x", "masked_out"),
                (False, False, "causal", True, None, True, 0.75),
                options={"causal": True},
            ),
            Layer(
                "FusedScaleMaskSoftmaxDropout",
                ("x", "masked_out"),
                (False, False, "padding", True, None, True, None, 0.25),
                options={"scale": 1.0},
                drop_rate=0.25,
            ),
        ),
        mask_probe=lambda: ({"x": Array.of(np.zeros((100, 200)))}, lambda outputs: outputs[0].values > 0),
        lower=_lower_attention,
    ),
)
