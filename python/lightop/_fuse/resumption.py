"""The stock code for the rest of a block, from any place in it.

Code that was not read, such as a hook, may change a layer in the middle of its call. So the guards of what follows are
checked again after such code, and if one fails the block ends in stock code.
"""

import ast
import copy
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from .liveness import Liveness, Statements
from .logits import OnlyReturned
from .program import Code, Instruction, Value, indented
from .scope import Scope


@dataclass
class Progress:
    """How far one list of statements has been lifted."""

    scope: Scope
    later: Statements = ()  # whatever may run after the list, in its function
    context: str = ""  # the manager that it runs under
    remaining: Statements = ()
    evaluated: dict[ast.AST, Value] = field(default_factory=dict)  # the parts of the first that have run


class Resumption:
    def __init__(self, stack: Sequence[Progress]) -> None:
        """Of the lists that are open in one block, from the outermost. Most are never written, so this only copies."""
        self._stack = [replace(each, evaluated=dict(each.evaluated)) for each in stack]
        self._variables = {each.scope: (dict(each.scope.values), set(each.scope.pending)) for each in stack}

    @functools.cached_property
    def _rests(self) -> list[tuple[Progress, Statements]]:
        """In the order in which they run."""
        rests: list[tuple[Progress, Statements]] = []
        for each in reversed(self._stack):
            rest = [statement for statement in each.remaining if not isinstance(statement, OnlyReturned)]
            if rest and each.evaluated:
                written = {id(node): ast.Constant(Code(value.code)) for node, value in each.evaluated.items()}
                rest[0] = copy.deepcopy(rest[0], written)
            rests.append((each, rest))
        return rests

    @functools.cached_property
    def _live(self) -> list[tuple[str, Value, bool]]:
        """Each variable that may be read, with its value and whether it has yet to be set to that."""
        live = []
        for scope, (values, pending) in self._variables.items():
            rest = [statement for each, statements in self._rests if each.scope is scope for statement in statements]
            rest += next(each.later for each in self._stack if each.scope is scope)
            literals = {name: each.value for name, each in values.items() if each.is_constant and not each.path}
            names = filter(Liveness(rest, literals).is_read, sorted(values))
            live += [(scope.variable(name), values[name], name in pending) for name in names]
        return live

    def _in_expressions(self) -> Iterator[Value]:
        """The outermost parts that have run."""
        for each in self._stack:
            waiting: list[ast.AST] = [*each.remaining[:1]] if each.evaluated else []
            while waiting:
                if (node := waiting.pop()) in each.evaluated:
                    yield each.evaluated[node]
                else:
                    waiting += ast.iter_child_nodes(node)

    def reads(self) -> list[Value]:
        return [*(value for _, value, is_pending in self._live if is_pending), *self._in_expressions()]

    def constants(self) -> list[Value]:
        """Those that were read before this place, and may be used after it."""
        values = dict.fromkeys([*(value for _, value, _ in self._live), *self._in_expressions()])
        return [value for value in values if value.is_constant and value.path not in ("", "self", value.code)]

    def lines(self) -> list[str]:
        lines: list[str] = []
        for each, rest in self._rests:
            lines += [line for statement in rest for line in each.scope.text(statement).splitlines()]
            lines = [f"with {each.context}:", *indented(lines)] if each.context and lines else lines
        settings = [f"{variable} = {value.code}" for variable, value, is_pending in self._live if is_pending]
        return [*settings, *lines] or ["pass"]


def note_reads(block: Sequence[Instruction]) -> None:
    """Makes each recheck a user of the values that its stock code alone would read, so that no step skips them.

    A value that later code reads too is at hand, or waits for a step and can still be made.
    """
    read_later: set[Value] = set()
    for instruction in reversed(block):
        if instruction.resumption is not None:
            instruction.reads = [value for value in instruction.resumption.reads() if value not in read_later]
            for value in instruction.reads:
                value.uses.append(instruction)
        if instruction.effect != "removable":
            read_later.update(instruction.reads)
