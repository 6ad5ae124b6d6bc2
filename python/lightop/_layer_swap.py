"""The part of `optimize` that is the same on every framework.

A layer is swapped by changing its class. It stays the same object, so its parameters, its hooks and every
reference to it survive, and the model itself may be such a layer.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ._table import aligned
from .teller import Verdict


@dataclass(frozen=True)
class Swap:
    ask_teller: Callable[..., Verdict]
    apply: Callable[[Any], None]


def become(new_class: type) -> Callable[[Any], None]:
    return lambda layer: object.__setattr__(layer, "__class__", new_class)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def swap_layers(
    layers: Iterable[tuple[str, Any]],
    swaps: Mapping[str, Swap],
    dtype_and_device: Callable[[Any], tuple[object, object]],
    verbose: bool,
) -> None:
    """`swaps` is keyed by the stock class's qualified name, so that its library need not be imported."""
    outcomes: Counter[tuple[str, str]] = Counter()
    first_names: dict[tuple[str, str], str] = {}
    for name, layer in list(layers):
        kind = type(layer).__name__
        if outcome := _swap(layer, swaps, dtype_and_device):
            outcomes[kind, outcome] += 1
            first_names.setdefault((kind, outcome), name or "(the model)")
    if verbose and outcomes:
        rows = [[key[0], str(count), first_names[key], key[1]] for key, count in outcomes.items()]
        print(aligned([["layer", "count", "first", "outcome"], *rows], text_columns=4))
    elif verbose:
        print("lightop found no layer that it knows")


def _swap(
    layer: Any, swaps: Mapping[str, Swap], dtype_and_device: Callable[[Any], tuple[object, object]]
) -> str | None:
    own_class, *bases = map(qualified_name, type(layer).__mro__)
    if own_class.startswith("lightop."):
        return "already lightop's"
    if own_class not in swaps:
        if any(base in swaps for base in bases):
            return "left: a subclass may compute something else"
        return "left: no rule knows this class" if own_class.endswith(("LayerNorm", "RMSNorm")) else None
    if "forward" in vars(layer):
        return "left: its forward has been replaced"
    dtype, device = dtype_and_device(layer)
    verdict = swaps[own_class].ask_teller([None, None], dtype=dtype, device=device)
    if not verdict.profitable:
        return f"left: {verdict.reason}"
    swaps[own_class].apply(layer)
    return "fused"
