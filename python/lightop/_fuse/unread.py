"""Which of the code that is not read may change a layer, or run a hook or a callback that does."""

import ast
import math
from typing import Any

from .kit import Kit
from .program import Value

_HARMLESS_BUILTINS = (bool, callable, enumerate, float, getattr, hasattr, int, isinstance, len, range, type, zip)


def may_change_layers(node: ast.AST) -> bool:
    """Of code that stays as it is."""
    return any(
        isinstance(each, ast.Call | ast.With | ast.For | ast.comprehension | ast.Import | ast.ImportFrom)
        or (isinstance(each, ast.Attribute | ast.Subscript) and not isinstance(each.ctx, ast.Load))
        for each in ast.walk(node)
    )


def is_harmless_function(kit: Kit, callee: Value | None) -> bool:
    """A layer's attribute may be anything by the call."""
    if callee is None or not callee.is_constant or callee.path.startswith("self"):
        return False
    return only_computes(kit, callee.value)


def only_computes(kit: Kit, function: Any) -> bool:
    """As the framework's operators do."""
    library, name = kit.library, getattr(function, "__name__", "")
    is_operator = str(getattr(function, "__module__", "")).startswith(f"{library.__name__}.nn.functional") or any(
        vars(home).get(name) is function
        for home in (math, library, library.nn.functional, vars(library).get("_C", math))
    )
    return (is_operator and kit.is_own(function)) or any(function is each for each in _HARMLESS_BUILTINS)


def is_harmless_method(kit: Kit, name: str) -> bool:
    """For a call that is given no tensor, and so cannot be one of a part that has a method's name, such as `norm`."""
    return name != "backward" and hasattr(kit.library.Tensor, name)
