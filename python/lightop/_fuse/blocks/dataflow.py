"""Finds the fusable runs in a method's syntax tree, and puts calls of `FusedSteps` in their place.

A run counts only if no other code can read its intermediate values: they are nested in one expression, or each is
assigned to a variable that the next statement overwrites.
"""

import ast
import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

from .steps import PAIRS, ROW_NORMS

_NORM_SUM = "batch norm + residual + activation"
_LONGEST_RUN = 4  # statements: convolution, norm, sum, activation


class Fusion(NamedTuple):
    name: str
    parts: tuple[str, ...]  # the callees that it bypasses, as written


class _Call(NamedTuple):
    kind: str | None
    callee: ast.expr
    argument: ast.expr


class _InPlace(ast.Add):
    """The operator of a sum that was written `+=`."""


_NO_CALL = _Call(None, ast.Constant(None), ast.Constant(None))


class Rewriter(ast.NodeTransformer):
    """`kinds` gives the kind of each known callee, from its spelling, such as "self.bn1"."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        self.fusions: list[Fusion] = []

    def rewrite(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        done: list[ast.stmt] = []
        for statement in self._with_norms_sunk(statements):
            if isinstance(statement, (ast.If, ast.For, ast.While)):
                statement.body, statement.orelse = self.rewrite(statement.body), self.rewrite(statement.orelse)
            done.append(statement)
            self._merge_run(done)
        return [self.visit(s) if isinstance(s, (ast.Assign, ast.Return)) else s for s in done]

    def visit(self, node: ast.AST) -> Any:
        if found := self._match(node):
            fusion, node = found
            self.fusions.append(fusion)
        return self.generic_visit(node)

    def _merge_run(self, statements: list[ast.stmt]) -> None:
        """Makes the last statements one, if they are a run."""
        last = statements[-1]
        if not isinstance(last, (ast.Assign, ast.Return)) or not isinstance(last.value, ast.Call):
            return
        if self._match(last.value):
            return
        value: ast.expr | None = last.value
        adds_in_place = False
        for count in range(2, min(_LONGEST_RUN, len(statements)) + 1):
            name, earlier = _assignment(statements[-count])
            if value is None or earlier is None or not (isinstance(last, ast.Return) or name == _assignment(last)[0]):
                return
            value = self._substituted(value, name, earlier)
            # `+=` may change a tensor that has other names, unless a norm has just made it.
            adds_in_place = adds_in_place or isinstance(statements[-count], ast.AugAssign)
            if value is not None and (found := self._match(value)):
                if adds_in_place and not (found[0].name == _NORM_SUM and found[1].keywords[0].arg == "x"):
                    return
                last.value = value
                del statements[-count:-1]
                return

    def _substituted(self, node: ast.expr, name: str, value: ast.expr) -> ast.expr | None:
        """With `value` in place of the variable, if that is read once, and before anything is computed."""
        if isinstance(node, ast.Name):
            return value if node.id == name else None
        node = copy.copy(node)
        if isinstance(node, ast.Call) and (call := self._call(node)).kind:
            inner = self._substituted(call.argument, name, value)
            node.args = [inner] if inner else []
            return node if inner else None
        if _is_sum(node):
            is_right = isinstance(node.left, ast.Name) and node.left.id != name
            side, other = ("right", node.left) if is_right else ("left", node.right)
            inner = None if _mentions(other, name) else self._substituted(getattr(node, side), name, value)
            setattr(node, side, inner)
            return node if inner else None
        return None

    def _with_norms_sunk(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Moves a batch norm past the statement that makes the shortcut, to stand beside their sum."""
        result = list(statements)
        for index in range(len(result) - 3, 0, -1):
            (source, made), (name, value), (target, total) = (_assignment(result[index + i]) for i in (-1, 0, 2))
            norm, shortcut = self._call(value), result[index + 1]
            reads_fresh = source == name and _is_name(norm.argument, name) and self._is_fresh(made)
            is_summed = norm.kind == "batch_norm" and target == name and _is_sum(total)
            if reads_fresh and is_summed and _only_assigns(shortcut) and not _mentions(shortcut, name):
                result[index], result[index + 1] = shortcut, result[index]
        return result

    def _match(self, node: ast.AST) -> tuple[Fusion, ast.Call] | None:
        outer = self._call(node)
        inner = self._call(outer.argument)
        if name := PAIRS.get((inner.kind, outer.kind)):
            return _step(name, "pair", [inner, outer], {"x": inner.argument})
        if ("batch_norm", outer.kind) in PAIRS and (found := self._addend(outer.argument, "batch_norm")):
            in_place = _is_sum(outer.argument) and isinstance(outer.argument.op, _InPlace)
            flag = {"in_place": ast.Constant(True)} if in_place else {}
            return _step(_NORM_SUM, "norm_add_act", [found[0], outer], {**found[1], **flag})
        if outer.kind in ROW_NORMS and (found := self._addend(outer.argument, "dropout")):
            return _step("dropout + residual + norm", "add_norm", [outer, found[0]], found[1])
        if found := self._addend(node, "dropout"):
            return _step("dropout + residual", "add", [found[0]], found[1])
        return None

    def _addend(self, node: ast.AST, kind: str) -> tuple[_Call, dict[str, ast.expr]] | None:
        """The call of that kind in a sum, and the step's tensors in the order in which they are computed."""
        if not _is_sum(node):
            return None
        left, right = self._call(node.left), self._call(node.right)
        # The left call comes to run after the right operand, which so must have no way to change its input.
        if left.kind == kind and (isinstance(node.right, ast.Name) or self._is_fresh(left.argument)):
            return left, {"x": left.argument, "residual": node.right}
        return (right, {"residual": node.left, "x": right.argument}) if right.kind == kind else None

    def _is_fresh(self, node: ast.expr | None) -> bool:
        return self._call(node).kind in ("conv", "linear")

    def _call(self, node: ast.AST | None) -> _Call:
        match node:
            case ast.Call(func=callee, args=[argument], keywords=[]) if not isinstance(argument, ast.Starred):
                return _Call(self.kinds.get(ast.unparse(callee)), callee, argument)
        return _NO_CALL


def _step(name: str, method: str, calls: list[_Call], options: dict[str, ast.expr]) -> tuple[Fusion, ast.Call]:
    callee = ast.Attribute(ast.Name("self", ast.Load()), f"_lightop_{method}", ast.Load())
    keywords = [ast.keyword(keyword, value) for keyword, value in options.items()]
    fusion = Fusion(name, tuple(ast.unparse(call.callee) for call in calls))
    return fusion, ast.Call(callee, [call.callee for call in calls], keywords)


def _assignment(statement: ast.stmt) -> tuple[str, ast.expr | None]:
    """The variable that it sets, and to what."""
    match statement:
        case ast.Assign(targets=[ast.Name(name)], value=value):
            return name, value
        case ast.AugAssign(target=ast.Name(name), op=ast.Add(), value=value):
            return name, ast.BinOp(ast.Name(name, ast.Load()), _InPlace(), value)
    return "", None


def _only_assigns(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_assigns, statement.body + statement.orelse))
    return isinstance(statement, ast.Assign) and all(isinstance(target, ast.Name) for target in statement.targets)


def _is_sum(node: ast.AST | None) -> TypeGuard[ast.BinOp]:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _mentions(node: ast.AST, name: str) -> bool:
    return any(_is_name(inner, name) for inner in ast.walk(node))
