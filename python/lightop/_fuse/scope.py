"""The variables of one function while it is lifted."""

import ast
import builtins
import sys
from collections import Counter
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from .program import Call, Program, Value
from .source import RESULT, bound_names, names_in

_NAMING = {ast.Name: "id", ast.alias: "asname", ast.ExceptHandler: "name"}  # the field that holds a variable's name


class Scope:
    """An assignment only notes its value. The variable itself is set when code that stays as it is may read it."""

    def __init__(
        self, program: Program, function: FunctionType, tree: ast.FunctionDef, calls: tuple[Call, ...], suffix: str
    ) -> None:
        self.program, self.function, self.calls, self._suffix = program, function, calls, suffix
        self.locals = bound_names(tree) | {RESULT}
        self.values: dict[str, Value] = {}
        self.hints: dict[str, Value] = {}  # what a branch left in a variable, which may hold something else by now
        self.pending: set[str] = set()  # those whose variable does not hold their value yet
        self.held: set[str] = set()  # those whose variable may keep a tensor alive
        # A closure reads these whenever it is called.
        lazy = (ast.Lambda, ast.FunctionDef, ast.GeneratorExp, ast.ClassDef)
        closures = [node for part in tree.body for node in ast.walk(part) if isinstance(node, lazy)]
        self.captured = set(function.__code__.co_cellvars) & names_in(*closures)
        self._visits: Counter[tuple[int, int]] = Counter()

    def variable(self, name: str) -> str:
        return f"_v{self._suffix}_{name}" if self._suffix else name

    def key_for(self, site: ast.expr) -> tuple[Any, ...]:
        """Names a call. An unrolled loop meets a site several times."""
        place = site.end_lineno or 0, site.end_col_offset or 0
        self._visits[place] += 1
        return *(self.calls[-1].key if self.calls else ()), (*place, self._visits[place])

    def outer(self, name: str) -> tuple[str, Any]:
        """An expression for a name that is not local, and its value now. That is `Ellipsis` if it has none."""
        function, name_for = self.function, self.program.name_for
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            value = ... if cell == type(cell)() else cell.cell_contents
            return name_for(value) if name == "__class__" else self.program.contents_of(cell), value
        names = function.__globals__
        if name not in names and hasattr(builtins, name):
            return name_for(getattr(builtins, name)), getattr(builtins, name)
        module = sys.modules.get(names.get("__name__", ""))
        is_module = getattr(module, "__dict__", None) is names
        code = f"{name_for(module)}.{name}" if is_module else f"{name_for(names)}[{name!r}]"
        if stand_in := self.program.stand_in_for(function, names.get(name)):
            self.program.stand_ins.append((stand_in, self.calls))
            return f"({name_for(stand_in.value)} if {code} is {name_for(names[name])} else {code})", ...
        return code, names.get(name, ...)

    def text(self, node: ast.AST) -> str:
        """Its source, as it reads inside the program."""
        places = [(each, _NAMING[type(each)]) for each in ast.walk(node) if type(each) in _NAMING]
        names = [getattr(each, field) for each, field in places]
        try:
            for (each, field), given in zip(places, names, strict=True):
                if name := given or getattr(each, "name", None):
                    setattr(each, field, self.variable(name) if name in self.locals else self.outer(name)[0])
            return ast.unparse(ast.fix_missing_locations(node))
        finally:
            for (each, field), given in zip(places, names, strict=True):
                setattr(each, field, given)

    def forget(self, names: Iterable[str]) -> None:
        """After code that may have set them."""
        for name in names:
            self.values.pop(name, None)
            self.pending.discard(name)
            self.held.add(name)
