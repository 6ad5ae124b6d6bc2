"""The subclass that a recognised layer gets. On each call it picks a variant whose guard holds, or the stock code."""

import functools
import inspect
from types import FunctionType
from typing import Any

from . import source
from .kit import EXCLUDED, STOCK_CLASS, Kit, stock_class
from .pickling import pickle_as_stock
from .recognise import Variant, recognise
from .rules import quiet_subclass

# A layer that changes is read again, but not for ever.
_MOST_VARIANTS = 6
_OUTLINE_DEPTH = 3
_classes: dict[Any, list[Any]] = {}


def fused_class(kit: Kit, layer: Any, stock: Any, have_nothing: set[Any]) -> type | None:
    """None if the layer has nothing to fuse. Layers that are alike share a class. Raises `source.Unreadable`.

    `have_nothing` spares reading like layers again. No guard covers it, so it should last for one walk of a model.
    """
    if stock.forward is kit.Layer.forward:  # type: ignore[attr-defined]
        return None
    outline = stock.forward, _outline(kit, layer, _OUTLINE_DEPTH)
    if outline in have_nothing:
        return None
    for cls in _classes.get(outline, ()):
        if cls._lightop_variants[0].holds(layer):
            return cls  # type: ignore[no-any-return]
    variants = [recognise(kit, layer, stock)]
    if variants[0].depends_on_mode:  # torch.compile cannot read a layer again, so the other mode is made ready too
        variants.append(recognise(kit, layer, stock, not layer.training))
    if not any(variant.fusions for variant in variants):
        have_nothing.add(outline)
        return None
    _classes.setdefault(outline, []).append(cls := _subclass(kit, stock, variants))
    return cls


def variant_in_force(layer: Any) -> Variant | None:
    """None if the stock class's forward has been replaced."""
    cls = type(layer)
    variant: Variant | None = cls._lightop_variant_for(layer)
    return variant


def _outline(kit: Kit, layer: Any, depth: int) -> tuple[Any, ...]:
    """Layers with one outline have the same things to fuse, if any. Only the guards say whether a variant is right."""
    settings = [
        (name, value if isinstance(value, str) else bool(value) if isinstance(value, int | float) else type(value))
        for name, value in vars(layer).items()
        if name not in kit.UNIQUE_ATTRIBUTES
    ]
    children = [_outline(kit, child, depth - 1) for child in kit.children(layer)] if depth else []
    own = EXCLUDED in vars(layer), kit.has_hooks(layer), *kit.parameter_names(layer)
    cls: Any = stock_class(type(layer))
    return cls, cls.forward, own, tuple(settings), tuple(children)


def _subclass(kit: Kit, stock: Any, variants: list[Variant]) -> type:
    replaced = stock.forward
    original = source.decorators_of(replaced)[-1]
    unfused = Variant(lambda layer: True, original)

    def read_again(layer: Any) -> Variant:
        if len(variants) >= _MOST_VARIANTS or not kit.can_read_again():
            return unfused
        with kit.outside_graphs():
            variants.append(recognise(kit, layer, stock))
        return variants[-1]

    def variant_for(layer: Any) -> Variant | None:
        if stock.forward is not replaced:
            return None
        return next((variant for variant in variants if variant.holds(layer)), None) or read_again(layer)

    def choose(self: Any, *arguments: Any, **options: Any) -> Any:
        layer = kit.origin(self)
        if layer is None or kit.is_watched():
            return original(self, *arguments, **options)
        for variant in variants:
            if variant.holds(layer):
                return kit.traceable(variant.forward)(self, *arguments, **options)
        return kit.traceable(read_again(layer).forward)(self, *arguments, **options)

    # A decorator may hook the layer's parts, so the guards run inside it.
    decorated = source.decorated_like(replaced, choose)  # type: ignore[arg-type]

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return (decorated if stock.forward is replaced else stock.forward)(self, *arguments, **options)

    # Libraries look a layer up by its class's names, so it keeps them.
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": _in_the_likeness(kit, forward, replaced), STOCK_CLASS: stock}
    members |= {"_lightop_variants": variants, "_lightop_variant_for": staticmethod(variant_for)}
    fused = quiet_subclass(stock, members)
    pickle_as_stock(fused, stock)
    return fused


def _in_the_likeness(kit: Kit, forward: Any, replaced: Any) -> Any:
    """Tools read a forward's signature. TorchScript reads its source and globals too, so it gets the stock code."""
    if not kit.SHOWS_STOCK_SOURCE:
        forward.__signature__ = inspect.signature(replaced)
        return forward
    names = inspect.unwrap(replaced).__globals__
    return functools.update_wrapper(FunctionType(forward.__code__, names, None, None, forward.__closure__), replaced)
