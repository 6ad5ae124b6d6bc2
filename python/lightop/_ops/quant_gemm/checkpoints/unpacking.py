"""Reads the packed form back. layout.py writes it.

It uses only arithmetic, and never looks at bytes as another dtype, so that PyTorch's tracers and exporters can follow.
"""

import numpy as np

from lightop._core.backend import Array
from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.form import Form
from lightop._ops.quant_gemm.packed_format import SLAB_CHANNELS

from .arrays import beside, cast, library_of, permuted
from .layout import NIBBLE_OFFSET

_FIELD_BITS = {"float32": (8, 23), "float16": (5, 10), "bfloat16": (8, 7), "fp8": (4, 3)}  # exponent, mantissa


def float_weight(form: Form, weight: Array, scales: Array, order: Array | None) -> Array:
    """One expert's, as float32 [out, in]."""
    values, (scale, zero_point) = codes(weight, form.bits), records(scales, form)
    values = beside(_FP8_VALUES, values)[values] if form.fp8 else cast(values, "float32")
    groups = (values.reshape(*scale.shape, -1) - zero_point[..., None]) * scale[..., None]
    matrix = groups.reshape(values.shape)[: form.out_features, : form.in_features]
    return matrix if order is None else matrix[:, order[: form.in_features].argsort()]


def codes(packed: Array, bits: int) -> Array:
    """One expert's integers, or its FP8s' bytes, as int32 [channels, depth] with their padding."""
    packed = cast(packed, "int32")
    if bits == 8:
        return packed
    # Axes: slab, channel, step, 32 positions, word, byte.
    pairs = (packed + 256 * (packed < 0)).reshape(packed.shape[0] // SLAB_CHANNELS, -1, SLAB_CHANNELS, 4, 4, 4)
    pairs = permuted(cast(pairs, "int32"), 0, 2, 1, 4, 3, 5)
    return library_of(packed).stack([pairs % 16, pairs // 16], 4).reshape(packed.shape[0], -1) - NIBBLE_OFFSET


def records(stored: Array, form: Form) -> tuple[Array, Array]:
    """One expert's scales and zero points, each float32 [channels, groups] with their padding."""
    dtype, stored = DTYPES[form.scale_dtype], cast(stored, "int64")
    size = 4 if dtype == "float32" else 2
    scale = _decoded(sum(stored[..., at : SLAB_CHANNELS * size : size] * 256**at for at in range(size)), dtype)
    zeros = cast(stored[..., -SLAB_CHANNELS:], "float32") - NIBBLE_OFFSET if form.has_zero_points else scale * 0
    by_channel = -1, stored.shape[1]
    return permuted(scale, 0, 2, 1).reshape(by_channel), permuted(zeros, 0, 2, 1).reshape(by_channel)


def _decoded(bits: Array, dtype: str) -> Array:
    """The finite floats that some integers are the bits of, as float32."""
    exponents, mantissas = (2**count for count in _FIELD_BITS[dtype])
    exponent, sign = bits // mantissas % exponents, 1 - 2 * (bits // (mantissas * exponents))
    significand = cast(sign * (bits % mantissas + mantissas * (exponent > 0)), "float64") / mantissas
    return cast(significand * 2.0 ** cast(exponent + (exponent == 0) - (exponents // 2 - 1), "float64"), "float32")


_FP8_VALUES = _decoded(np.arange(256), "fp8")  # a negative int8 counts from the end
