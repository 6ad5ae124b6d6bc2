"""Walks a model, and swaps in a fused form of each layer that has one.

A layer is swapped by changing its class. It stays the same object, so its parameters, its hooks and every
reference to it survive, and the model itself may be such a layer.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lightop import teller
from lightop._core.abi import device_kind
from lightop._core.table import aligned

from .pickling import pickle_as_stock

_ON_CUDA = teller.layernorm([None], dtype="float32", device="cuda")
HAS_CUDA_KERNELS = _ON_CUDA.supported


@dataclass(frozen=True)
class Swap:
    apply: Callable[[Any], None]
    # What the new class runs as one op, where that is more than the layer itself.
    fusion: str = ""
    # Why this layer must stay as it is: None if it need not, and empty if it has nothing to fuse.
    objection: Callable[[Any], str | None] = lambda layer: None
    # The same of the stock code, which unlike a layer's parts is not checked again on each call.
    objection_to_code: Callable[[], str | None] = lambda: None


# From a stock class's qualified name, so that its library need not be imported. Text says why that class is left.
FindSwap = Callable[[str], Swap | str | None]
# For a layer whose class no rule names.
ProveSwap = Callable[[Any], Swap | None]
DtypeAndDevice = Callable[[Any], tuple[object, object]]


def become(new_class: type) -> Callable[[Any], None]:
    return lambda layer: object.__setattr__(layer, "__class__", new_class)


def stand_in(public_class: type, runs_stock_if: Callable[[Any, Any], bool]) -> Swap:
    """A stock norm becomes lightop's own layer, but runs the stock code on an input that the kernels would refuse."""

    def apply(layer: Any) -> None:
        become(public_class)(layer)
        layer._runs_stock_if = runs_stock_if

    pickle_as_stock(public_class)
    return Swap(apply)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def swap_layers(
    layers: Iterable[tuple[str, Any]],
    find_swap: FindSwap,
    dtype_and_device: DtypeAndDevice,
    verbose: bool,
    prove_swap: ProveSwap = lambda layer: None,
) -> None:
    outcomes: Counter[tuple[str, str]] = Counter()
    first_names: dict[tuple[str, str], str] = {}
    layers = list(layers)
    if not HAS_CUDA_KERNELS and any(device_kind(dtype_and_device(layer)[1]) == "cuda" for _, layer in layers):
        warnings.warn(f"lightop.optimize leaves the layers on the GPU as they are: {_ON_CUDA.reason}", stacklevel=3)
    for name, layer in layers:
        kind = type(layer).__name__
        if outcome := _swap(layer, find_swap, prove_swap, dtype_and_device):
            outcomes[kind, outcome] += 1
            first_names.setdefault((kind, outcome), name or "(the model)")
    if verbose and outcomes:
        rows = [[key[0], str(count), first_names[key], key[1]] for key, count in outcomes.items()]
        print(aligned([["layer", "count", "first", "outcome"], *rows], text_columns=4))
    elif verbose:
        print("lightop found no layer that it knows")


def swap_again(layer: Any, find_swap: FindSwap, prove_swap: ProveSwap = lambda layer: None) -> None:
    """For the copy of a layer that was fused. It stays stock if its library's code has changed since."""
    swap = find_swap(qualified_name(type(layer))) or prove_swap(layer)
    if isinstance(swap, Swap) and not swap.objection_to_code():
        _apply(swap, layer)


def _apply(swap: Swap, layer: Any) -> None:
    stock = type(layer)
    swap.apply(layer)
    if type(layer) is not stock:
        pickle_as_stock(type(layer))


def _swap(layer: Any, find_swap: FindSwap, prove_swap: ProveSwap, dtype_and_device: DtypeAndDevice) -> str | None:
    own_class, *bases = map(qualified_name, type(layer).__mro__)
    if own_class.startswith("lightop."):
        return "already lightop's"
    swap = find_swap(own_class)
    if swap is None:
        if any(isinstance(base, Swap) and base.objection(layer) != "" for base in map(find_swap, bases)):
            return "left: a subclass may compute something else"
        swap = prove_swap(layer)
    if swap is None:
        return "left: no rule knows this class" if own_class.endswith(("LayerNorm", "RMSNorm")) else None
    if isinstance(swap, str):
        return f"left: {swap}"
    if (objection := swap.objection_to_code() or swap.objection(layer)) is not None:
        return objection and f"left: {objection}"
    if "forward" in vars(layer):
        return "left: its forward has been replaced"
    # Every training op covers the same dtypes and devices as this one.
    dtype, device = dtype_and_device(layer)
    verdict = teller.layernorm([None, None], dtype=dtype, device=device)
    if not verdict.profitable:
        return f"left: {verdict.reason}"
    _apply(swap, layer)
    return f"fused: {swap.fusion}" if swap.fusion else "fused"
