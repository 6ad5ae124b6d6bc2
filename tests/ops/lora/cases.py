"""LoRA's update: its formula and its cases."""

import functools
import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.ops.common import BAD_SHARES, DROPOUT_OPTIONS, DROPOUT_VARIANTS, NOT_FINITE
from tests.oracle import formulas
from tests.oracle.arrays import MANTISSA_BITS, SMALLEST_EXPONENT, Array
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded, Variable
from tests.oracle.spec import Spec


class Shape(NamedTuple):
    rows: tuple
    ins: int
    outs: int
    rank: int


def _product(left, right):
    """The terms may be added in any order, and each sum may be truncated, as on tensor cores."""
    first, second = np.abs(left.value), np.abs(right.value)
    own = (left.value.shape[-1] + 1) * first
    return Bounded(left.value @ right.value, (own + left.size) @ second + first @ right.size)


def _linear(x, weight):
    def transposed(matrix):
        return matrix.rearranged(np.transpose)

    parents = [(x, lambda g: _product(g, weight.data)), (weight, lambda g: _product(transposed(g), x.data))]
    return Variable(_product(x.data, transposed(weight.data)), parents)


def _through(dtype, x):
    """The value and its gradient may each be rounded to `dtype`."""

    def rounded(exact):
        bits, magnitude = MANTISSA_BITS[dtype] + 1, np.abs(exact.value) + ARITHMETIC_ERROR * exact.size
        error = np.maximum(magnitude * 2.0**-bits, np.minimum(magnitude, 2.0 ** (SMALLEST_EXPONENT[dtype] - bits)))
        return Bounded(exact.value, exact.size + error / ARITHMETIC_ERROR)

    return Variable(rounded(x.data), [(x, rounded)])


def _reference(mask, x, a, b, residual=None, *, scale=1.0, p=0.0, training=True, on_gpu=False):
    """A GPU's products take operands in x's dtype, and where the framework makes them, give results in it too."""
    narrowed = functools.partial(_through, x.dtype) if on_gpu else lambda each: each
    kept = narrowed(formulas.dropout(x, mask, p, training)) if training and p else x
    hidden = narrowed(_linear(kept.reshape((math.prod(x.shape[:-1]), x.shape[-1])), narrowed(a)))
    update = narrowed(_linear(narrowed(hidden * scale), narrowed(b))).reshape((*x.shape[:-1], b.shape[0]))
    if residual is None:
        return [(update, x.dtype)]
    return [((_through(residual.dtype, update) if on_gpu else update) + residual, residual.dtype)]


def _tensor_shapes(shape, options):
    rows, ins, outs, rank = shape
    return {"x": (*rows, ins), "a": (rank, ins), "b": (outs, rank), "residual": (*rows, outs)}


def _shape_like(shape):
    return Shape(shape[:-1], shape[-1], shape[-1], 2)


def _mask_probe():
    tensors = {"x": np.ones((700, 32)), "a": np.eye(32), "b": np.eye(32)}
    return {name: Array.of(each, "bfloat16") for name, each in tensors.items()}, lambda outputs: outputs[0].values > 0


def _meet_checks(drawer, known):
    if drawer.rng.random() < 0.5:
        known |= {name: (known[name][0] // 8 * 8 + 8,) for name in ("ins", "outs")}


_WIDTHS = st.integers(0, 40) | st.integers(1, 140).map(lambda chunks: 8 * chunks)
SPECS = (
    Spec(
        name="lora",
        reference=_reference,
        gpu_reference=functools.partial(_reference, on_gpu=True),
        gpu_dtypes=("float16", "bfloat16"),
        tensor_shapes=_tensor_shapes,
        shapes=(
            Shape((3, 5), 40, 24, 4),
            Shape((7,), 3, 5, 2),
            Shape((), 64, 8, 1),
            Shape((2, 2, 33), 72, 520, 16),  # a second strip with one chunk
            Shape((37,), 1064, 96, 19),
            Shape((130,), 32, 544, 32),
            Shape((20,), 48, 48, 40),  # more ranks than the sweeps take
            Shape((19,), 300, 259, 8),
        ),
        empty_shapes=(Shape((0,), 8, 8, 2), Shape((3,), 0, 8, 2), Shape((3,), 8, 0, 2), Shape((2, 3), 8, 8, 0)),
        large_shapes={
            "cpu": (Shape((70_001,), 8, 8, 1), Shape((700,), 520, 264, 16), Shape((3,), 8200, 8200, 20)),
            "emulated": (Shape((3001,), 8, 8, 1), Shape((700,), 520, 64, 16), Shape((40,), 2056, 1032, 20)),
            # More rows than the narrow matrix has room for in one wave; many strips.
            "cuda": (Shape((700_001,), 8, 8, 3), Shape((3, 700), 1032, 2048, 16), Shape((130,), 16_392, 8200, 24)),
        },
        shape_strategy=st.builds(
            Shape, st.lists(st.integers(0, 7), max_size=3).map(tuple), _WIDTHS, _WIDTHS, st.integers(0, 35)
        ),
        shape_like=_shape_like,
        optional=("residual",),
        own_extents=("a", "b"),
        options={"scale": 0.25, **DROPOUT_OPTIONS},
        forms=({}, {"p": 0.0}),
        variants=({"scale": 0.0}, {"scale": -1.7}, *DROPOUT_VARIANTS),
        bad_options={"scale": NOT_FINITE, "p": BAD_SHARES},
        mask_probe=_mask_probe,
        split_axes=None,
        meet_checks=_meet_checks,
    ),
)


def _linear_reference(mask, x, weight, a, b, bias=None, **options):
    """The framework's product rounds its result and x's gradient, and the sum of the two gradients is rounded again."""
    narrowed, dtype = functools.partial(_through, x.dtype), x.dtype
    rows = (math.prod(x.shape[:-1]), x.shape[-1])
    base = narrowed(_linear(narrowed(x).reshape(rows), weight)).reshape((*x.shape[:-1], weight.shape[0]))
    base, adapted = base if bias is None else narrowed(base + bias), narrowed(x)
    base.dtype = adapted.dtype = dtype
    return _reference(mask, adapted, a, b, base, **options, on_gpu=True)


def _linear_shapes(shape, options):
    x, a, b, _ = _tensor_shapes(shape, options).values()
    return {"x": x, "weight": (shape.outs, shape.ins), "a": a, "b": b, "bias": (shape.outs,)}


# It has no op of its own, so the generic checks do not take it.
LINEAR = Spec("lora_linear", _linear_reference, _linear_shapes, optional=("bias",), options=SPECS[0].options)
