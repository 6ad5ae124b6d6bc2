"""A forward as a list of instructions, each of which makes one value. It can be written as Python again."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CellType, FunctionType
from typing import TYPE_CHECKING, Any, Literal

from lightop._core.patterns import Node

if TYPE_CHECKING:
    from .resumption import Resumption

# What else may depend on when an instruction runs. One that is `removable` has no effect, and goes if it is unused.
# A `check` may raise. A `recheck` follows code that may have changed the layer.
Effect = Literal["removable", "check", "recheck", "pure", "stateful", "call", "opaque"]


class Code(str):
    """Where a value's repr is written, as in a signature or a syntax tree, this is written as it is."""

    __repr__ = str.__str__


class Unknown(Exception):
    """A value is not known before the call."""


@dataclass(eq=False)
class Value(Node):
    """Its node says what it is, if the vocabulary knows. A constant is known before the call, as `value`."""

    code: str = ""  # a variable or an expression for it
    path: str = ""  # a constant's expression from `self`, for the guards. A literal has none
    instruction: Instruction | None = None
    uses: list[Instruction] = field(default_factory=list)
    hint: Value | None = None  # what it may be, for a pattern whose step makes sure
    # For a layer's result: gives the guards under which only matmuls read it, if there are such.
    if_only_multiplied: Callable[[], list[str] | None] = lambda: None
    # For a result in a layer that has quantised parts: gives those that alone read it, if there are such.
    if_only_quantised: Callable[[], QuantisedReaders | None] | None = None

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    def users(self) -> list[Instruction]:
        return [use for use in self.uses if use.effect != "removable" or _is_needed(use)]


def _is_needed(instruction: Instruction) -> bool:
    for result in instruction.results:
        for use in result.uses:
            if use.effect != "removable" or _is_needed(use):
                return True
    return False


@dataclass(eq=False)
class Call:
    """A call whose body stands in its caller's."""

    key: tuple[Any, ...]  # the same in each reading of the caller
    layer: Any  # None for a function or a method
    path: str


@dataclass(frozen=True)
class QuantisedReaders:
    code_dtype: str
    guards: list[str]
    calls: tuple[Call, ...]  # those that the code which hands them the value is inside


@dataclass(eq=False)
class Instruction:
    lines: list[str | list[Instruction]]  # a list is an indented block
    effect: Effect
    reads: list[Value]
    calls: tuple[Call, ...]  # those that it is inside, outermost first
    results: list[Value] = field(default_factory=list)
    overwrites: Value | None = None
    callee: Value | None = None  # of a call whose body is not in its place
    delegate: str = ""  # that callee's name, if it is an attribute of the layer and is given the layer first
    contexts: tuple[str, ...] = ()  # the managers that it runs under, which may be entered any number of times
    # What its meaning depends on, which matters only if it is fused. Of a recheck, what the code after it depends on.
    guards: list[str] = field(default_factory=list)
    recheck: Instruction | None = None  # the last that runs before it
    resumption: Resumption | None = None  # of a recheck


@dataclass(frozen=True)
class StandIn:
    """What fused code finds under a global name, for as long as the name keeps the value that it had."""

    fusion: str
    value: Any


class Program:
    def __init__(self, function_comparison: str) -> None:
        self._function_comparison = function_comparison
        self.parameters = ""
        self.body: list[Instruction] = []
        self.guards: list[str] = []  # the code is the stock code's equal while all of these hold
        self.namespace: dict[str, Any] = {}
        self.stand_in_for: Callable[[FunctionType, Any], StandIn | None] = lambda function, value: None
        self.stand_ins: list[tuple[StandIn, tuple[Call, ...]]] = []  # each with the calls that it is inside
        self._names: dict[int, str] = {}
        self._readers: dict[int, FunctionType] = {}  # by the id of a closure's cell
        self._numbers = itertools.count()

    def temporary(self) -> str:
        return f"_t{next(self._numbers)}"

    def name_for(self, thing: Any) -> str:
        """An expression for an object, in the guards and in the body."""
        if thing is None or type(thing) in (bool, int, str) or (type(thing) is float and math.isfinite(thing)):
            return f"({thing!r})" if type(thing) in (int, float) else repr(thing)
        if id(thing) not in self._names:
            label = "".join(filter(str.isalnum, str(getattr(thing, "__name__", "")).rpartition(".")[2]))
            self._names[id(thing)] = f"_k{len(self._names)}_{label}"
            self.namespace[self._names[id(thing)]] = thing
        return self._names[id(thing)]

    def contents_of(self, cell: CellType) -> str:
        """An expression for a closure's variable. Tracers can follow a closure, but not `cell_contents`."""
        if id(cell) not in self._readers:
            self._readers[id(cell)] = FunctionType((lambda: cell).__code__, globals(), "closed", None, (cell,))
        return f"{self.name_for(self._readers[id(cell)])}()"

    def assume(self, guards: Iterable[str], *rechecks: Instruction | None) -> None:
        """They are checked on entry, and again at each of these."""
        new = list(guards)
        self.guards += new
        for recheck in filter(None, rechecks):
            recheck.guards += new

    def guard_on(self, constant: Value) -> list[str]:
        """That it keeps its value."""
        return self._guards_on(constant.path, constant.value) if constant.path else []

    def _guards_on(self, path: str, value: Any) -> list[str]:
        # Like layers each make a partial of their own, and its keywords can be changed in place.
        if _is_partial_of_settings(value):
            parts = {f"{path}.keywords[{name!r}]": each for name, each in value.keywords.items()}
            return [
                f"type({path}) is {self.name_for(functools.partial)}",
                f"not {path}.args and len({path}.keywords) == {len(parts)}",
                *self._guards_on(f"{path}.func", value.func),
                *(guard for part, each in parts.items() for guard in self._guards_on(part, each)),
            ]
        return [f"{path} {self.comparison_for(value)} {self.name_for(value)}"]

    def comparison_for(self, value: Any) -> str:
        if isinstance(value, FunctionType | BuiltinFunctionType):
            return self._function_comparison
        return "is" if value is None or callable(value) else "=="


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _is_partial_of_settings(value: Any) -> bool:
    is_partial = type(value) is functools.partial and not value.args
    return is_partial and all(isinstance(each, int | float | str | None) for each in value.keywords.values())
