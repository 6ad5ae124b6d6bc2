"""Tensors as the tests hold them: exact values, a dtype by name, and a layout in memory."""

from dataclasses import dataclass, replace

import numpy as np

FLOATS = ("float32", "float16", "bfloat16")
MANTISSA_BITS = {"float32": 23, "float16": 10, "bfloat16": 7}
SMALLEST_EXPONENT = {"float32": -126, "float16": -14, "bfloat16": -126}
LARGEST = {dtype: (2 - 2.0 ** -MANTISSA_BITS[dtype]) * 2.0 ** (1 - SMALLEST_EXPONENT[dtype]) for dtype in FLOATS}
FP8 = "float8_e4m3fn"
# By their bytes, up to the NaN.
FP8_MAGNITUDES = np.array([(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)][:-1])
INTEGER_GAP = 101  # far from zero as a factor, and past the last expert as an id
LAYOUTS = (
    *("dense", "transposed", "leading_swapped", "channels_last"),
    *("every_other", "packed_slice", "padded_rows", "misaligned"),
)


def last_place(values, dtype):
    """The spacing of `dtype` at each value."""
    exponent = np.where(values == 0, -1000, np.frexp(values)[1] - 1)
    return np.ldexp(1.0, np.maximum(exponent, SMALLEST_EXPONENT[dtype]) - MANTISSA_BITS[dtype])


def round_to(values, dtype):
    values = np.asarray(values, np.float64)
    if dtype not in FLOATS:
        return values
    spacing = last_place(values, dtype)
    rounded = np.round(values / spacing) * spacing
    return np.where(np.abs(rounded) > LARGEST[dtype], np.copysign(np.inf, values), rounded)


@dataclass(frozen=True)
class Array:
    values: np.ndarray  # float64, and exact in `dtype`
    dtype: str = "float32"
    layout: str = "dense"

    @staticmethod
    def of(values, dtype="float32", layout="dense"):
        return Array(round_to(values, dtype), dtype, layout)

    @property
    def shape(self):
        return self.values.shape

    def laid_out(self, layout):
        return replace(self, layout=layout)

    def storage(self):
        """A dense array, and the view steps that turn it into this one. Gaps hold NaN, to expose stray reads."""
        values, rank = self.values, self.values.ndim
        gap = INTEGER_GAP if "int" in self.dtype else np.nan
        if self.layout == "dense" or values.size == 0 or rank == 0:
            return values, []
        if self.layout == "broadcast":
            assert (values == values.flat[0]).all()
            return values[(slice(0, 1),) * rank], [("expand", self.shape)]
        if self.layout == "reversed":  # only the C ABI takes negative strides
            return np.flip(values), [("index", (slice(None, None, -1),) * rank)]
        if self.layout == "misaligned":
            return np.append(gap, values), [("index", (slice(1, None),)), ("reshape", self.shape)]
        if self.layout in ("transposed", "leading_swapped"):
            axes = list(range(rank))
            axes = axes[::-1] if self.layout == "transposed" else axes[:2][::-1] + axes[2:]
            return values.transpose(axes), [("permute", axes)]
        if self.layout == "channels_last":
            axes = [0, *range(2, rank), 1][:rank]
            return values.transpose(axes), [("permute", np.argsort(axes).tolist())]
        width = self.shape[-1]
        stored_width, columns = {
            "every_other": (2 * width, slice(0, 2 * width, 2)),
            "packed_slice": (3 * width, slice(width, 2 * width)),
            "padded_rows": (width + 8, slice(0, width)),
        }[self.layout]
        stored = np.full((*self.shape[:-1], stored_width), gap, np.float64)
        stored[..., columns] = values
        return stored, [("index", (*[slice(None)] * (rank - 1), columns))]


def random_array(rng, shape, dtype="float32", mean=0.0):
    """Normal values on a grid of 2^-16, so that a few of them add up exactly in float32.

    A sum that is then rounded to 16 bits falls on the same side of a tie in the kernel and the oracle.
    """
    return Array.of(np.round((rng.standard_normal(shape) + mean) * 2**16) / 2**16, dtype)
