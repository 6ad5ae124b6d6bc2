"""Packed experts, on the framework's tensors."""

from __future__ import annotations

from typing import Any, ClassVar

from lightop._core.abi import dtype_name
from lightop._core.arguments import positive_integer
from lightop._core.backend import Array, Backend, Dtype, Tensor, backend_of
from lightop._core.declaration import DTYPES, FLOATS

from .form import Form, checked_bits, checked_group_size, form_of
from .packed_format import PACK_VERSION
from .stored_form import require_version

__all__ = ["ExpertWeights", "pack_experts"]


class ExpertWeights:
    """The quantised weights of a set of experts, in a form that suits every device. `pack_experts` makes them."""

    __slots__ = ("_form", "_tensors")
    _backend: ClassVar[Backend]
    _form: Form
    _tensors: tuple[Any, ...]  # the weight, the scales and the order or None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("lightop.ExpertWeights: use pack_experts or ExpertWeights.empty to make them")

    @staticmethod
    def _of(form: Form, *packed: Any) -> ExpertWeights:
        experts: ExpertWeights = object.__new__(backend_of(packed[0]).CLASSES["ExpertWeights"])
        experts._form, experts._tensors = form, packed
        return experts

    @classmethod
    def empty(
        cls,
        num_experts: int,
        out_features: int,
        in_features: int,
        *,
        bits: int,
        group_size: int | None = None,
        scale_dtype: Dtype = "float32",
        has_zero_points: bool = False,
        has_g_idx: bool = False,
        fp8: bool = False,
    ) -> ExpertWeights:
        """Experts of zeros on the default device, for a layer that a state dict will be loaded into."""
        name = "ExpertWeights.empty"
        count = positive_integer(name, "num_experts", num_experts)
        outs = positive_integer(name, "out_features", out_features)
        ins = positive_integer(name, "in_features", in_features)
        if dtype_name(scale_dtype) not in FLOATS:
            raise TypeError(f"lightop.{name}: scale_dtype must be float32, float16 or bfloat16, got {scale_dtype}")
        size = ins if group_size is None else checked_group_size(name, group_size, ins)
        dtype, flags = DTYPES.index(dtype_name(scale_dtype)), (bool(has_zero_points), bool(has_g_idx), bool(fp8))
        form = form_of(name, (count, outs, ins), checked_bits(name, bits), size, dtype, *flags)
        return ExpertWeights._of(
            form, *(cls._backend.tensors.zeros(*each) if each else None for each in form.tensors())
        )

    @property
    def num_experts(self) -> int:
        return self._form.num_experts

    @property
    def out_features(self) -> int:
        return self._form.out_features

    @property
    def in_features(self) -> int:
        return self._form.in_features

    @property
    def bits(self) -> int:
        return self._form.bits

    @property
    def fp8(self) -> bool:
        return self._form.fp8 == 1

    @property
    def device(self) -> Any:
        return self._backend.tensors.device_of(self._tensors[0])

    def to(self, device: Any) -> ExpertWeights:
        """The same experts on another device."""
        moved: list[Any] = [
            None if tensor is None else self._backend.tensors.moved(tensor, device) for tensor in self._tensors
        ]
        if moved[0].dtype != self._tensors[0].dtype:
            raise TypeError(f"lightop.ExpertWeights.to: device must be a device, got {device}")
        return ExpertWeights._of(self._form, *moved)

    def __repr__(self) -> str:
        return f"ExpertWeights({self._form.options()})"

    def __getstate__(self) -> tuple[Any, ...]:
        return tuple(self._form), *self._tensors

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        require_version("ExpertWeights", state[0][0], PACK_VERSION)
        self._form, self._tensors = Form(*state[0]), state[1:]


def pack_experts(
    weight: Tensor,
    scale: Tensor,
    *,
    bits: int,
    zero_point: Tensor | None = None,
    g_idx: Tensor | None = None,
    format: str = "plain",
    group_size: int | None = None,
) -> ExpertWeights:
    """Packs quantised weights for the MoE functions, on `weight`'s device. Each tensor has the experts first.

    The "plain" format is an int8 `weight` [E, N, K] with `scale` and `zero_point` [E, N, groups], and means
    `(weight - zero_point) * scale`. "gptq", "gptq_per_field", "gptq_v2", "awq" and "compressed-tensors" are as
    checkpoints store them. "fp8" is e4m3 values, or their bytes, with a scale for each channel or block. `g_idx` [E, K]
    gives each input channel's group. `group_size` is needed only where the shapes fit more than one.
    """
    # These need NumPy, which the build does without.
    from .checkpoints.checkpoint import Checkpoint, stacked
    from .checkpoints.packing import pack

    zeros = None if zero_point is None else stacked("zero_point", zero_point)
    indices = None if g_idx is None else stacked("g_idx", g_idx)
    checkpoint = Checkpoint(
        stacked("weight", weight, on_device=True), stacked("scale", scale), zeros, indices, bits, format
    )
    return from_arrays(*pack(checkpoint, group_size), weight)


def rounded_experts(caller: str, weight: Tensor, bits: int, group_size: int | None, fp8: bool) -> ExpertWeights:
    """Of float weights [E, N, K], or [N, K] for one. The scales have their dtype, and only 4 bits have groups."""
    from .checkpoints.rounding import NotFinite, round_and_pack

    if dtype_name(weight.dtype) not in FLOATS:
        raise TypeError(f"lightop.{caller}: the weight must be float32, float16 or bfloat16, got {weight.dtype}")
    count, outs, ins = (positive_integer(caller, "each extent of the weight", n) for n in [1, *weight.shape][-3:])
    size = ins if bits == 8 or group_size is None else checked_group_size(caller, group_size, ins)
    dtype, to_array = DTYPES.index(dtype_name(weight.dtype)), backend_of(weight).tensors.to_array
    # A form has no group larger than a step, so each part of one gets a scale of its own.
    form = form_of(caller, (count, outs, ins), bits, size, dtype, False, False, fp8)

    def read(experts: slice, rows: slice) -> Array:
        return to_array(weight[rows])[None] if weight.ndim == 2 else to_array(weight[experts, rows])

    try:
        return from_arrays(form, [*round_and_pack(form, read), None], weight)
    except NotFinite:
        raise NotFinite(f"lightop.{caller}: the weight must be finite") from None


def from_arrays(form: Form, arrays: list[Array | None], beside: Tensor) -> ExpertWeights:
    from_numpy = backend_of(beside).tensors.from_numpy
    return ExpertWeights._of(form, *(None if each is None else from_numpy(each, beside) for each in arrays))
