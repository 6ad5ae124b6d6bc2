"""The ops, a package for each family. This module finds them, so a new one needs no entry in any list.

Any file of a family may have `OPS`, its declarations, `__all__`, its public functions and layers, and `FORMULAS`, those
of its functions. An op that has no function's name and arguments gets its formula, or None, from `OP_FORMULAS`.
The build imports each of those files, so they import only the standard library and lightop at their top.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any

from lightop._core.backend import Backend
from lightop._core.declaration import Op
from lightop._core.formula import Formula
from lightop._core.layers import Layer, bind

_FAMILIES = [family.name for family in pkgutil.iter_modules(__path__) if family.ispkg]
MODULES: tuple[ModuleType, ...] = tuple(
    importlib.import_module(f"{__name__}.{family}.{file.name}")
    for family in _FAMILIES
    for file in pkgutil.iter_modules([str(Path(__file__).with_name(family))])
    if not file.ispkg
)

FORWARD_OPS: tuple[Op, ...] = tuple(op for module in MODULES for op in getattr(module, "OPS", ()))
OPS: dict[str, Op] = {op.name: op for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}
# The folder that an op is declared in, which is also that of its kernels.
FAMILY_OF = {
    op.name: module.__name__.split(".")[-2]
    for module in MODULES
    for forward in getattr(module, "OPS", ())
    for op in (forward, forward.gradient)
    if op
}

# In the order of their definitions. Layers, and whatever else a layers.py exports, are each framework's `nn`.
_PUBLIC = {
    name: value for module in MODULES for name, value in vars(module).items() if name in getattr(module, "__all__", ())
}
LAYERS = {
    name: value
    for name, value in _PUBLIC.items()
    if value.__module__.endswith(".layers") or (isinstance(value, type) and issubclass(value, Layer | Enum))
}
FUNCTIONS = {name: value for name, value in _PUBLIC.items() if name not in LAYERS}
HOME_OF = {name: str(value.__module__) for name, value in _PUBLIC.items()}
for _function in filter(inspect.isfunction, FUNCTIONS.values()):
    _function.__module__ = "lightop.functional"  # a pickle must not name the file that it happens to be in
FORMULAS: dict[str, Formula] = {each.name: each for module in MODULES for each in getattr(module, "FORMULAS", ())}

# Each takes a `Stock` and the op's arguments by name, with their `spelling`, and gives the outputs that functions use.
_OWN_OP_FORMULAS = {name: each for module in MODULES for name, each in getattr(module, "OP_FORMULAS", {}).items()}
OP_FORMULAS: dict[str, Callable[..., Any]] = {
    name: each
    for name, each in ({name: each.of_op for name, each in FORMULAS.items() if name in OPS} | _OWN_OP_FORMULAS).items()
    if each is not None
}


def exports(public: dict[str, Any], backend: Backend, module: str) -> dict[str, Any]:
    """The contents of a framework's `functional` or `nn`. A class that declares `_backend` gets that framework's."""

    def exported(value: Any) -> Any:
        bases = getattr(value, "__mro__", ())
        is_bound = any("_backend" in getattr(base, "__annotations__", ()) for base in bases)
        return bind(value, backend, module) if is_bound else value

    # With a path, the module can have the old ones of _migrations.py beneath it.
    return {"__all__": sorted(public), "__path__": []} | {name: exported(value) for name, value in public.items()}
