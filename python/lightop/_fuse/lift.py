"""Lifts a layer's forward to a program, with the bodies of its helpers and of its small parts in place of their calls.

Branches on the layer's own settings are taken now, under a guard. All else that is not understood stays as it is.
"""

import ast
import functools
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import FunctionType, ModuleType
from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.patterns import DROPS_LOGITS, Node, op

from . import readers, source, vocabulary
from .constants import descendants
from .functions import NoLayer
from .if_given import lifted_if_given
from .inlining import LARGEST_PART, InliningLifter
from .kit import RETURNS_TERMS, Kit
from .liveness import Liveness, Statements, bound_by, leaves_loop
from .logits import OnlyReturned, with_labels_first
from .program import Code, Program, Value
from .resumption import Progress
from .scope import Scope
from .source import names_in

_ARITHMETIC = frozenset({"add", "sub", "mul", "pow", "mean", "variance"})


def lift(
    kit: Kit, layer: Any, method: Any, training: bool | None, inlines: Callable[[Any], bool], absent: Sequence[str] = ()
) -> Program:
    """`inlines` says, by its key, whether a call may give way to its body. Raises `source.Unreadable`.

    For a function that is no method, the layer is a `NoLayer`.

    Calls that leave the `absent` arguments at their defaults get code of their own, without the branches for those.
    """
    lifter = _Lifter(kit, training, inlines, absent)
    try:
        return lifter.forward(layer, method)
    except source.Unreadable:
        if not hasattr(lifter, "scope") or not lifter.scope.calls:
            raise
    unreadable = lifter.scope.calls[-1].key
    return lift(kit, layer, method, training, lambda key: key != unreadable and inlines(key), absent)


def optional_branches(method: Any, in_loops: bool) -> list[str]:
    """The forward's arguments that are None or False by default, and that it or else its loops' bodies branch on."""
    function = source.decorators_of(method)[-1]
    body = source.tree_of(function).body
    if in_loops:
        body = [statement for loop in body if isinstance(loop, ast.For) for statement in loop.body]
    tests = [statement.test for statement in body if isinstance(statement, ast.If)]
    parameters = source.signature_of(function).parameters
    defaults = {name: parameters[name].default for name in sorted(names_in(*tests)) if name in parameters}
    return [name for name, default in defaults.items() if default is None or default is False]


