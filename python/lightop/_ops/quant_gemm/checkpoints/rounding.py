"""Rounds float weights to nearest, and packs them. It takes a part at a time, so its temporaries stay small."""

from collections.abc import Callable, Iterator

import numpy as np

from lightop._core.backend import Array
from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.form import Form
from lightop._ops.quant_gemm.packed_format import LARGEST_FP8, SLAB_CHANNELS

from .arrays import cast, library_of, padded, reinterpreted, zeros
from .layout import packed_scales, packed_weight

_FEWEST_ELEMENTS, _MOST_ELEMENTS, _PARTS = 1 << 18, 1 << 24, 32
# The bits of mantissa, and the smallest normal number.
_GRIDS = {"float32": (23, 2.0**-100), "float16": (10, 2.0**-14), "bfloat16": (7, 2.0**-100), "fp8": (3, 2.0**-6)}


class NotFinite(ValueError):
    pass


def round_and_pack(form: Form, read: Callable[[slice, slice], Array]) -> list[Array]:
    """The weight and the scales of a symmetric form. `read` gives some experts' rows of the float weights."""
    packed: list[Array] = []
    is_finite = True
    with np.errstate(all="ignore"):  # finiteness is asked once, at the end, since that waits for the device
        for experts, rows in _parts(form):
            codes, scale = _rounded(form, cast(read(experts, rows), "float32"))
            packed = packed or [zeros(*each, codes) for each in form.tensors() if each]
            slabs = slice(rows.start // SLAB_CHANNELS, rows.stop // SLAB_CHANNELS)
            packed[0][experts, rows] = packed_weight(codes, form.bits)
            packed[1][experts, slabs] = packed_scales(scale, None, form.group_size, DTYPES[form.scale_dtype])
            is_finite = library_of(scale).isfinite(scale).all() & is_finite
    if not is_finite:
        raise NotFinite
    return packed


def _rounded(form: Form, weights: Array) -> tuple[Array, Array]:
    size, library = form.group_size or form.in_features, library_of(weights)
    groups = padded(weights, 1, size).reshape(*weights.shape[:2], -1, size)
    scale = _scales(form, library.amax(groups, -1), library.amin(groups, -1))
    quotients = groups / (scale + (scale == 0))[..., None]
    codes = _fp8_codes(quotients) if form.fp8 else cast(quotients.round(), "int8")
    return codes.reshape(*weights.shape[:2], -1), scale


def _parts(form: Form) -> Iterator[tuple[slice, slice]]:
    """Runs of whole experts, or of one's slabs."""
    elements = form.num_experts * form.out_features * form.in_features
    part = min(max(elements // _PARTS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    rows = max(part // (form.in_features * SLAB_CHANNELS), 1) * SLAB_CHANNELS
    experts = max(rows // form.out_features, 1)
    for expert in range(0, form.num_experts, experts):
        for row in range(0, form.out_features, rows):
            yield slice(expert, expert + experts), slice(row, row + rows)


def _scales(form: Form, highest: Array, lowest: Array) -> Array:
    """The smallest in the form's dtype that clip nothing.

    Four bits reach -8 but only 7, so a scale has the sign that gives -8 to the side with the larger magnitude.
    """
    library = library_of(highest)
    above, below = cast(highest, "float64"), -cast(lowest, "float64")
    larger = library.maximum(above, below)
    if form.bits == 8:
        sizes = larger / (LARGEST_FP8 if form.fp8 else 127)
    else:
        sizes = library.maximum(larger / 8, library.minimum(above, below) / 7)
    sizes = cast(sizes, "float32")
    step = _last_place(sizes, DTYPES[form.scale_dtype])
    sizes = library.ceil(sizes / step) * step
    return sizes if form.bits == 8 else library.where(above > below, -sizes, sizes)


def _last_place(magnitudes: Array, dtype: str) -> Array:
    bits, smallest = _GRIDS[dtype]
    return reinterpreted(reinterpreted(magnitudes.clip(min=smallest), "int32") & 0x7F800000, "float32") * 2.0**-bits


def _fp8_codes(values: Array) -> Array:
    """As int8. Each power of two from the smallest step up adds 8 to the count of steps, which has the leading 1."""
    step = _last_place(abs(values), "fp8")
    steps = abs(cast((values / step).round(), "int8"))
    doublings = cast((reinterpreted(step, "int32") >> 23) - (127 - 9), "int8")
    return doublings * 8 + steps | cast(values < 0, "int8") * -128
