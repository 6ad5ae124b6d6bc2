"""Which variables the rest of a function may still read."""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from .source import defined_names, names_in

Statements = Sequence[ast.stmt]
Flags = frozenset[tuple[str, bool]]


class Liveness:
    def __init__(self, statements: Statements, literals: Mapping[str, Any]) -> None:
        """`literals` are the variables whose values are known before the statements. They decide some branches."""
        flags = {name: bool(value) for name, value in literals.items() if value is None or type(value) is bool}
        self._flags = frozenset(each for each in flags.items() if all(each[0] not in bound_by(s) for s in statements))
        self._statements = statements

    def is_read(self, name: str) -> bool:
        """Whether they may read the value that it has before them."""
        return bool(self._first_use(name, self._statements, False))

    def _first_use(self, name: str, statements: Statements, is_whole_loop: bool) -> bool | None:
        """True for a read, False if they always set it first or return, and None if that is up to what follows.

        In a loop that began before them, a `break` or a `continue` may lead to any read.
        """
        flags = self._flags
        for statement in statements:
            if isinstance(statement, ast.If):
                uses = {self._first_use(name, side, is_whole_loop) for side in _sides(statement, flags)}
                if name in _names(statement.test, flags) or True in uses:
                    return True
                if uses == {False}:
                    return False
            elif isinstance(statement, ast.For) and name not in _names(statement.iter, flags):
                in_body = name not in bound_by(statement.target) and self._first_use(name, statement.body, True)
                if in_body or self._first_use(name, statement.orelse, is_whole_loop):
                    return True
            elif isinstance(statement, ast.Assign) and name not in _names(statement, flags, ast.Load):
                if any(name in bound_by(target) for target in statement.targets):
                    return False
            elif name in _names(statement, flags) or (not is_whole_loop and leaves_loop(statement)):
                return True
            elif isinstance(statement, ast.Return):
                return False
        return None


def _sides(branch: Any, flags: Flags) -> list[Any]:
    """Those that may run."""
    name = getattr(branch.test, "id", "")
    return [side for side, truth in ((branch.body, True), (branch.orelse, False)) if (name, not truth) not in flags]


@functools.lru_cache(maxsize=65536)
def _names(node: ast.AST, flags: Flags, context: type = ast.expr_context) -> frozenset[str]:
    if isinstance(node, ast.Name):
        return frozenset([node.id] if isinstance(node.ctx, context) else [])
    parts = [node.test, *_sides(node, flags)] if isinstance(node, ast.IfExp) else ast.iter_child_nodes(node)
    return frozenset().union(*(_names(part, flags, context) for part in parts))


@functools.lru_cache(maxsize=16384)
def bound_by(node: ast.AST) -> frozenset[str]:
    return frozenset(names_in(node, context=ast.Store | ast.Del) | defined_names(ast.walk(node)))


@functools.lru_cache(maxsize=16384)
def leaves_loop(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node))
