"""`quantize`: decides what to leave, replaces the rest a layer at a time, and reports."""

import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

from lightop._core.abi import dtype_name
from lightop._fuse.layers import layers_of
from lightop._fuse.models import Exclusions, excluded_layers, follow_new_part
from lightop._ops.quant_gemm.checkpoints.rounding import NotFinite
from lightop._ops.quant_gemm.form import checked_group_size
from lightop._ops.quant_gemm.schemes import scheme_named

from .converter import Converter, Place
from .progress import with_progress
from .roles import matrices, roles

_NO_LIMIT = sys.maxsize
_MOST_NAMES = 4


def quantize(
    converter: Converter, model: Any, scheme: str, group_size: int | None, exclude: Exclusions, verbose: bool
) -> None:
    chosen = scheme_named("quantize", scheme)
    if group_size is not None:
        checked_group_size("quantize", group_size, _NO_LIMIT)
    wanted, left = _plan(converter, model, exclude)
    count = 0
    # Only the model refers to the float layers by now, so each is freed as it is replaced.
    for name, places in with_progress(wanted, "quantize") if verbose else wanted:
        try:
            new = converter.converted(converter.layer_at(places[0]), chosen, group_size)
            converter.replace(places, new)
            count += 1
        except NotFinite:
            left[name] = "has weights that are not finite"
    if count:  # the model may be optimised
        holders = [layer for _, layer in converter.kit.named_layers(model)]
        follow_new_part(converter.kit, new, holders, parts_are_quantised=True)
    lines = [
        f"  {reason}: {summary(name for name in left if left[name] == reason)}"
        for reason in dict.fromkeys(left.values())
    ]
    rest = "\n".join([" Left in float:", *lines]) if left else ""
    if not count:
        warnings.warn(f"lightop.quantize found nothing to quantise in this model.{rest}", stacklevel=3)
    elif verbose:
        print(f"lightop.quantize: {count} layer{'s' * (count > 1)} to {scheme}.{rest}", file=sys.stderr)


def summary(names: Iterable[str]) -> str:
    """Layers that differ only in their numbers share a pattern."""
    alike: dict[str, list[list[str]]] = {}
    for name in names:
        alike.setdefault(re.sub(r"\b\d+\b", "*", name), []).append((name or "the model itself").split("."))
    texts = [
        ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*own, strict=True))
        + (f" ({len(own)})" if len(own) > 1 else "")
        for own in alike.values()
    ]
    others = sum(map(len, list(alike.values())[_MOST_NAMES:]))
    return ", ".join(texts[:_MOST_NAMES]) + (f" and {others} more" if others else "")


def _plan(
    converter: Converter, model: Any, exclude: Exclusions
) -> tuple[list[tuple[str, list[Place]]], dict[str, str]]:
    """Where each layer to quantise is, and why each other that has a matrix is left."""
    kit = converter.kit
    layers = layers_of(kit, "quantize", model)
    if converter.is_convertible(model):
        raise TypeError(
            f"lightop.quantize: model must contain its layers, since they are replaced, got a lone "
            f"{type(model).__name__}. QuantizedLinear.from_float converts a linear layer"
        )
    reasons = dict.fromkeys(excluded_layers(kit, "quantize", layers, exclude), "excluded") | roles(kit, model, layers)
    places = converter.places(model)
    weighty = [(name, layer, dtype_name(own[0].dtype)) for name, layer in layers if (own := matrices(layer))]
    dtypes = Counter(dtype for _, _, dtype in weighty)
    is_narrow = dtypes["float16"] + dtypes["bfloat16"] > dtypes["float32"]
    wanted, left = [], {}
    for name, layer, dtype in weighty:
        own_places = places.get(id(layer), [])
        reason = reasons.get(id(layer)) or converter.objection_to(layer, [parent for parent, _ in own_places])
        if not reason and is_narrow and dtype == "float32":
            reason = "kept in float32 by a 16-bit model"
        if reason:
            left[name] = reason
        else:
            wanted.append((name, own_places))
    return wanted, left