class _Lifter(InliningLifter):
    def __init__(self, kit: Kit, training: bool | None, inlines: Callable[[Any], bool], absent: Sequence[str]) -> None:
        super().__init__(kit, training, inlines)
        self.absent, self.has_quantised_parts = absent, False

    def forward(self, layer: Any, method: Any) -> Program:
        if not isinstance(method, FunctionType):
            raise source.Unreadable("is no Python function")
        function, self.layer = source.decorators_of(method)[-1], layer
        tree = source.tree_of(function)
        is_method = not isinstance(layer, NoLayer)
        if is_method and not tree.args.posonlyargs + tree.args.args:
            raise source.Unreadable("does not name its layer")
        self.has_quantised_parts = is_method and bool(self.kit.code_dtypes_in(layer))
        self.program.parameters = _parameters(function, self.program)
        self.program.stand_in_for = functools.partial(self.kit.stand_in_for, layer)
        self.scope = scope = Scope(self.program, function, tree, (), "")
        self.progress.append(Progress(scope))
        self.stored_attributes |= source.stored_attributes(function.__code__)
        names = list(source.signature_of(function).parameters)
        own, *others = names if is_method else [self.program.name_for(layer), *names]
        scope.held.update(others)
        scope.values[own] = itself = Value("constant", value=layer, code=own, path="self")
        self.emit([f"_layer = {own}"], "pure")
        body = with_labels_first(tree) if DROPS_LOGITS in vars(layer) else tree.body
        if meaning := self.kit.meanings.get(id(function)):
            callee, x = self.literal(function), self.lift(ast.Name(others[0]))
            text = f"{callee.code}({', '.join([own, x.code, *others[1:]])})"
            result = self.layer_call(text, itself, meaning, [x, *(self.lift(ast.Name(name)) for name in others[1:])])
            self.emit([f"return {result.code}"], "opaque", [result])
        elif self.absent:
            self._with_and_without(body)
        else:
            self.statements(body, ())
        return self.program

    def _with_and_without(self, body: Statements) -> None:
        """The body twice: for calls that leave the `absent` arguments out, and for the others."""
        scope, lines = self.scope, list[Any]()
        values, held = scope.values, scope.held
        parameters = source.signature_of(scope.function).parameters
        condition = " and ".join(f"{name} is {parameters[name].default}" for name in self.absent)
        for opening, absent in ((f"if {condition}:", self.absent), ("else:", ())):
            self.block, scope.pending, scope.held = [], set(), set(held)
            self.last_recheck, self.may_have_changed = None, False
            scope.values = values | {name: self.literal(parameters[name].default) for name in absent}
            self.statements(body, ())
            lines += [opening, self.block]
        self.block = self.program.body
        self.emit(lines, "opaque")

    def lift(self, node: ast.expr) -> Value:
        value = super().lift(node)
        may_be_fused = self.has_quantised_parts and isinstance(node, ast.BinOp | ast.Call) and hasattr(node, "lineno")
        if may_be_fused and not value.uses and (caller := self.caller()):
            place = self.scope.function, caller.value, caller.path, node, self.scope.calls
            value.if_only_quantised = functools.cache(lambda: readers.if_only_quantised(self.kit, self.program, *place))
        return value

    # Statements

    def statements(self, body: Statements, later: Statements, context: str = "") -> None:
        """`later` is whatever may run afterwards in this function. They run under the manager `context`, if any."""
        self.progress.append(progress := Progress(self.scope, later, context))
        for index, node in enumerate(body):
            progress.remaining, progress.evaluated = body[index:], {}
            self.recheck_if_changed()
            method = getattr(self, f"_{type(node).__name__}", None)
            if method is None or method(node, (*body[index + 1 :], *later)) is NotImplemented:
                if leaves_loop(node):
                    self.store(self.scope.locals)
                self.emit(self.opaque(node).splitlines(), "opaque")
                self.scope.forget(bound_by(node))
        self.progress.pop()

    def _enter(self, *rest: ast.stmt) -> None:
        """Before the inside of the statement that is being lifted. `rest` is all that is left of it afterwards."""
        progress = self.progress[-1]
        progress.remaining, progress.evaluated = (*rest, *progress.remaining[1:]), {}

    def _Pass(self, node: ast.Pass, later: Statements) -> None:
        pass

    def _ImportFrom(self, node: ast.ImportFrom, later: Statements) -> Any:
        """Of what has been imported before, it only reads attributes."""
        module = sys.modules.get(node.module or "")
        if type(module) is not ModuleType or any(alias.name not in vars(module) for alias in node.names):
            return NotImplemented
        for alias in node.names:
            self.assign(alias.asname or alias.name, self.attribute(self.literal(module), alias.name))
        return None

    def _FunctionDef(self, node: ast.FunctionDef, later: Statements) -> Any:
        if (function := source.nested_function(self.scope.function, node)) is None:
            return NotImplemented
        self.assign(node.name, self.literal(function))
        return None

    def _OnlyReturned(self, node: OnlyReturned, later: Statements) -> None:
        for name in node.names:
            if name in self.scope.pending and not (value := self.scope.values[name]).is_constant:
                self.assign(name, self.compute(value.code, "pure", [value], op("only_returned", value)))

    def _Expr(self, node: ast.Expr, later: Statements) -> None:
        value = self.lift(node.value)
        receiver = getattr(getattr(node.value, "func", None), "value", None)
        overwritten = value.instruction and value.instruction.overwrites
        if isinstance(receiver, ast.Name) and overwritten and self.scope.values.get(receiver.id) is overwritten:
            self.assign(receiver.id, value)  # such a method returns its tensor

    def _Assign(self, node: ast.Assign | ast.AnnAssign, later: Statements) -> Any:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if node.value is None:
            return None
        sets_item = len(targets) == 1 and isinstance(targets[0], ast.Subscript)
        if sets_item and self._fills(targets[0], node.value):
            return None
        if sets_item and isinstance(node.value, ast.Call):
            value = self.lift(node.value)  # which Python works out before the target
            self.emit([f"{self.opaque(targets[0])} = {value.code}"], "opaque", [value])
            return None
        if not all(map(_is_of_names, targets)):
            return NotImplemented
        value = self.lift(node.value)
        for target in targets:
            self._bind(target, value)
        return None

    _AnnAssign = _Assign

    def _fills(self, target: Any, expression: ast.expr) -> bool:
        """Lifts `out[index] = expression`, if `out` is a tensor that was made empty for that."""
        name = getattr(target.value, "id", "")
        out = self.scope.values.get(name)
        is_named_in_it = name in names_in(expression, context=ast.Store)
        if out is None or out.op not in ("empty_like", "filled") or is_named_in_it:
            return False
        value, index = self.lift(expression), self.lift(target.slice)
        result = self.compute(
            out.code, "pure", [out, index, value], op("in_place", op("filled", out, index, value), out)
        )
        assert result.instruction is not None
        result.instruction.lines.append(f"{result.code}[{index.code}] = {value.code}")
        self.assign(name, result)
        return True

    def _bind(self, target: Any, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.assign(target.id, value)
            return
        items: Any = value.args
        is_fresh = value.op == "tuple" and value.instruction is not None and not value.uses
        if not is_fresh or len(items) != len(target.elts):
            places = [Node("constant", value=index) for index in range(len(target.elts))]
            items = [Value("piece", (value, place), code=self.program.temporary()) for place in places]
            unpacking = self.emit([f"[{', '.join(item.code for item in items)}] = {value.code}"], "pure", [value])
            unpacking.results += items
            for item in items:
                item.instruction = unpacking
        for name, item in zip(target.elts, items, strict=True):
            self._bind(name, item)

    def _AugAssign(self, node: ast.AugAssign, later: Statements) -> Any:
        if not isinstance(node.target, ast.Name):
            return NotImplemented
        left, right, meaning = self.lift(ast.Name(node.target.id)), self.lift(node.value), self.meaning_of(node.op)
        in_place = meaning and (lambda: vocabulary.in_place(meaning(left, right), left))
        value = self.described(left.code, [left, right], in_place, "opaque")
        assert value.instruction is not None
        value.instruction.lines.append(ast.unparse(ast.AugAssign(ast.Name(value.code), node.op, ast.Name(right.code))))
        self.assign(node.target.id, value)
        return None

    def _Return(self, node: ast.Return, later: Statements) -> None:
        value = self.lift(node.value or ast.Constant(None))
        if value.op == "tuple" and hasattr(self.scope.function, RETURNS_TERMS):
            value.op = "terms"
        self.emit([f"return {value.code}"], "opaque", [value])

    def _If(self, node: ast.If, later: Statements) -> None:
        condition = self.lift(node.test)
        if (truth := self.decided(condition)) is not None:
            self._enter()
            self.statements(node.body if truth else node.orelse, later)
        elif not node.orelse and len(node.body) == 1 and isinstance(node.body[0], ast.Raise):
            self._check(f"if {condition.code}:", condition, node.body[0])
        elif updated := lifted_if_given(self, node, condition):
            self.assign(*updated)
        elif not (condition.op == "is_eager" and _only_adds_a_context(node)) or (
            self._With(node.body[0], later, condition) is NotImplemented
        ):
            self._compound(node, f"if {condition.code}:", [condition], later)

    def _With(self, node: Any, later: Statements, condition: Value | None = None) -> Any:
        """Follows assignments that switch autocast off, or that do so under a condition."""
        manager = node.items[0].context_expr
        if len(node.items) > 1 or node.items[0].optional_vars or not isinstance(manager, ast.Call):
            return NotImplemented
        arguments = [*manager.args, *(keyword.value for keyword in manager.keywords)]
        if [ast.unparse(each) for each in arguments] != ["False"] or any(k.arg != "enable" for k in manager.keywords):
            return NotImplemented
        is_dotted_name = all(isinstance(each, ast.Name | ast.Attribute | ast.Load) for each in ast.walk(manager.func))
        if not is_dotted_name or not all(isinstance(statement, ast.Assign) for statement in node.body):
            return NotImplemented
        callee = self.lift(manager.func)
        if not callee.is_constant or not any(callee.value is each for each in self.kit.AUTOCASTS):
            return NotImplemented
        self.assume(self.program.guard_on(callee))
        context, start = f"{self.program.name_for(callee.value)}(False)", len(self.block)
        if condition is not None:
            context = f"({context} if {condition.code} else {self.program.name_for(nullcontext)}())"
        self._enter()
        self.statements(node.body, later, context)
        for instruction in self.block[start:]:
            only_names = instruction.effect == "pure" and not (instruction.reads and instruction.results)
            if only_names or instruction.effect in ("removable", "recheck"):
                continue
            instruction.contexts = (context, *instruction.contexts)
            for value in instruction.results:
                # Steps work out dtypes by the caller's autocast, which has no say in float32 arithmetic alone.
                if not _is_float32(value):
                    value.op = "unknown"
        return None

    def _Assert(self, node: ast.Assert, later: Statements) -> None:
        condition = self.lift(node.test)
        self._check(f"if not {condition.code}:", condition, ast.Assert(ast.Constant(False), node.msg))

    def _check(self, header: str, condition: Value, failure: ast.stmt) -> None:
        """The variables of its message are set only if it fails."""
        scope = self.scope
        values = {name: scope.values[name] for name in sorted(scope.pending & names_in(failure))}
        lines = [*(f"{scope.variable(name)} = {value.code}" for name, value in values.items()), scope.text(failure)]
        self.emit([header, *(f"    {line}" for line in lines)], "check", [condition, *values.values()])

    def _While(self, node: ast.While, later: Statements) -> None:
        self._compound(node, f"while {self.scope.text(node.test)}:", [], (node, *later))

    def _For(self, node: ast.For, later: Statements) -> None:
        over: Any = node.iter
        over_children = ast.unparse(over).endswith(f".{self.kit.CHILDREN}.values()")
        counted = self._counted_leaves(node)
        items = counted or self.lift(over.func.value.value if over_children else over)
        targets: Any = getattr(node.target, "elts", ()) if counted else [node.target]
        are_names = all(isinstance(each, ast.Name) for each in targets)
        if not leaves_loop(node) and are_names and self._is_unrolled(items.value, over_children):
            self._unroll(node, items, targets, later)
            return
        code = f"{items.code}.{self.kit.CHILDREN}.values()" if over_children else items.code
        code = f"{self.program.name_for(enumerate)}({code})" if counted else code
        self._compound(node, f"for {self.scope.text(node.target)} in {code}:", [items], (node, *later))

    def _unroll(self, node: ast.For, items: Value, targets: Sequence[ast.Name], later: Statements) -> None:
        """With two targets, the first counts."""
        table, is_counted = self.kit.CHILDREN, len(targets) > 1
        children = getattr(items.value, table)
        self.assume([f"tuple({items.path}.{table}) == {tuple(children)!r}"])
        layers, name_for = ast.Name("layers", ast.Load()), self.program.name_for
        every = ast.Call(ast.Attribute(ast.Attribute(layers, table), "values"), [], [])
        every = ast.Call(ast.Constant(Code(name_for(enumerate))), [every], []) if is_counted else every
        for index, (name, child) in enumerate(children.items()):
            bounds = ast.Constant(index + 1), ast.Constant(None)
            others = ast.Call(ast.Constant(Code(name_for(itertools.islice))), [every, *bounds], [])
            self._enter(ast.For(node.target, others, node.body, node.orelse))
            self.progress[-1].evaluated[layers] = items
            if is_counted:
                self.assign(targets[0].id, self.literal(index))
            self.assign(targets[-1].id, self.constant(f"{{0}}.{table}[{name!r}]", [items], child))
            self.statements(node.body, (node, *later))
        self._enter()
        self.statements(node.orelse, later)

    def _counted_leaves(self, node: ast.For) -> Value | None:
        """The layers of `for index, layer in enumerate(self.layers)`, if none has parts, as in a perceptron."""
        call: Any = node.iter
        if not re.fullmatch(r"enumerate\(\w+\.\w+\)", ast.unparse(call)) or len(getattr(node.target, "elts", ())) != 2:
            return None
        if self.lift(call.func).value is not enumerate or not self.lift(call.args[0].value).is_constant:
            return None
        layers = getattr(self.lift(call.args[0].value).value, self.kit.CHILDREN, {}).get(call.args[0].attr)
        if not isinstance(layers, self.kit.SEQUENCES) or any(map(self.kit.children, self.kit.children(layers))):
            return None
        return self.lift(call.args[0])

    def _is_unrolled(self, items: Any, over_children: bool) -> bool:
        kit = self.kit
        if not isinstance(items, kit.SEQUENCES):
            return False
        is_in_order = over_children or any(type(items).__iter__ is cls.__iter__ for cls in kit.SEQUENCES)  # type: ignore[attr-defined]
        names = getattr(items, kit.CHILDREN)
        has_small_part = any(descendants(kit, child, LARGEST_PART) <= LARGEST_PART for child in kit.children(items))
        return is_in_order and has_small_part and not any("{" in name or "}" in name for name in names)

    def _compound(self, node: Any, header: str, reads: list[Value], later: Statements) -> None:
        """A statement whose blocks only the call chooses between. Each is lifted by itself."""
        scope, outer = self.scope, self.block
        self.store(scope.locals if leaves_loop(node) else names_in(node) | bound_by(node))
        changed, (values, pending, held) = bound_by(node), (scope.values, scope.pending, scope.held)
        progress, recheck, is_loop = self.progress, self.last_recheck, not isinstance(node, ast.If)
        lines: list[Any] = []
        ran_unread_code, outcomes = is_loop, list[tuple[str, Value]]()
        for opening, body in ((header, node.body), ("else:", node.orelse)):
            if body or opening == header:
                self.block, scope.pending, scope.held = [], set(), held | changed
                scope.values = {
                    name: Value("constant", value=value.value, code=scope.variable(name), path=value.path)
                    for name, value in values.items()
                    if value.is_constant and name not in changed and name not in pending
                }
                self.progress, self.last_recheck, self.may_have_changed = [], recheck, is_loop
                self.statements(body, later)
                if not body or not isinstance(body[-1], ast.Return | ast.Raise):
                    self.store(filter(Liveness(later, {}).is_read, scope.pending))
                    outcomes += [(name, value) for name, value in scope.values.items() if name in changed]
                    ran_unread_code |= self.may_have_changed or self.last_recheck is not recheck
                lines += [opening, self.block]
        self.block, scope.values, scope.pending, scope.held = outer, values, pending, held
        self.progress, self.last_recheck, self.may_have_changed = progress, recheck, ran_unread_code
        self.emit(lines, "opaque", reads)
        scope.forget(changed)
        scope.hints.update(outcomes)


def _parameters(function: FunctionType, program: Program) -> str:
    signature = source.signature_of(function)
    return str(
        signature.replace(
            parameters=[
                each if each.default is each.empty else each.replace(default=Code(program.name_for(each.default)))
                for each in signature.parameters.values()
            ]
        )
    )


def _only_adds_a_context(node: ast.If) -> bool:
    """Whether its branches are the same statements, the first inside a `with`."""
    first, *others = node.body
    if others or not isinstance(first, ast.With):
        return False
    return list(map(ast.dump, first.body)) == list(map(ast.dump, node.orelse))


def _is_float32(node: Node) -> bool:
    if node.op == "cast":
        return node.args[1].op == "constant" and dtype_name(node.args[1].value) == "float32"
    tensors = [each for each in node.args if type(each.value) not in (int, float)]
    return node.op in _ARITHMETIC and bool(tensors) and all(map(_is_float32, tensors))


def _is_of_names(target: ast.expr) -> bool:
    is_sequence = isinstance(target, ast.Tuple | ast.List)
    return all(map(_is_of_names, target.elts)) if is_sequence else isinstance(target, ast.Name)  # type: ignore[attr-defined]
