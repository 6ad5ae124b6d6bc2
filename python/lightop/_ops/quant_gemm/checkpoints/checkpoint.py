"""Reads quantised experts as checkpoints store them, an expert at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

import numpy as np

from lightop._core.abi import dtype_name
from lightop._core.arguments import choose, type_error
from lightop._core.backend import Array, Tensor, backend_of
from lightop._core.declaration import FLOATS
from lightop._ops.quant_gemm.form import checked_bits

from .arrays import dense, library_of, reinterpreted

Extent = TypeVar("Extent")

CALLER = "pack_experts"
_WORD_BITS = 32
_OUT, _IN = 0, 1
FP8_BLOCK = 128
_INTEGERS = ("int8", "int16", "int32", "int64")


@dataclass(frozen=True)
class Stacked:
    """A framework's tensor that has the experts on its first axis."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    # Weights may stay on their device, and FP8s come as their bytes. All else is NumPy's, with floats as float32.
    expert: Callable[[int], Array]


@dataclass(frozen=True)
class _Format:
    weight_dtypes: tuple[str, ...]
    zero_dtypes: tuple[str, ...]
    # An int32 word holds several values, low bits first, each plus half its range. Weights are packed along this
    # axis, and zero points along the output channels. None means that nothing is packed.
    packed_axis: int | None = None
    # Every tensor has the output channels last.
    transposed: bool = False
    needs_zero_point: bool = False
    # Which field of a word holds each of its values, if they are out of order.
    fields: tuple[int, ...] | None = None
    # GPTQ v1 stores each zero point less 1. This is the unit that was subtracted from, with wrap-around.
    less_one_by: Literal["word", "field"] | None = None
    # There may be one scale for all of an expert.
    may_be_per_tensor: bool = False
    # Its scales may each serve a block of channels.
    is_fp8: bool = False


_GPTQ_V2 = _Format(("int32",), ("int32",), _IN, transposed=True, needs_zero_point=True)
_FORMATS = {
    "plain": _Format(("int8",), _INTEGERS),
    "gptq": replace(_GPTQ_V2, less_one_by="word"),
    "gptq_v2": _GPTQ_V2,
    "awq": replace(_GPTQ_V2, packed_axis=_OUT, fields=(0, 4, 1, 5, 2, 6, 3, 7)),
    "compressed-tensors": _Format(("int32", "int8"), ("int32", "int8"), _IN, may_be_per_tensor=True),
    "gptq_per_field": replace(_GPTQ_V2, less_one_by="field"),
    "fp8": _Format(("float8_e4m3fn", "uint8", "int8"), _INTEGERS, may_be_per_tensor=True, is_fp8=True),
}


class OtherGptqVersion(ValueError):
    pass


def refusal(argument: str, expectation: str, given: object) -> ValueError:
    return ValueError(f"lightop.{CALLER}: {argument} must {expectation}, got {given}")


