"""Which parts of a layer's code can be worked out before it is called."""

import functools
import inspect
import math
from types import ModuleType
from typing import Any

from .kit import Kit, stock_class
from .source import changing_attributes

MISSING: Any = object()
PURE_FUNCTIONS = (bool, callable, float, int, isinstance, len, max, min, type, math.sqrt, math.log, math.pow)
_TENSOR_FACTS = ("dtype", "ndim")


def attribute_of(kit: Kit, owner: Any, name: str) -> Any:
    """MISSING unless reading it has no effect, and the layer's own code leaves it alone."""
    if kit.backend.is_tensor(owner):
        return getattr(owner, name) if name in _TENSOR_FACTS else MISSING
    if isinstance(owner, ModuleType):
        return steady_global(getattr(owner, name, MISSING))
    cls = type(owner)
    declared = inspect.getattr_static(cls, name, None)
    if (
        hasattr(type(declared), "__set__")
        or isinstance(declared, functools.cached_property)
        or is_changing(kit, cls, name)
    ):
        return MISSING
    value = getattr(owner, name, MISSING)
    return MISSING if isinstance(value, list | dict | set) else value


def is_changing(kit: Kit, cls: type, name: str) -> bool:
    own = [base for base in stock_class(cls).__mro__ if base not in kit.Layer.__mro__]
    return any(name in changing_attributes(base) for base in own)


def steady_global(value: Any) -> Any:
    """Any function may rebind a global, so only definitions and floats, which are no flags, are trusted."""
    is_definition = callable(value) or isinstance(value, ModuleType | float)
    return value if is_definition or type(value).__name__ in ("dtype", "DataType", "VarType") else MISSING


def is_data(kit: Kit, value: Any) -> bool:
    """Whether Python's operators on it have no effect, and give what they will give in the call."""
    if isinstance(value, tuple):
        return all(is_data(kit, item) for item in value)
    return not kit.backend.is_tensor(value) and not isinstance(value, list | dict | set)


def descendants(kit: Kit, layer: Any, most: int) -> int:
    """Counts to one more than `most` at most."""
    count, waiting = 0, [layer]
    while waiting and count <= most:
        children = list(kit.children(waiting.pop()))
        count += len(children)
        waiting += children
    return count
