"""An object to which a layer hands itself and its work, as diffusers' attention does to its processor.

Its `__call__(self, layer, ...)` is read as a method `(layer, self, ...)` of that layer.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from . import source
from .generated import with_own_code
from .kit import Kit

_IS_A_DELEGATES = "_lightop_is_a_delegates"


def method_of(kit: Kit, delegate: Any, caller: Any) -> FunctionType | None:
    """`caller` is the method that calls it. Raises `source.Unreadable`."""
    call = inspect.getattr_static(type(delegate), "__call__", None)
    # A delegate's own delegate could be itself.
    if isinstance(delegate, kit.Layer) or not isinstance(call, FunctionType) or hasattr(caller, _IS_A_DELEGATES):
        return None
    return _with_layer_first(call)


@functools.lru_cache(maxsize=256)
def _with_layer_first(call: FunctionType) -> FunctionType | None:
    tree = copy.deepcopy(source.tree_of(call))
    parameters = tree.args.args
    if call.__closure__ or tree.args.posonlyargs or len(parameters) - len(call.__defaults__ or ()) < 2:
        return None
    parameters[:2] = parameters[1], parameters[0]
    setattr(method := source.defined(tree, call, {}), _IS_A_DELEGATES, True)
    return method


def in_either_mode(kit: Kit, traced: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        return (kit.traceable(traced) if kit.is_traced() else eager)(*arguments, **options)

    return with_own_code(call, traced.__name__)


def stand_in(cls: type, method: Callable[..., Any]) -> Callable[..., Any]:
    """Takes the delegate, and then its arguments. The layer's own code may have swapped it since the guard ran."""

    def call(delegate: Any, layer: Any, /, *arguments: Any, **options: Any) -> Any:
        if type(delegate) is cls:
            return method(layer, delegate, *arguments, **options)
        return delegate(layer, *arguments, **options)

    return with_own_code(call, cls.__name__)
