"""What a model's layers are, and what `optimize` has made of them."""

from typing import Any

from .kit import Kit, stock_class
from .rules import Swap, qualified_name


def layers_of(kit: Kit, caller: str, model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, kit.Layer):
        raise TypeError(f"lightop.{caller}: model must be a {kit.LAYER_NAME}, got {type(model).__name__}")
    return list(kit.named_layers(model))


def original_class(layer: Any) -> type:
    """A rule's class is private to lightop, and a public layer is the user's own choice."""
    cls = stock_class(type(layer))
    return cls.__bases__[-1] if cls.__module__.startswith("lightop.") and "._" in cls.__module__ else cls


def is_changed(layer: Any) -> bool:
    return original_class(layer) is not type(layer)


def rule_for(kit: Kit, layer: Any) -> Swap | str | None:
    return kit.find_rule(qualified_name(original_class(layer))) or kit.rule_by_parts(layer)
