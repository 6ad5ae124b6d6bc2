"""What runs between a step and a layer that it has rounded or quantised its result for.

The stock value is gone by then, so none of that code may hook the layer or replace it. The classes of the other parts
and of the arguments, such as a cache, are trusted not to.
"""

import ast
import builtins
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from . import source
from .kit import Kit
from .layers import original_class
from .program import Program
from .unread import is_harmless_method, only_computes

_DEEPEST_CALL = 2


class Frame(NamedTuple):
    """What is called, and the layer at `path` that it is a method of, if it is one."""

    function: Any
    layer: Any = None
    path: str = ""


class MayChangeLayers(Exception):
    """No guard can rule that out."""


def actions_in(node: ast.AST) -> list[ast.AST]:
    """Its calls, and its stores to attributes. Nothing is read after a `raise`."""
    is_store = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
    own = [node] if is_store or isinstance(node, ast.Call) else []
    inner = () if isinstance(node, ast.Raise) else ast.iter_child_nodes(node)
    return own + [action for each in inner for action in actions_in(each)]


def guards_against(kit: Kit, program: Program, frame: Frame, action: ast.AST, depth: int = 0) -> Iterator[str]:
    """Those under which the action changes no layer."""
    if not isinstance(action, ast.Call):
        raise MayChangeLayers
    function, layer, path = frame
    first, *names = ast.unparse(action.func).split(".")
    is_dotted = all(map(str.isidentifier, (first, *names)))
    if is_dotted and names and layer is not None and first == function.__code__.co_varnames[0]:
        *parts, name = names
        for part in parts:
            layer, path = getattr(layer, part, None), f"{path}.{part}"
        if isinstance(layer, kit.Layer):
            yield from _of_member(kit, program, layer, path, name, depth)
            return
    elif is_dotted and first not in (*source.bound_names(source.tree_of(function)), *function.__code__.co_freevars):
        callee = function.__globals__.get(first, getattr(builtins, first, None))
        for name in names:
            callee = getattr(callee, name, None)
        if not only_computes(kit, callee) and callee not in (list, tuple, min, max):
            yield from _of_body(kit, program, Frame(callee), depth)
        return
    method = getattr(action.func, "attr", None)
    if method is None or (hasattr(kit.Layer, method) and not is_harmless_method(kit, method)):
        raise MayChangeLayers  # it is a callback, or its object may be a layer under another name


def _of_member(kit: Kit, program: Program, owner: Any, path: str, name: str, depth: int) -> Iterator[str]:
    stock = original_class(owner)
    if not hasattr(owner, name):  # the code cannot get to this call
        yield f"not hasattr({path}, {name!r})"
    elif isinstance(member := getattr(owner, name), kit.Layer):
        if not kit.is_unhooked(member):
            raise MayChangeLayers
        yield f"_kit.is_unhooked({path}.{name})"
    elif member is None or only_computes(kit, member):
        yield f"{path}.{name} {program.comparison_for(member)} {program.name_for(member)}"
    else:
        method = None if name in vars(owner) else inspect.getattr_static(stock, name, None)
        yield from _of_body(kit, program, Frame(method, owner, path), depth)
        yield f"{name!r} not in {path}.__dict__"
        yield f"{program.name_for(stock)}.{name} is {program.name_for(method)}"


def _of_body(kit: Kit, program: Program, frame: Frame, depth: int) -> Iterator[str]:
    if not isinstance(frame.function, FunctionType) or depth == _DEEPEST_CALL:
        raise MayChangeLayers
    for action in actions_in(ast.Module(source.tree_of(frame.function).body, [])):
        yield from guards_against(kit, program, frame, action, depth + 1)
