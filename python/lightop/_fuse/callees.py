"""The code that a call of a part or of a method runs, with the guards under which it stays that code."""

import inspect
from typing import Any, NamedTuple

from .kit import Kit, stock_class
from .layers import original_class
from .program import Program


class Callee(NamedTuple):
    method: Any  # None if other code would run too, or instead
    layer: Any
    path: str
    guards: list[str]


def forward_of(kit: Kit, program: Program, layer: Any, path: str) -> Callee:
    now, name_for = stock_class(type(layer)), program.name_for
    stock: Any = original_class(layer)
    if stock.__call__ is not kit.Layer.__call__ or not kit.is_plain(layer, now):
        return Callee(None, layer, path, [])
    guards = [f"_kit.is_plain({path}, {name_for(now)})", f"{name_for(stock)}.forward is {name_for(stock.forward)}"]
    return Callee(stock.forward, layer, path, guards)


def method_of(program: Program, layer: Any, path: str, name: str) -> Callee:
    stock, name_for = original_class(layer), program.name_for
    method = None if name in vars(layer) else inspect.getattr_static(stock, name, None)
    guards = [f"{name!r} not in {path}.__dict__", f"{name_for(stock)}.{name} is {name_for(method)}"]
    return Callee(method, layer, path, guards)