class Checkpoint:
    """Checks shapes and dtypes when it is made, and values as it reads them. It gives the output channels first."""

    def __init__(
        self, weight: Stacked, scale: Stacked, zero_point: Stacked | None, g_idx: Stacked | None, bits: int, name: str
    ) -> None:
        self.weight, self.scale, self.zero_point, self.g_idx = weight, scale, zero_point, g_idx
        self.bits, self._name = checked_bits(CALLER, bits), name
        self._format = layout = choose(CALLER, "format", name, _FORMATS)
        self.is_fp8, self._scale_rows = layout.is_fp8, 1
        self._per_word = _WORD_BITS // self.bits
        if layout.fields and len(layout.fields) != self._per_word:
            raise refusal("bits", f"be {_WORD_BITS // len(layout.fields)} in the {name} format", bits)
        if layout.needs_zero_point and zero_point is None:
            raise refusal("zero_point", f"be given in the {name} format", None)
        allowed = layout.weight_dtypes, FLOATS, layout.zero_dtypes, _INTEGERS
        for tensor, dtypes in zip((weight, scale, zero_point, g_idx), allowed, strict=True):
            self._require_dtype(tensor, dtypes)

        if len(weight.shape) != 3 or 0 in weight.shape:
            raise refusal("weight", "have 3 axes, the experts first, and not be empty", list(weight.shape))
        extents = list(self._turned(weight.shape[1:]))
        if layout.packed_axis is not None and self._is_packed(weight):
            extents[layout.packed_axis] *= self._per_word
        self.experts, (self.outs, self.ins) = weight.shape[0], extents

        if layout.may_be_per_tensor and scale.shape == (self.experts, 1):
            self.groups = 1
            self._require_shape(zero_point, (1,))
        else:
            self.groups = self._turned(scale.shape[1:])[1] if len(scale.shape) == 3 else 0
            if self.is_fp8 and self.groups and scale.shape[1] == -(-self.outs // FP8_BLOCK):
                self._scale_rows = FP8_BLOCK
            self._require_shape(scale, self._turned((-(-self.outs // self._scale_rows), self.groups or "groups")))
            rows = -(-self.outs // self._per_word) if zero_point and self._is_packed(zero_point) else self.outs
            self._require_shape(zero_point, self._turned((rows, self.groups)))
        self._require_shape(g_idx, (self.ins,))

    def values(self, expert: int) -> Array:
        """int8 [out, in]."""
        values = self._integers(self.weight, expert, self._format.packed_axis)
        if self.is_fp8:
            values = reinterpreted(values, "int8")
            if int((values & 127).max()) == 127:
                raise refusal("weight", "be finite", f"nan in expert {expert}")
        elif not self._is_packed(self.weight):
            self._require_range(self.weight, expert, values, self._half_range - 1)
        return values

    def scales(self, expert: int) -> Array:
        """float32 [out, groups]."""
        scales = self._read(self.scale, expert)
        if not (is_finite := np.isfinite(scales)).all():
            raise refusal("scale", "be finite", f"{scales[~is_finite][0]} in expert {expert}")
        scales = scales.repeat(self._scale_rows, 0)[: self.outs]
        return np.broadcast_to(scales, (self.outs, self.groups))

    def zeros(self, expert: int) -> Array:
        """int16 [out, groups], on the scale of the values."""
        if self.zero_point is None:
            return np.zeros((self.outs, self.groups), np.int16)
        zeros = self._integers(self.zero_point, expert, _OUT, self._format.less_one_by)[: self.outs]
        self._require_range(self.zero_point, expert, zeros, self._half_range)
        return np.broadcast_to(zeros.astype(np.int16), (self.outs, self.groups))

    def require_true_gptq_version(self) -> None:
        """Some symmetric checkpoints are labelled with the other version. Every weight would be off by a step."""
        if not self._name.startswith("gptq"):
            return
        misread, true_format = (1, "gptq_v2") if self._format.less_one_by else (-1, "gptq")
        if all((self.zeros(expert) == misread).all() for expert in range(self.experts)):
            stored = self._half_range - (true_format == "gptq")
            raise OtherGptqVersion(
                f"lightop.{CALLER}: every stored zero point is {stored}, as in a symmetric checkpoint of the other "
                f"GPTQ version, whatever its label says. Pass format='{true_format}' in place of '{self._name}'"
            )

    def group_indices(self, expert: int) -> Array | None:
        """Each input channel's group, unless the checkpoint leaves that to its position."""
        if self.g_idx is None:
            return None
        indices = self.g_idx.expert(expert)
        if self._name == "compressed-tensors" and (indices == -1).all():  # as it initialises them
            return None
        self._require_range(self.g_idx, expert, indices, self.groups - 1, 0)
        return indices

    @property
    def _half_range(self) -> int:
        return 1 << (self.bits - 1)

    def _is_packed(self, tensor: Stacked) -> bool:
        return self._format.packed_axis is not None and tensor.dtype == "int32" and len(tensor.shape) == 3

    def _turned(self, extents: Sequence[Extent]) -> Sequence[Extent]:
        return extents[::-1] if self._format.transposed else extents

    def _read(self, tensor: Stacked, expert: int) -> Array:
        stored = tensor.expert(expert)
        return stored.T if self._format.transposed else stored

    def _integers(self, tensor: Stacked, expert: int, axis: int | None, less_one_by: str | None = None) -> Array:
        stored = self._read(tensor, expert)
        if not self._is_packed(tensor):
            return stored
        words = dense(stored.T if axis == _OUT else stored)
        if less_one_by == "word":  # a zero point of 0 borrowed from the next, and this carries that back
            words = words.view("<u4") + np.uint32(0xFFFFFFFF // (2 * self._half_range - 1))
        fields = reinterpreted(words, "uint8")
        if self.bits == 4:
            fields = library_of(fields).stack([fields & 15, fields >> 4], -1)
        if self._format.fields:
            fields = fields.reshape(*words.shape, -1)[..., list(self._format.fields)]
        if less_one_by == "field":
            fields = (fields + np.uint8(1)) & np.uint8(2 * self._half_range - 1)
        values = reinterpreted(fields.reshape(len(words), -1) - self._half_range, "int8")
        return values.T if axis == _OUT else values

    def _require_dtype(self, tensor: Stacked | None, dtypes: tuple[str, ...]) -> None:
        if tensor and tensor.dtype not in dtypes:
            choices = " or ".join(filter(None, [", ".join(dtypes[:-1]), dtypes[-1]]))
            raise TypeError(
                f"lightop.{CALLER}: {tensor.name} must be {choices} in the {self._name} format, got {tensor.dtype}"
            )

    def _require_shape(self, tensor: Stacked | None, extents: Sequence[object]) -> None:
        if tensor and tensor.shape != (self.experts, *extents):
            wanted = ", ".join(map(str, (self.experts, *extents)))
            beside = f"{self.bits}-bit {self._name} weights of shape {list(self.weight.shape)}"
            raise refusal(tensor.name, f"have shape [{wanted}] beside {beside}", list(tensor.shape))

    def _require_range(self, tensor: Stacked, expert: int, values: Array, most: int, least: int | None = None) -> None:
        least = -self._half_range if least is None else least
        for extreme in (int(values.min()), int(values.max())):
            if not least <= extreme <= most:
                raise refusal(tensor.name, f"hold values from {least} to {most}", f"{extreme} in expert {expert}")


def stacked(name: str, tensor: Tensor, on_device: bool = False) -> Stacked:
    backend = backend_of(tensor)
    if not backend.is_tensor(tensor):
        raise type_error(CALLER, name, "a tensor", tensor)
    read = backend.tensors.to_array if on_device else backend.tensors.to_numpy
    return Stacked(name, tuple(tensor.shape), dtype_name(tensor.dtype), lambda index: read(tensor[index]))
