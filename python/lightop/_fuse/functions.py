"""Fused copies of the functions that a layer calls, where their bodies cannot stand in its own.

That is so of one with a decorator, or one that is given `**options`.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import source
from .generated import redecorated
from .kit import Kit, stock_class

# A function that names none of these, and calls none that does, is not worth reading.
TELLTALE = re.compile(r"sqrt|sigmoid|tanh|erf|lu$|_norm$|softplus|normalize|unbind")
_DEEPEST_CALL = 5


class NoLayer:
    """What a function's steps get in place of a layer."""

    training = True

    def __init__(self, kit: Kit, callee: Any) -> None:
        self._kit, self.copy = kit, callee
        self.passer = type(callee) if isinstance(callee, kit.Layer) else None

    def fused_if_alike(self, callee: Any) -> Any:
        """A layer that passes its call on may pass it to another of its class."""
        is_alike = type(callee) is self.passer and self._kit.is_plain(callee, type(callee))
        return functools.partial(self.copy, callee) if is_alike else callee


def function_in(kit: Kit, callee: Any) -> FunctionType | None:
    """It, or the forward of a layer that only passes its call on, as the `kernels` package makes of a function."""
    if not isinstance(callee, kit.Layer):
        return callee if isinstance(callee, FunctionType) else None
    cls: Any = type(callee)
    is_bare = not list(kit.children(callee)) and not kit.parameter_names(callee) and kit.is_plain(callee, cls)
    if not is_bare or cls.__call__ is not kit.Layer.__call__ or not isinstance(cls.forward, FunctionType):
        return None
    forward: FunctionType = cls.forward
    return forward if forward.__code__.co_flags & inspect.CO_VARARGS and cls is stock_class(cls) else None


def is_worth_reading(kit: Kit, callee: Any, depth: int = _DEEPEST_CALL) -> bool:
    if (function := function_in(kit, callee)) is None:
        return False
    core = source.decorators_of(function)[-1]
    library = core.__globals__.get("__name__", "").partition(".")[0]
    if library == "lightop" or library in sys.stdlib_module_names or kit.is_own(core):
        return False
    names = core.__code__.co_names
    if any(map(TELLTALE.search, names)):
        return True
    others = [*map(core.__globals__.get, names), *map(source.contents_of, core.__closure__ or ())] if depth else []
    return any(is_worth_reading(kit, other, depth - 1) for other in others)


def stand_in(kit: Kit, function: FunctionType, holds: Callable[[Any], bool], fused: Callable[..., Any]) -> Any:
    """The function's decorators, round its fused code while the guard holds."""
    core = source.decorators_of(function)[-1]

    def choose(*arguments: Any, **options: Any) -> Any:
        return (kit.traceable(fused) if holds(None) else core)(*arguments, **options)

    return redecorated(kit, function, choose, function)
