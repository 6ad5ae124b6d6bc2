"""Follows an expression's result through the source, to see whether matmuls alone read it, or quantised layers alone.

Autocast would round it for each of the former, and each of the latter would quantise it, so the step that makes it may
as well. The walk goes into the layers and the methods that are given the value, and gives up at any use that it does
not know.
"""

import ast
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any

from lightop._core.quantized_rows import row_dtype_of

from . import source
from .callees import Callee, forward_of, method_of
from .interlude import MayChangeLayers, actions_in, guards_against
from .kit import Kit
from .layers import has_rules_class, original_class
from .program import Call, Program, QuantisedReaders

_DEEPEST_CALL = 4
_FACTS = frozenset({"shape", "ndim", "device", "size", "dim", "numel"})
_MOVES = frozenset({"view", "reshape", "transpose", "permute", "flatten", "unsqueeze", "squeeze", "contiguous"})


class _OtherUse(Exception):
    """Something else may read the value, or its dtype."""


def guards_if_only_multiplied(
    kit: Kit, program: Program, function: FunctionType, layer: Any, path: str, call: ast.Call
) -> list[str] | None:
    """For a call in a method of the layer at `path`. None unless matmuls alone read its result."""
    if not kit.MATMULS:
        return None
    reader = _Reader(kit, program, function, layer, path, [], call)
    try:
        reader.read(())
    except (_OtherUse, MayChangeLayers, source.Unreadable):
        return None
    return reader.guards if reader.products else None


def if_only_quantised(
    kit: Kit,
    program: Program,
    function: FunctionType,
    layer: Any,
    path: str,
    origin: ast.expr,
    calls: tuple[Call, ...],
) -> QuantisedReaders | None:
    """Likewise. None unless linear layers alone read the result, and all would quantise it alike."""
    if kit.may_have_tangents():  # which those layers pass on from float rows
        return None
    code_dtypes: set[str] = set()
    reader = _Reader(kit, program, function, layer, path, ["not _kit.may_have_tangents()"], origin, 0, code_dtypes)
    try:
        reader.read(())
    except (_OtherUse, MayChangeLayers, source.Unreadable):
        return None
    return QuantisedReaders(code_dtypes.pop(), reader.guards, calls) if len(code_dtypes) == 1 else None


