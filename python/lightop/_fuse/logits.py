"""Rearranges a forward for `keep_logits=False`, so that one match can reach from the head to the loss.

A model makes its logits, takes their loss in a branch on its labels, and returns both. Here the branch moves to the
top, which leaves one run of instructions. And reads that only return a value are marked, since those can take None.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from lightop._core.patterns import DROPS_LOGITS

from . import source
from .kit import stock_class
from .liveness import Statements
from .source import names_in

_LOSS = re.compile(r"loss|cross_?entropy|criterion", re.IGNORECASE)


class OnlyReturned(ast.stmt):
    """From here on, these variables are only put into the function's result."""

    names: list[str]


def set_dropping(layer: Any, drops: bool) -> None:
    """Marks a layer whose forward may take a loss."""
    vars(layer).pop(DROPS_LOGITS, None)
    stock: Any = stock_class(type(layer))
    if drops and isinstance(stock.forward, FunctionType):
        code = source.decorators_of(stock.forward)[-1].__code__
        if any(map(_LOSS.search, (*code.co_names, *code.co_varnames))):
            vars(layer)[DROPS_LOGITS] = True


def with_labels_first(tree: ast.FunctionDef) -> list[ast.stmt]:
    parameters = {each.arg for each in (*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs)}
    for index, branch in enumerate(tree.body):
        before, after = tree.body[:index], tree.body[index + 1 :]
        if not isinstance(branch, ast.If) or (labels := _compared_with_none(branch.test)) not in parameters:
            continue
        is_steady = labels not in names_in(*before, context=ast.Store | ast.Del)
        if is_steady and any(_LOSS.search(ast.unparse(each)) for each in (*branch.body, *branch.orelse)):
            sides = [_marked(_until_return([*before, *side, *after])) for side in (branch.body, branch.orelse)]
            return [ast.If(branch.test, *sides)]
    return _marked(tree.body)


def _compared_with_none(test: ast.expr) -> str | None:
    found = re.fullmatch(r"(\w+) is (?:not )?None", ast.unparse(test))
    return found and found[1]


def _until_return(body: Statements) -> Statements:
    return body[: next((index + 1 for index, each in enumerate(body) if isinstance(each, ast.Return)), None)]


def _marked(body: Statements) -> list[ast.stmt]:
    marked: list[ast.stmt] = []
    for index, statement in enumerate(body):
        mark = OnlyReturned()
        mark.names = [n for n in sorted(names_in(statement, context=ast.Load)) if _is_only_returned(n, body[index:])]
        marked += [mark, statement] if mark.names else [statement]
    return marked


def _is_only_returned(name: str, body: Statements, packing: frozenset[str] = frozenset()) -> bool:
    """`packing` has the variables that are put into this one."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    passed: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Return) and node.value:
            passed.update(_members(node.value, is_container=bool(packing)))
        elif isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
            members, target = list(_members(node.value, is_container=bool(packing))), node.targets[0].id
            holds_it = any(each.id == name for each in members) and not isinstance(node.value, ast.Name)
            if holds_it and (target in {name, *packing} or _is_only_returned(target, body, packing | {name})):
                passed.update(members if target != name or packing else ())
    reads = [n for n in nodes if isinstance(n, ast.Name) and n.id == name and not isinstance(n.ctx, ast.Store)]
    changed = [n for n in nodes if isinstance(n, ast.AugAssign) and getattr(n.target, "id", None) == name]
    return not changed and all(read in passed for read in reads)


def _members(node: ast.expr, is_container: bool) -> Iterator[ast.Name]:
    """The variables that the expression only puts into a container. One that is a container may be added to another."""
    items: Sequence[ast.expr] = ()
    if isinstance(node, ast.Name):
        yield node
    elif isinstance(node, ast.Tuple | ast.List):
        items = node.elts
    elif isinstance(node, ast.Dict):
        items = node.values
    elif isinstance(node, ast.IfExp):
        items = node.body, node.orelse
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        items = [each for each in (node.left, node.right) if is_container or not isinstance(each, ast.Name)]
    elif isinstance(node, ast.Call) and re.search(r"Output|^dict$", ast.unparse(node.func)):
        items = [*node.args, *(keyword.value for keyword in node.keywords)]
    for item in items:
        yield from _members(item, is_container)
