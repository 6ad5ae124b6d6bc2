"""The functions that some stock code calls, and whether each is its library's own or a patch."""

import dis
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# A class or a module, and the name of a function in it.
Place = tuple[Any, str]
_SELF = ""


def functions_reached(places: Iterable[Place]) -> dict[Place, Any]:
    """What is in these places and in those that their code names, followed through a class and through a module."""
    found: dict[Place, Any] = {}

    def visit(owner: Any, name: str, follows: bool) -> None:
        value = getattr(owner, name, None)
        if (owner, name) in found or not callable(value) or isinstance(value, type | MethodType):
            return
        found[owner, name] = value
        function = inspect.unwrap(value)
        if not follows or not isinstance(function, FunctionType):
            return
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        for first, *rest in _dotted_names(function.__code__):
            if first == _SELF:
                if rest and isinstance(owner, type):
                    visit(owner, rest[0], True)
                continue
            holder, last = module, first
            while rest and isinstance(inner := getattr(holder, last, None), ModuleType):
                holder, last = inner, rest.pop(0)
            if not rest and package_of(holder) not in sys.stdlib_module_names:
                home = getattr(getattr(holder, last, None), "__module__", None)
                visit(holder, last, home == function.__module__)

    for owner, name in places:
        visit(owner, name, isinstance(owner, type) and package_of(owner) != "lightop")
    return found


def attributes_read(functions: Iterable[Any]) -> set[str]:
    """The names of those that the functions read, of any object."""
    codes = (getattr(inspect.unwrap(function), "__code__", None) for function in functions)
    return {name for code in codes if code is not None for name in code.co_names}


def is_from(packages: Collection[str], function: Any) -> bool:
    """Whether it, and all that it wraps, was written in these packages. `functools.wraps` cannot hide that."""
    if isinstance(function, BuiltinFunctionType):
        return True
    inner = getattr(function, "__wrapped__", None)
    if isinstance(function, FunctionType):
        package = function.__globals__.get("__name__", "").partition(".")[0]
        is_known = package in packages or package in sys.stdlib_module_names
    else:
        package = package_of(type(function))
        is_known = package in packages or (package == "functools" and inner is not None)
    return is_known and (inner is None or is_from(packages, inner))


def package_of(owner: Any) -> str:
    name: str = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None) or ""
    return name.partition(".")[0]


@functools.cache
def _dotted_names(code: CodeType) -> list[list[str]]:
    """Each global name or `self` that it loads, with the attributes that follow."""
    names: list[list[str]] = []
    current: list[str] = []
    for instruction in _instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD"):
            current.append(name)
        elif operation == "LOAD_GLOBAL":
            names.append(current := [name])
        elif "LOAD_" in operation and (name[-1:] if isinstance(name, tuple) else (name,)) == ("self",):
            names.append(current := [_SELF])
        elif operation != "EXTENDED_ARG":
            current = []
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
