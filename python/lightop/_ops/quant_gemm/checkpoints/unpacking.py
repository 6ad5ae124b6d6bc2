"""Reads the packed form back as float weights, for the formulas. layout.py writes it."""

import numpy as np

from lightop._core.backend import Array
from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.form import Form
from lightop._ops.quant_gemm.packed_format import SLAB_CHANNELS

from .layout import NIBBLE_OFFSET


def float_weights(form: Form, weight: Array, scales: Array, order: Array | None) -> Array:
    """As float32 [experts, out, in]."""
    weights = np.empty((form.num_experts, form.out_features, form.in_features), np.float32)
    for expert, own in enumerate(weights):
        values, (scale, zero_point) = _values(weight[expert], form.bits), _scales(scales[expert], form)
        groups = (values.reshape(*scale.shape, -1) - zero_point[..., None]) * scale[..., None]
        channels = slice(None) if order is None else order[expert, : form.in_features]
        own[:, channels] = groups.reshape(values.shape)[: form.out_features, : form.in_features]
    return weights


def _values(packed: Array, bits: int) -> Array:
    if bits == 8:
        return packed
    # Axes: slab, channel, step, 32 positions, word, byte.
    pairs = packed.view(np.uint8).reshape(len(packed) // SLAB_CHANNELS, -1, SLAB_CHANNELS, 4, 4, 4)
    pairs = pairs.transpose(0, 2, 1, 4, 3, 5)
    return np.stack([pairs & 15, pairs >> 4], 4).reshape(len(packed), -1).view(np.int8) - NIBBLE_OFFSET


def _scales(records: Array, form: Form) -> tuple[Array, Array]:
    """The scales and the zero points, each [channels, groups]."""
    dtype = DTYPES[form.scale_dtype]
    stored = np.ascontiguousarray(records[..., : SLAB_CHANNELS * (4 if dtype == "float32" else 2)])
    if dtype == "bfloat16":
        scale = (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        scale = stored.view(dtype).astype(np.float32)
    zeros = records[..., -SLAB_CHANNELS:].astype(np.float32) - NIBBLE_OFFSET if form.has_zero_points else scale * 0
    by_channel = (-1, records.shape[1])
    return scale.swapaxes(1, 2).reshape(by_channel), zeros.swapaxes(1, 2).reshape(by_channel)
