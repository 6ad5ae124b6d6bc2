"""Quantised experts as the oracle sees them, and as each driver packs them."""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.checkpoints.layout import packed_scales, packed_weight
from lightop._ops.quant_gemm.packed_format import STEP_DEPTH
from tests.oracle.arrays import FP8_MAGNITUDES, Array, round_to


class Kind(NamedTuple):
    bits: int = 4
    group: int = 0  # 0 for a scale per channel
    has_zeros: bool = False
    shuffled: bool = False
    scale_dtype: str = "float32"
    fp8: bool = False

    @property
    def half(self):
        return 1 << (self.bits - 1)


@dataclass(frozen=True, eq=False)
class Weights:
    """They mean (values - zeros) * scales, with each input channel in the group that `g_idx` gives it."""

    kind: Kind
    values: np.ndarray = field(repr=False)  # int8 [experts, channels, depth], which for FP8 are its bytes
    scales: np.ndarray = field(repr=False)  # [experts, channels, groups]
    zeros: np.ndarray = field(repr=False)  # int8, likewise
    g_idx: np.ndarray = field(repr=False)  # [experts, depth]

    @staticmethod
    def random(rng, shape, kind):
        """Of a size that keeps the deviation of a row that they multiply."""

        def scales(extents):
            sizes = rng.uniform(1, 3, extents) * rng.choice([-1, 1, 1, 1], extents)
            return round_to(sizes / (kind.half * math.sqrt(shape[2])), kind.scale_dtype)

        return Weights.drawn(rng, shape, kind, scales, zero_range=(-8, 9))  # GPTQ's reach 8

    @classmethod
    def drawn(cls, rng, shape, kind, draw_scales, zero_range):
        experts, channels, depth = shape
        g_idx = np.tile(np.arange(depth, dtype=np.int32) // (kind.group or depth), (experts, 1))
        per_group = experts, channels, math.ceil(depth / (kind.group or depth))
        scales = draw_scales(per_group)
        values = rng.integers(-kind.half, kind.half, shape, np.int8)
        return cls(
            kind,
            values - (values & 127 == 127) if kind.fp8 else values,
            scales,
            rng.integers(*zero_range, per_group, np.int8) * np.int8(kind.has_zeros),
            rng.permuted(g_idx, axis=1) if kind.shuffled else g_idx,
        )

    @functools.cached_property
    def numbers(self):
        return np.copysign(FP8_MAGNITUDES[self.values & 127], self.values) if self.kind.fp8 else self.values

    def matrix(self, expert):
        """Float64 [channels, depth], and a factor for each channel. Without groups the first holds integers."""
        if not self.kind.group:
            return np.subtract(self.numbers[expert], self.zeros[expert], dtype=np.float64), self.scales[expert, :, 0]
        groups = self.g_idx[expert]
        return (self.numbers[expert] - self.zeros[expert].take(groups, 1)) * self.scales[expert].take(groups, 1), 1.0

    def dequantized(self):
        """Float64 [experts, channels, depth]."""
        scales, zeros = (np.take_along_axis(each, self.g_idx[:, None], 2) for each in (self.scales, self.zeros))
        return (self.numbers.astype(np.float64) - zeros) * scales

    @functools.cached_property
    def _lowered(self):
        kind, (experts, channels, depth) = self.kind, self.values.shape
        orders = np.argsort(self.g_idx, axis=1, kind="stable")

        def pack(values, scales, zeros):
            records = packed_scales(np.float32(scales), zeros if kind.has_zeros else None, kind.group, kind.scale_dtype)
            return packed_weight(values, kind.bits), records

        packed = [pack(self.values[e].take(orders[e], 1), self.scales[e], self.zeros[e]) for e in range(experts)]
        # With no experts, a blank one gives the other extents.
        blank = (np.zeros(each.shape[1:], np.int8) for each in (self.values, self.scales, self.zeros))
        weight, scales = (np.stack(each)[:experts] for each in zip(*packed or [pack(*blank)], strict=True))
        arguments = {"weight": Array(weight, "int8"), "scales": Array(scales, "uint8")}
        if kind.shuffled:
            arguments["order"] = Array(np.pad(orders, [(0, 0), (0, -depth % STEP_DEPTH)], constant_values=-1), "int32")
        arguments |= {"bits": kind.bits, "out_channels": channels, "in_channels": depth, "group_size": kind.group}
        return arguments | {"scale_dtype": DTYPES.index(kind.scale_dtype), "has_zero_points": kind.has_zeros}

    def lowered(self, prefix=""):
        """The inputs and attributes of a declared op."""
        return {prefix + name: value for name, value in self._lowered.items()}

    def packed_by(self, driver):
        arrays = {"weight": Array(self.values, "int8"), "scale": Array(self.scales, self.kind.scale_dtype)}
        if self.kind.has_zeros:
            arrays["zero_point"] = Array(self.zeros, "int8")
        if self.kind.shuffled:
            arrays["g_idx"] = Array(self.g_idx, "int32")
        tensors = {name: driver.tensor(array) for name, array in arrays.items()}
        options = {"group_size": self.kind.group or None, "format": "fp8" if self.kind.fp8 else "plain"}
        return driver.api.pack_experts(**tensors, bits=self.kind.bits, **options)
