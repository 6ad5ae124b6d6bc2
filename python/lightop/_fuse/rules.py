"""Handwritten rules, for the few layers that are restructured instead of recognised."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

# An attribute of a rule's fused class.
RULE = "_lightop_rule"


@dataclass(frozen=True)
class Swap:
    apply: Callable[[Any], None]
    fusion: str = ""
    # Why this layer must stay as it is: None if it need not, and empty if it has nothing to fuse.
    objection: Callable[[Any], str | None] = lambda layer: None
    # The same of the stock code. The first call may run a probe.
    objection_to_code: Callable[[], str | None] = lambda: None
    # The parts whose work the fused class does in their place, for the report.
    parts: Callable[[Any], Iterable[Any]] = lambda layer: ()
    # For a rule that leaves the layer's own class as it is.
    is_applied: Callable[[Any], bool] = lambda layer: False
    # Takes back what the rule did, beyond changing the layer's class.
    undo: Callable[[Any], None] = lambda layer: None

    def objection_to(self, layer: Any) -> str | None:
        return self.objection_to_code() or self.objection(layer)


def become(new_class: type) -> Callable[[Any], None]:
    """A layer stays the same object, so its parameters, its hooks and every reference to it survive."""
    return lambda layer: object.__setattr__(layer, "__class__", new_class)


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def quiet_subclass(stock: type, members: dict[str, Any]) -> type:
    """Neither `__init_subclass__` nor a metaclass sees it, so no registry takes it for a new kind of layer."""
    maker: Any = abc.ABCMeta if isinstance(stock, abc.ABCMeta) else type
    subclass: type = maker.__new__(type(stock), stock.__name__, (_Bare,), members)
    subclass.__bases__ = (stock,)
    return subclass


class _Bare:
    """Has a layer's layout in memory, which `object` lacks."""
