"""The subclass that a recognised layer gets. On each call it picks a variant whose guard holds, or the stock code."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from . import source
from .functions import TELLTALE
from .generated import redecorated, with_own_code
from .kit import EXCLUDED, METHODS, STOCK_CLASS, Kit, stock_class
from .pickling import pickle_as_stock
from .recognise import Variant, recognise
from .rules import quiet_subclass

# A layer that changes is read again, but not for ever.
_MOST_VARIANTS = 6
_OUTLINE_DEPTH = 3
_classes: dict[Any, list[Any]] = {}


class Method(NamedTuple):
    """One that a fused class overrides."""

    stand_in: Callable[..., Any]
    variants: list[Variant]
    variant_for: Callable[[Any], Variant | None]


def fused_class(kit: Kit, layer: Any, stock: Any, have_nothing: set[Any]) -> type | None:
    """None if the layer has nothing to fuse. Layers that are alike share a class. Raises `source.Unreadable`.

    `have_nothing` spares reading like layers again. No guard covers it, so it should last for one walk of a model.
    """
    if stock.forward is kit.Layer.forward:  # type: ignore[attr-defined]
        return None
    outline = stock.forward, _outline(kit, layer, _OUTLINE_DEPTH), kit.code_dtypes_in(layer)
    if outline in have_nothing:
        return None
    for cls in _classes.get(outline, ()):
        if all(method.variants[0].holds(layer) for method in getattr(cls, METHODS).values()):
            return cls  # type: ignore[no-any-return]
    methods = {"forward": _variants(kit, layer, stock, "forward")}
    for name in _other_entries(kit, layer, stock):
        with contextlib.suppress(source.Unreadable):
            variants = _variants(kit, layer, stock, name)
            if any(variant.fusions for variant in variants):
                methods[name] = variants
    if not any(variant.fusions for variants in methods.values() for variant in variants):
        have_nothing.add(outline)
        return None
    _classes.setdefault(outline, []).append(cls := _subclass(kit, stock, methods))
    return cls


def variants_in_force(layer: Any) -> dict[str, Variant]:
    """By the method's name, but for those that have been replaced in the stock class."""
    found = {name: method.variant_for(layer) for name, method in getattr(type(layer), METHODS).items()}
    return {name: variant for name, variant in found.items() if variant is not None}


def _variants(kit: Kit, layer: Any, stock: type, name: str) -> list[Variant]:
    variants = [recognise(kit, layer, stock, name)]
    if variants[0].depends_on_mode:  # torch.compile cannot read a layer again, so the other mode is made ready too
        variants.append(recognise(kit, layer, stock, name, not layer.training))
    return variants


def _other_entries(kit: Kit, layer: Any, stock: Any) -> Iterator[str]:
    """The methods that may compute something outside forward's reach: a callback, or one that other code calls."""
    members = {name: each for cls in kit.own_classes(stock) for name, each in vars(cls).items()}
    methods = {name: each for name, each in members.items() if isinstance(each, FunctionType)}
    # A decorator may run something else in forward's place.
    is_decorated = len(source.decorators_of(stock.forward)) > 1
    followed = frozenset() if is_decorated else source.methods_called_by(stock.forward)
    parts = {*getattr(layer, kit.CHILDREN), *(name for name, value in vars(layer).items() if callable(value))}
    for name, method in methods.items():
        if name in followed or name.startswith("__") or hasattr(kit.Layer, name) or hasattr(method, "__wrapped__"):
            continue
        code = method.__code__
        is_in_lightop = method.__globals__.get("__name__", "").startswith("lightop.")
        if code.co_argcount > 1 and not is_in_lightop and any(n in parts or TELLTALE.search(n) for n in code.co_names):
            yield name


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


def _subclass(kit: Kit, stock: Any, variants: dict[str, list[Variant]]) -> type:
    methods = {name: _method(kit, stock, name, variants[name]) for name in variants}
    # Libraries look a layer up by its class's names, so it keeps them.
    members = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {name: method.stand_in for name, method in methods.items()} | {STOCK_CLASS: stock, METHODS: methods}
    fused = quiet_subclass(stock, members)
    pickle_as_stock(fused, stock)
    kit.announce(fused, stock)
    return fused


def _method(kit: Kit, stock: Any, name: str, variants: list[Variant]) -> Method:
    replaced = getattr(stock, name)
    original = source.decorators_of(replaced)[-1]
    unfused = Variant(lambda layer: True, original)

    def read_again(layer: Any) -> Variant:
        if len(variants) >= _MOST_VARIANTS or not kit.can_read_again():
            return unfused
        with kit.outside_graphs():
            try:
                variants.append(recognise(kit, layer, stock, name))
            except source.Unreadable:  # its new settings lead past a limit
                variants.append(unfused)
        return variants[-1]

    def variant_for(layer: Any) -> Variant | None:
        if getattr(stock, name) is not replaced:
            return None
        return next((variant for variant in variants if variant.holds(layer)), None) or read_again(layer)

    def choose(self: Any, *arguments: Any, **options: Any) -> Any:
        layer = kit.origin(self)
        if layer is None or kit.is_watched():
            return original(self, *arguments, **options)
        is_traced = kit.is_traced()
        for variant in variants:
            if is_traced:
                if variant.holds(layer):
                    return kit.traceable(variant.forward)(self, *arguments, **options)
            elif (eager := variant if variant.hastened is None else variant.hastened).holds(layer):
                return eager.forward(self, *arguments, **options)
        return kit.traceable(read_again(layer).forward)(self, *arguments, **options)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        current = getattr(stock, name)
        if current is replaced and kit.lowers_weights():
            return kit.call_with_weights_lowered(self, decorated, arguments, options)
        return (decorated if current is replaced else current)(self, *arguments, **options)

    forward.__name__ = name  # a bound method is pickled by it
    stand_in = in_the_likeness(kit, with_own_code(forward, stock.__name__), replaced)
    # A decorator may hook the layer's parts, so the guards run inside it.
    decorated = redecorated(kit, replaced, choose, stand_in)
    return Method(stand_in, variants, variant_for)


def in_the_likeness(kit: Kit, forward: Any, replaced: Any) -> Any:
    """Tools read a forward's signature. TorchScript reads its source and globals too, so it gets the stock code."""
    if not kit.SHOWS_STOCK_SOURCE:
        forward.__signature__ = inspect.signature(replaced)
        return forward
    names = inspect.unwrap(replaced).__globals__
    return functools.update_wrapper(FunctionType(forward.__code__, names, None, None, forward.__closure__), replaced)
