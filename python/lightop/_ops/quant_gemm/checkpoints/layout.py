"""Writes the packed form that common_kernels/quant_gemm/format.h describes. Any leading axes are experts."""

from lightop._core.backend import Array
from lightop._ops.quant_gemm.packed_format import SLAB_CHANNELS, STEP_DEPTH

from .arrays import cast, library_of, padded, permuted, reinterpreted

NIBBLE_OFFSET = 8


def packed_weight(values: Array, bits: int) -> Array:
    """From int8 [..., channels, depth], already in the order of its groups."""
    values = padded(values, SLAB_CHANNELS, STEP_DEPTH)
    if bits == 8:
        return values
    nibbles = reinterpreted(values + NIBBLE_OFFSET, "uint8")
    # Axes: slab, channel, step, 32 positions, nibble, word, byte.
    nibbles = nibbles.reshape(-1, SLAB_CHANNELS, values.shape[-1] // STEP_DEPTH, 4, 2, 4, 4)
    words = reinterpreted(nibbles[..., 0, :, :] | nibbles[..., 1, :, :] << 4, "int32")[..., 0]
    return reinterpreted(permuted(words, 0, 2, 1, 4, 3), "int8").reshape(*values.shape[:-1], -1)


def packed_scales(scale: Array, zero_point: Array | None, group_size: int, scale_dtype: str) -> Array:
    """From [..., channels, groups]. The scales are float32 values that `scale_dtype` holds exactly."""

    def by_slab(array: Array) -> Array:
        array = padded(array, SLAB_CHANNELS, STEP_DEPTH // group_size if group_size else 1)
        slabs = array.reshape(*array.shape[:-2], -1, SLAB_CHANNELS, array.shape[-1])
        return reinterpreted(slabs.swapaxes(-1, -2), "uint8")

    is_bfloat16 = scale_dtype == "bfloat16"
    stored = cast(reinterpreted(scale, "int32") >> 16, "int16") if is_bfloat16 else cast(scale, scale_dtype)
    zeros = [] if zero_point is None else [by_slab(cast(zero_point + NIBBLE_OFFSET, "uint8"))]
    return library_of(scale).concatenate([by_slab(stored), *zeros], -1)
