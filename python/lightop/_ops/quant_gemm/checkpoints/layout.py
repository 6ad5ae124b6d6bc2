"""Writes the packed form that common_kernels/quant_gemm/format.h describes."""

import numpy as np

from lightop._core.backend import Array
from lightop._ops.quant_gemm.packed_format import SLAB_CHANNELS, STEP_DEPTH

NIBBLE_OFFSET = 8


def _padded(array: Array, row_multiple: int, column_multiple: int) -> Array:
    return np.pad(array, [(0, -array.shape[0] % row_multiple), (0, -array.shape[1] % column_multiple)])


def packed_weight(values: Array, bits: int) -> Array:
    """One expert's int8 [channels, depth], already in the order of its groups."""
    values = _padded(values, SLAB_CHANNELS, STEP_DEPTH)
    if bits == 8:
        return values
    nibbles = (values + NIBBLE_OFFSET).view(np.uint8)
    # Axes: slab, channel, step, 32 positions, nibble, word, byte.
    nibbles = nibbles.reshape(len(values) // SLAB_CHANNELS, SLAB_CHANNELS, -1, 4, 2, 4, 4)
    words = (nibbles[..., 0, :, :] | nibbles[..., 1, :, :] << 4).view(np.uint32)[..., 0]
    return np.ascontiguousarray(words.transpose(0, 2, 1, 4, 3)).view(np.int8).reshape(len(values), -1)


def packed_scales(scale: Array, zero_point: Array | None, group_size: int, scale_dtype: str) -> Array:
    """One expert's [channels, groups]. The scales are float32 values that `scale_dtype` holds exactly."""

    def by_slab(array: Array) -> Array:
        array = _padded(array, SLAB_CHANNELS, STEP_DEPTH // group_size if group_size else 1)
        return np.ascontiguousarray(array.reshape(-1, SLAB_CHANNELS, array.shape[1]).swapaxes(1, 2)).view(np.uint8)

    stored = (scale.view(np.uint32) >> 16).astype(np.uint16) if scale_dtype == "bfloat16" else scale.astype(scale_dtype)
    zeros = [] if zero_point is None else [by_slab((zero_point + NIBBLE_OFFSET).astype(np.uint8))]
    return np.concatenate([by_slab(stored), *zeros], axis=2)
