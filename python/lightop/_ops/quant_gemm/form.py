"""What a set of packed experts looks like, apart from its values."""

from numbers import Integral
from typing import NamedTuple

from lightop._core.arguments import type_error
from lightop._core.declaration import Axes

from .packed_format import GROUP_SIZES, PACK_VERSION, PACKED, STEP_DEPTH
from .stored_form import field_text

_DECLARED = {tensor.name: tensor for tensor in PACKED.inputs}
GROUP_SIZE_CHOICES = f"{', '.join(map(str, GROUP_SIZES[:-1]))} or a multiple of {STEP_DEPTH}"


class Form(NamedTuple):
    """State dicts and pickles hold these numbers, in this order."""

    version: int
    num_experts: int
    bits: int
    out_features: int
    in_features: int
    group_size: int  # 0 for a scale per channel
    scale_dtype: int  # as the core numbers it
    has_zero_points: int
    has_g_idx: int = 0
    fp8: int = 0

    def attributes(self) -> tuple[int, int, int, int, int, bool]:
        """Those of the ops."""
        _, _, bits, outs, ins, group_size, scale_dtype, has_zero_points = self[:8]
        return bits, outs, ins, group_size, scale_dtype, has_zero_points == 1

    def options(self) -> str:
        """As the arguments of ExpertWeights.empty."""
        names = self._fields[1 : None if self.fp8 else -1]
        return ", ".join(field_text(*field) for field in zip(names, self[1:], strict=False))

    def tensors(self) -> list[tuple[tuple[int, ...], str] | None]:
        """The shape and dtype of the weight, the scales and, if there is one, the order."""
        known = self._asdict() | {"out_channels": self.out_features, "in_channels": self.in_features}

        def described(name: str) -> tuple[tuple[int, ...], str]:
            rules = [axes.derived for axes in _DECLARED[name].shape if isinstance(axes, Axes) and axes.derived]
            return (self.num_experts, *(rule.value(known) for rule in rules)), _DECLARED[name].dtypes[0]

        return [described("weight"), described("scales"), described("order") if self.has_g_idx else None]


def is_group_size(size: int) -> bool:
    return size in GROUP_SIZES or (size > 0 and size % STEP_DEPTH == 0)


def checked_bits(caller: str, bits: object) -> int:
    if not isinstance(bits, Integral):
        raise type_error(caller, "bits", "an integer", bits)
    if bits not in (4, 8):
        raise ValueError(f"lightop.{caller}: bits must be 4 or 8, got {bits}")
    return int(bits)


def checked_group_size(caller: str, size: object, in_features: int) -> int:
    """Checkpoints write -1 for one group, which is `in_features` here."""
    if not isinstance(size, Integral):
        raise type_error(caller, "group_size", "an integer or None", size)
    if size == -1 or int(size) >= in_features:
        return in_features
    if not is_group_size(int(size)):
        raise ValueError(f"lightop.{caller}: group_size must be {GROUP_SIZE_CHOICES}, or -1 for one group, got {size}")
    return int(size)


def form_of(
    caller: str,
    shape: tuple[int, int, int],
    bits: int,
    group_size: int,
    scale_dtype: int,
    has_zero_points: bool,
    has_g_idx: bool,
    fp8: bool = False,
) -> Form:
    """Of [experts, out, in] weights in a checkpoint's groups. A larger group than the kernels take is split."""
    experts, outs, ins = shape
    is_grouped = group_size < ins
    if fp8 and bits != 8:
        raise ValueError(f"lightop.{caller}: bits must be 8 for FP8 weights, got {bits}")
    if fp8 and is_grouped and group_size < STEP_DEPTH:
        raise ValueError(
            f"lightop.{caller}: the groups of FP8 weights must be multiples of {STEP_DEPTH}, got {group_size}"
        )
    if bits == 8 and is_grouped and not fp8:
        raise ValueError(f"lightop.{caller}: 8-bit weights must have one scale per channel, got groups of {group_size}")
    if bits == 8 and has_zero_points:
        raise ValueError(f"lightop.{caller}: 8-bit weights must be symmetric, got zero points")
    group = min(group_size, STEP_DEPTH) if is_grouped else 0
    flags = int(has_zero_points), int(has_g_idx and is_grouped), int(fp8)
    return Form(PACK_VERSION, experts, bits, outs, ins, group, scale_dtype, *flags)
