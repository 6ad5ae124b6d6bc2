"""What a model's layers are, and what `optimize` has made of them."""

from typing import Any

from .kit import Kit, stock_class
from .rules import RULE, Swap


def layers_of(kit: Kit, caller: str, model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, kit.Layer):
        raise TypeError(f"lightop.{caller}: model must be a {kit.LAYER_NAME}, got {type(model).__name__}")
    return list(kit.named_layers(model))


def original_class(layer: Any) -> type:
    """A rule's class is private to lightop, and a public layer is the user's own choice."""
    cls = stock_class(type(layer))
    is_private = RULE in vars(cls) or (cls.__module__.startswith("lightop.") and "._" in cls.__module__)
    return cls.__bases__[-1] if is_private else cls


def is_changed(layer: Any) -> bool:
    return original_class(layer) is not type(layer)


def has_rules_class(layer: Any) -> bool:
    return original_class(layer) is not stock_class(type(layer))


def rule_for(kit: Kit, layer: Any) -> Swap | str | None:
    return kit.find_rule(original_class(layer), layer)