class _Reader:
    def __init__(
        self,
        kit: Kit,
        program: Program,
        function: FunctionType,
        layer: Any,
        path: str,
        guards: list[str],
        origin: ast.expr | None = None,
        depth: int = 0,
        code_dtypes: set[str] | None = None,
    ) -> None:
        """With `code_dtypes` it allows quantised layers instead of matmuls, and adds to that what they take."""
        self._code_dtypes, self._allows_matmuls = code_dtypes, code_dtypes is None
        self._kit, self._program, self._function, self._layer, self._path = kit, program, function, layer, path
        self.guards, self._origin, self._depth, self.products = guards, origin, depth, 0
        self._own = function.__code__.co_varnames[0]
        self._holders: set[str] = set()  # the variables that may hold the value
        self._meanwhile: list[ast.AST] = []  # what may have run since it was made, and is not yet guarded against

    def read(self, parameters: Iterable[str]) -> None:
        self._holders = set(parameters)
        self._statements(source.tree_of(self._function).body)

    def _statements(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if isinstance(statement, ast.Assign) and all(isinstance(each, ast.Name) for each in statement.targets):
                names = source.names_in(*statement.targets)
                if self._gives_it(statement.value):
                    self._require(names.isdisjoint(self._function.__code__.co_cellvars))
                    self._holders |= names
                else:
                    self._holders -= names
            elif isinstance(statement, ast.Assign) and all(map(_is_tuple_of_names, statement.targets)):
                self._require(not self._gives_it(statement.value))
                self._holders -= source.names_in(*statement.targets)
            elif isinstance(statement, ast.If):
                self._require(not self._gives_it(statement.test))
                self._branches(statement.body, statement.orelse)
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return | ast.Assert | ast.Raise):
                self._require(not any([self._gives_it(each) for each in ast.iter_child_nodes(statement)]))
            else:  # a `with` may switch autocast off, and a loop comes back
                self._require(not self._mentions_it(statement))
                self._meanwhile += actions_in(statement)

    def _branches(self, *bodies: Sequence[ast.stmt]) -> None:
        before = self._holders, self._meanwhile
        holders: set[str] = set()
        meanwhile: list[ast.AST] = []
        for body in bodies:
            self._holders, self._meanwhile = set(before[0]), list(before[1])
            self._statements(body)
            if self._holders and not (body and isinstance(body[-1], ast.Raise | ast.Return)):
                holders |= self._holders
                meanwhile += self._meanwhile
        self._holders, self._meanwhile = holders, list(dict.fromkeys(meanwhile))

    def _mentions_it(self, node: ast.AST) -> bool:
        return bool(self._holders & source.names_in(node)) or any(map(self._is_origin, ast.walk(node)))

    def _is_origin(self, node: ast.AST) -> bool:
        return type(node) is type(self._origin) and _place(node) == _place(self._origin)

    def _gives_it(self, node: ast.AST) -> bool:
        """Whether an expression may be the value, or a view of it."""
        if not self._mentions_it(node):
            self._meanwhile += actions_in(node)
            return False
        if isinstance(node, ast.Name):
            return True
        if isinstance(node, ast.IfExp):
            self._require(not self._gives_it(node.test))
            return any([self._gives_it(node.body), self._gives_it(node.orelse)])
        if isinstance(node, ast.Call):
            return self._call(node)
        inner = any([self._gives_it(each) for each in ast.iter_child_nodes(node)])
        if self._is_origin(node):
            return self._begins(inner)
        if self._allows_matmuls and isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
            self.products += inner
            return False
        is_fact = isinstance(node, ast.Attribute) and node.attr in _FACTS
        is_identity = isinstance(node, ast.Compare) and all(isinstance(each, ast.Is | ast.IsNot) for each in node.ops)
        self._require(not inner or is_fact or is_identity)
        return False

    def _call(self, node: ast.Call) -> bool:
        given = [self._gives_it(each) for each in node.args]
        named = {each.arg: self._gives_it(each.value) for each in node.keywords}
        is_passed = any([*given, *named.values()])
        if self._is_origin(node):
            return self._begins(is_passed)
        if self._allows_matmuls and isinstance(node.func, ast.Attribute) and node.func.attr in _MOVES and not is_passed:
            return self._gives_it(node.func.value)
        self._require(not self._gives_it(node.func))
        if is_passed:
            self._require(not any(isinstance(each, ast.Starred) for each in node.args))
            self._follow(node, given, {name: is_it for name, is_it in named.items() if name or is_it})
        else:
            self._meanwhile.append(node)
        return False

    def _begins(self, is_made_from_itself: bool) -> bool:
        self._require(not is_made_from_itself)
        self._meanwhile = []
        return True

    def _follow(self, call: ast.Call, given: list[bool], named: dict[Any, bool]) -> None:
        first, *names = ast.unparse(call.func).split(".")
        self._require(all(map(str.isidentifier, (first, *names))))
        if first != self._own:
            self._require(first not in source.bound_names(source.tree_of(self._function)))
            target = self._function.__globals__.get(first)
            for name in names:
                target = getattr(target, name, None)
            self._require(self._allows_matmuls and any(target is each for each in self._kit.MATMULS))
            self.products += 1
            return

        kit, program = self._kit, self._program
        layer, path = self._layer, self._path
        while self._meanwhile:
            self.guards += guards_against(kit, program, Callee(self._function, layer, path, []), self._meanwhile.pop())
        for name in names:
            self._require(isinstance(layer, kit.Layer))
            layer, path = getattr(layer, name, ...), f"{path}.{name}"
        if layer is None:  # the code cannot get to this call
            self.guards.append(f"{path} is None")
            return
        is_part = isinstance(layer, kit.Layer)
        self._require(is_part or len(names) == 1)
        callee = forward_of(kit, program, layer, path) if is_part else method_of(program, self._layer, self._path, name)
        self._require(callee.method is not None)
        self.guards += callee.guards
        if is_part and self._code_dtypes is not None and (code_dtype := row_dtype_of(layer)):
            self._require(kit.is_own(callee.method))
            self.guards.append(f"{path}._row_dtype == {code_dtype!r}")
            self._code_dtypes.add(code_dtype)
        elif (
            is_part
            and self._allows_matmuls
            and original_class(layer) is kit.library.nn.Linear
            and kit.is_own(callee.method)
        ):
            self.products += 1
        else:
            self._enter(callee, given, named)
            self._meanwhile.append(call)

    def _enter(self, callee: Callee, given: list[bool], named: dict[Any, bool]) -> None:
        method, layer, path, _ = callee
        self._require(isinstance(method, FunctionType) and self._depth < _DEEPEST_CALL)
        self._require(self._allows_matmuls or not has_rules_class(layer))  # whose code is not that method's
        *decorators, function = source.decorators_of(method)
        self._require(all(map(_only_passes_on, decorators)))
        try:
            bound = source.signature_of(function).bind_partial(False, *given, **named).arguments
        except TypeError:
            raise _OtherUse from None
        holders = [name for name, is_it in bound.items() if is_it is True]
        is_named = len(holders) == sum([*given, *named.values()])  # and so not among *args or **options
        self._require(is_named and set(holders).isdisjoint(function.__code__.co_cellvars))
        inner = _Reader(
            self._kit, self._program, function, layer, path, self.guards, None, self._depth + 1, self._code_dtypes
        )
        inner.read(holders)
        self.products += inner.products

    def _require(self, condition: bool) -> None:
        if not condition:
            raise _OtherUse


def _is_tuple_of_names(target: ast.expr) -> bool:
    return isinstance(target, ast.Tuple) and all(isinstance(each, ast.Name) for each in target.elts)


def _place(node: Any) -> tuple[Any, ...]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _only_passes_on(decorator: FunctionType) -> bool:
    """It names no argument but the layer, and has nothing to do with precision."""
    code = decorator.__code__
    names = " ".join([*code.co_names, *code.co_freevars])
    return code.co_argcount + code.co_kwonlyargcount <= 1 and "cast" not in names and "dtype" not in names
