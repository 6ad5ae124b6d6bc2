"""What runs between a step and a layer that it has rounded or quantised its result for.

The stock value is gone by then, so none of that code may hook the layer or replace it.
"""

import ast
import builtins
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from . import source
from .callees import Callee, forward_of, method_of
from .kit import Kit
from .program import Program, Value
from .unread import is_harmless_method, only_computes

_DEEPEST_CALL = 3


class MayChangeLayers(Exception):
    """No guard can rule that out."""


def actions_in(node: ast.AST) -> list[ast.AST]:
    """Its calls, and its stores to attributes. Nothing is read after a `raise`."""
    is_store = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
    own = [node] if is_store or isinstance(node, ast.Call) else []
    inner = () if isinstance(node, ast.Raise) else ast.iter_child_nodes(node)
    return own + [action for each in inner for action in actions_in(each)]


def guards_against(kit: Kit, program: Program, within: Callee, action: ast.AST, depth: int = 0) -> Iterator[str]:
    """Those under which an action in that method changes no layer."""
    if not isinstance(action, ast.Call):
        raise MayChangeLayers
    function, layer, path, _ = within
    first, *names = ast.unparse(action.func).split(".")
    is_dotted = all(map(str.isidentifier, (first, *names)))
    if is_dotted and names and first == function.__code__.co_varnames[0]:
        *parts, name = names
        for part in parts:
            layer, path = getattr(layer, part, None), f"{path}.{part}"
        if isinstance(layer, kit.Layer):
            yield from _of_member(kit, program, layer, path, name, depth)
            return
    elif is_dotted and first not in (*source.bound_names(source.tree_of(function)), *function.__code__.co_freevars):
        found = function.__globals__.get(first, getattr(builtins, first, None))
        if not only_computes(kit, functools.reduce(lambda owner, name: getattr(owner, name, None), names, found)):
            raise MayChangeLayers
        return
    method = getattr(action.func, "attr", "")
    if not is_harmless_method(kit, method) and method.partition("_")[0] != "get":  # of a dictionary or a cache
        raise MayChangeLayers


def _of_member(kit: Kit, program: Program, owner: Any, path: str, name: str, depth: int) -> Iterator[str]:
    if not hasattr(owner, name):  # the code cannot get to this call
        yield f"not hasattr({path}, {name!r})"
    elif isinstance(member := getattr(owner, name), kit.Layer):
        if kit.is_sealed(member):
            yield f"_kit.is_sealed({path}.{name})"
        else:
            yield from _of_body(kit, program, forward_of(kit, program, member, f"{path}.{name}"), depth)
    elif member is None or only_computes(kit, member.func if type(member) is functools.partial else member):
        yield from program.guard_on(Value("constant", value=member, path=f"{path}.{name}"))
    else:
        yield from _of_body(kit, program, method_of(program, owner, path, name), depth)


def _of_body(kit: Kit, program: Program, callee: Callee, depth: int) -> Iterator[str]:
    if not isinstance(callee.method, FunctionType) or not callee.method.__code__.co_argcount or depth == _DEEPEST_CALL:
        raise MayChangeLayers
    yield from callee.guards
    for action in actions_in(ast.Module(source.tree_of(callee.method).body, [])):
        yield from guards_against(kit, program, callee, action, depth + 1)
