"""Finds where the user's own code could make one step differ from the last, unseen by a graph or a twin."""

import dis
import functools
import itertools
import logging
import operator
import sys
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

# What their code reads is in the layers and the configuration.
_MODEL_LIBRARIES = {"transformers", "peft", "kernels", "lightop"}
_LIBRARIES = {
    *_MODEL_LIBRARIES,
    "torch",
    "accelerate",
    "huggingface_hub",
    "numpy",
    "packaging",
    *sys.stdlib_module_names,
}


def is_users(value: Any) -> bool:
    """Of a function, a module, a class or an instance."""
    return _package_of(value) not in _LIBRARIES


def _package_of(value: Any) -> str:
    if isinstance(value, MethodType):
        return _package_of(value.__func__)
    if isinstance(value, FunctionType):  # functools.wraps changes its `__module__`, and not this
        name = value.__globals__.get("__name__", "")
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


def variable_read_by(model: nn.Module) -> str | None:
    """A global or enclosed variable that a patch of the model's code reads, or a layer that the user wrote."""
    layers = list(model.modules())
    classes = {cls for layer in layers for cls in type(layer).__mro__ if cls not in nn.Module.__mro__}
    pending = [vars(cls).get("forward") for cls in classes]
    pending += [value for layer in layers for value in vars(layer).values() if callable(value)]
    seen = set()
    while pending:
        function = _unwrapped(pending.pop())
        if not isinstance(function, FunctionType):
            if callable(function) and not isinstance(function, type) and is_users(function):
                return f"a step may call a {type(function).__name__}, which has a state of its own"
            continue
        if function in seen:
            continue
        seen.add(function)
        names, is_own = _names_in(function.__code__), is_users(function)
        if not is_own and _package_of(function) not in _MODEL_LIBRARIES:
            continue
        pending += [vars(cls)[name] for cls in classes for name in names & vars(cls).keys()]
        for name, value in _variables_of(function):
            if is_own and not _is_fixed(value):
                return f"{function.__code__.co_name} reads the variable {name}"
            pending += [vars(value).get(each) for each in names] if isinstance(value, ModuleType) else [value]
    return None


def _unwrapped(value: Any) -> Any:
    for wrapper, name in ((property, "fget"), (functools.partial, "func"), (staticmethod, "__func__")):
        value = getattr(value, name) if isinstance(value, wrapper) else value
    return type(value).forward if isinstance(value, nn.Module) else value


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names_in(code: CodeType) -> set[str]:
    return {name for each in _nested(code) for name in each.co_names}


@functools.lru_cache(4096)
def _globals_in(code: CodeType) -> frozenset[str]:
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code, known = function.__code__, function.__globals__
    yield from ((name, known[name]) for name in sorted(_globals_in(code)) if name in known)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, None if cell == CellType() else cell.cell_contents


def _is_fixed(value: Any) -> bool:
    if isinstance(value, type):
        return issubclass(value, nn.Module) or not is_users(value)
    if isinstance(value, FunctionType | logging.Logger):
        return True
    is_code = isinstance(value, ModuleType) or callable(value) or _package_of(value) == "transformers"
    return is_code and not is_users(value) and not isinstance(value, nn.Module)


class Attributes:
    """Those of a model's layers and configurations, which a callback may set between steps. Comparing is quick."""

    def __init__(self, model: nn.Module) -> None:
        own = [vars(layer) for layer in model.modules()]
        held = {id(value): value for each in own for value in each.values()}.values()
        own += [vars(value) for value in held if isinstance(value, PreTrainedConfig)]
        self._groups: list[Iterable[Any]] = [each.values() for each in own]
        containers = [value for value in held if isinstance(value, dict | list | set)]
        self._empty = [each for each in containers if not each]  # most are, being tables of hooks
        self._groups += [each.values() if isinstance(each, dict) else each for each in containers if each]
        self._values = self._read()

    def have_changed(self) -> bool:
        now = self._read()
        return any(self._empty) or len(now) != len(self._values) or not all(map(operator.is_, now, self._values))

    def _read(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._groups))
