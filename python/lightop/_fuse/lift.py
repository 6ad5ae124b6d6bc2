"""Lifts a layer's forward to a program, with the bodies of its helpers and of its small parts in place of their calls.

Branches on the layer's own settings are taken now, under a guard. All else that is not understood stays as it is.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import FunctionType, MethodType, ModuleType
from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.patterns import DROPS_LOGITS, Node, op

from . import readers, source, vocabulary
from .constants import descendants
from .expressions import ExpressionLifter
from .functions import NoLayer
from .if_given import lifted_if_given
from .kit import METHODS, RETURNS_TERMS, STOCK_CLASS, Kit, stock_class
from .logits import OnlyReturned, with_labels_first
from .program import Call, Program, Value
from .rules import RULE
from .scope import Scope
from .source import RESULT, names_in

# A part with more layers than this is fused by itself, so that one hook undoes little.
_LARGEST_PART = 12
_DEEPEST_CALL = 8
_ARITHMETIC = frozenset({"add", "sub", "mul", "pow", "mean", "variance"})
Statements = Sequence[ast.stmt]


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


class _Lifter(ExpressionLifter):
    def __init__(self, kit: Kit, training: bool | None, inlines: Callable[[Any], bool], absent: Sequence[str]) -> None:
        super().__init__(kit, training)
        self.inlines, self.absent, self.scopes = inlines, absent, 0
        self.has_quantised_parts = False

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
            scope.values = values | {name: self.literal(parameters[name].default) for name in absent}
            self.statements(body, ())
            lines += [opening, self.block]
        self.block = self.program.body
        self.emit(lines, "opaque")

    def lift(self, node: ast.expr) -> Value:
        value = super().lift(node)
        may_be_fused = self.has_quantised_parts and isinstance(node, ast.BinOp | ast.Call) and hasattr(node, "lineno")
        if may_be_fused and not value.uses and (caller := self._caller()):
            place = self.scope.function, caller.value, caller.path, node, self.scope.calls
            value.if_only_quantised = functools.cache(lambda: readers.if_only_quantised(self.kit, self.program, *place))
        return value

    # Statements

    def statements(self, body: Statements, later: Statements) -> None:
        """`later` is whatever may run afterwards in this function."""
        for index, node in enumerate(body):
            method = getattr(self, f"_{type(node).__name__}", None)
            if method is None or method(node, (*body[index + 1 :], *later)) is NotImplemented:
                if any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node)):
                    self.store(self.scope.locals)
                self.emit(self.opaque(node).splitlines(), "opaque")
                self.scope.forget(_bound_by(node))

    def assign(self, name: str, value: Value) -> None:
        scope = self.scope
        if name in scope.held and name not in scope.captured:  # as the stock code frees its old value here
            self.emit([f"{scope.variable(name)} = None"], "pure")
            scope.held.remove(name)
        scope.values[name] = value
        scope.pending.add(name)
        self.store(scope.captured & {name})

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
        if len(targets) == 1 and isinstance(targets[0], ast.Subscript) and isinstance(node.value, ast.Call):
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
        self.program.guards += self.program.guard_on(callee)
        context, start = f"{self.program.name_for(callee.value)}(False)", len(self.block)
        if condition is not None:
            context = f"({context} if {condition.code} else {self.program.name_for(nullcontext)}())"
        self.statements(node.body, later)
        for instruction in self.block[start:]:
            only_names = instruction.effect == "pure" and not (instruction.reads and instruction.results)
            if only_names or instruction.effect == "removable":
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
        leaves_early = any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node))
        targets: Any = getattr(node.target, "elts", ()) if counted else [node.target]
        are_names = all(isinstance(each, ast.Name) for each in targets)
        if not leaves_early and are_names and self._is_unrolled(items.value, over_children):
            children = getattr(items.value, self.kit.CHILDREN)
            self.program.guards.append(f"tuple({items.path}.{self.kit.CHILDREN}) == {tuple(children)!r}")
            for index, (name, child) in enumerate(children.items()):
                place = f"{{0}}.{self.kit.CHILDREN}[{name!r}]"
                if counted:
                    self.assign(targets[0].id, self.literal(index))
                self.assign(targets[-1].id, self.constant(place, [items], child))
                self.statements(node.body, (node, *later))
            self.statements(node.orelse, later)
            return
        code = f"{items.code}.{self.kit.CHILDREN}.values()" if over_children else items.code
        code = f"{self.program.name_for(enumerate)}({code})" if counted else code
        self._compound(node, f"for {self.scope.text(node.target)} in {code}:", [items], (node, *later))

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
        has_small_part = any(descendants(kit, child, _LARGEST_PART) <= _LARGEST_PART for child in kit.children(items))
        return is_in_order and has_small_part and not any("{" in name or "}" in name for name in names)

    def _compound(self, node: Any, header: str, reads: list[Value], later: Statements) -> None:
        """A statement whose blocks only the call chooses between. Each is lifted by itself."""
        scope, outer = self.scope, self.block
        leaves_early = any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(node))
        self.store(scope.locals if leaves_early else names_in(node) | _bound_by(node))
        changed, (values, pending, held) = _bound_by(node), (scope.values, scope.pending, scope.held)
        lines: list[Any] = []
        for opening, body in ((header, node.body), ("else:", node.orelse)):
            if body or opening == header:
                self.block, scope.pending, scope.held = [], set(), held | changed
                scope.values = {
                    name: Value("constant", value=value.value, code=scope.variable(name), path=value.path)
                    for name, value in values.items()
                    if value.is_constant and name not in changed and name not in pending
                }
                self.statements(body, later)
                if not body or not isinstance(body[-1], ast.Return | ast.Raise):
                    self.store([name for name in scope.pending if _is_read(name, later)])
                lines += [opening, self.block]
        self.block, scope.values, scope.pending, scope.held = outer, values, pending, held
        self.emit(lines, "opaque", reads)
        scope.forget(changed)

    # Calls

    def inline(
        self, site: ast.Call, callee: Value, owner: Value | None, arguments: list[Value], options: dict[str, Value]
    ) -> Value | None:
        key = self.scope.key_for(site)
        if len(key) > _DEEPEST_CALL or not self.inlines(key) or not (found := self._resolve(callee, owner)):
            return None
        function, receiver, guards = found
        is_part = isinstance(callee.value, self.kit.Layer) and bool(receiver)
        call = Call(key, callee.value if is_part else None, callee.path)
        if call.layer is not None and (meaning := self.kit.meanings.get(id(function))) and not options:
            self.program.guards += guards
            self.scope.calls += (call,)
            text = f"{callee.code}({', '.join(argument.code for argument in arguments)})"
            result = self.layer_call(text, callee, meaning, arguments)
            self.scope.calls = self.scope.calls[:-1]
            return result
        body = source.inlined_body(function)
        bound = self._bound(function, [*receiver, *arguments], options) if body is not None else None
        if body is None or bound is None:
            return None
        self.program.guards += guards
        self.stored_attributes |= source.stored_attributes(function.__code__)
        self.scopes += 1
        outer = self.scope
        self.scope = scope = Scope(
            self.program, function, source.tree_of(function), (*outer.calls, call), str(self.scopes)
        )
        for name, value in {**bound, RESULT: self.literal(None)}.items():
            self.assign(name, value)
        self.statements(body, [ast.Return(ast.Name(RESULT, ast.Load()))])
        result = self.lift(ast.Name(RESULT))
        if not result.is_constant and (result.instruction is None or call not in result.instruction.calls):
            result = self.compute(result.code, "pure", [result], op("same", result))  # so that a match passes through
        if scope.held:
            self.emit([" = ".join([*map(scope.variable, sorted(scope.held)), "None"])], "pure")
        self.scope = outer
        if is_part and result.instruction and call in result.instruction.calls:
            result.if_only_multiplied = self._search_of_readers(site, result)
        return result

    def _search_of_readers(self, site: ast.Call, result: Value) -> Callable[[], list[str] | None]:
        function, caller = self.scope.function, self._caller()
        if result.uses or caller is None:
            return lambda: None
        search = readers.guards_if_only_multiplied
        return functools.cache(lambda: search(self.kit, self.program, function, caller.value, caller.path, site))

    def _caller(self) -> Value | None:
        """The layer whose method is being read."""
        first = self.scope.values.get(next(iter(self.scope.function.__code__.co_varnames), ""))
        return first if first is not None and first.path and isinstance(first.value, self.kit.Layer) else None

    def layer_call(self, text: str, layer: Value, meaning: Any, arguments: list[Value]) -> Value:
        """For a layer that the kit describes as a whole. Its meaning gets a function that reads an attribute."""
        reads = [layer, *arguments]

        def read(name: str) -> Value:
            reads.append(layer if name == "self" else self.attribute(layer, name))
            return reads[-1]

        return self.described(text, reads, lambda: meaning(read, *arguments), "call")

    def _resolve(self, callee: Value, owner: Value | None) -> tuple[FunctionType, list[Value], list[str]] | None:
        """The Python function that a call runs, its receiver if it has one, and the guards that keep it so."""
        kit, name_for, target = self.kit, self.program.name_for, callee.value
        function: Any = None
        if owner is not None and isinstance(owner.value, super):
            cls, receiver = owner.args
            assert isinstance(receiver, Value)
            order = type(receiver.value).__mro__
            base = next((each for each in order[order.index(cls.value) + 1 :] if target in vars(each)), object)
            function = vars(base).get(target)
            found = [receiver], [f"{name_for(base)}.{target} is {name_for(function)}"]
        elif not callee.is_constant:
            return None
        elif isinstance(target, kit.Layer) and (behind := kit.function_behind(target)):
            function, path = behind[0], callee.path or callee.code
            found = [], [f"{path} is {name_for(target)}", f"{name_for(behind[1])}({path}, self)"]
            if not behind[1](target, self.layer):
                return None
        elif isinstance(target, kit.Layer):
            stock: Any = stock_class(type(target))
            is_small = descendants(kit, target, _LARGEST_PART) <= _LARGEST_PART
            if hasattr(stock, RULE):  # its forward only looks like the stock one
                return None
            if not is_small or stock.__call__ is not kit.Layer.__call__ or not kit.is_plain(target, stock):
                return None
            function, path = stock.forward, callee.path or callee.code
            plain = f"_kit.is_plain({path}, {name_for(stock)})"
            found = [callee], [plain, f"{name_for(stock)}.forward is {name_for(function)}"]
        elif isinstance(target, MethodType):
            name = target.__name__
            if owner is None or target.__self__ is not owner.value or not isinstance(owner.value, kit.Layer):
                return None
            function, member = target.__func__, callee.code.rpartition(".")[2]
            if hasattr(kit.Layer, name):
                return None
            if member in vars(owner.value):
                same = f"{callee.path}.__func__ is {name_for(function)}", f"{callee.path}.__self__ is {owner.path}"
            else:
                # The layer's fused class may have a stand-in for the method, now or later.
                kind, stand_ins = f"type({owner.path})", getattr(type(owner.value), METHODS, {})
                if member in stand_ins and function is stand_ins[member].stand_in:
                    function = inspect.getattr_static(stock_class(type(owner.value)), member, None)
                is_it = f"{member} is {name_for(function)}"
                stands_in = f"{kind}.{member} is {kind}.{METHODS}[{member!r}].stand_in and {kind}.{STOCK_CLASS}.{is_it}"
                same = f"{member!r} not in {owner.path}.__dict__", f"({kind}.{is_it} or ({stands_in}))"
            found = [owner], list(same)
        elif id(target) in kit.expansions and not self._is_in_expansion():
            return kit.expansions[id(target)], [], self.program.guard_on(callee)
        elif isinstance(target, FunctionType) and (target.__name__ == "forward" or not kit.is_own(target)):
            function, found = target, ([], self.program.guard_on(callee))
        if not isinstance(function, FunctionType):
            return None
        library = function.__globals__.get("__name__", "").partition(".")[0]
        return None if library == "lightop" or library in sys.stdlib_module_names else (function, *found)

    def _is_in_expansion(self) -> bool:
        return self.scope.function in self.kit.expansions.values()

    def _bound(
        self, function: FunctionType, arguments: list[Value], options: dict[str, Value]
    ) -> dict[str, Value] | None:
        signature = source.signature_of(function)
        try:
            bound = dict(signature.bind(*arguments, **options).arguments)
        except TypeError:
            return None
        if not all(isinstance(value, Value) for value in bound.values()):
            return None
        for name, parameter in signature.parameters.items():
            if name in bound:
                continue
            if parameter.kind is parameter.VAR_KEYWORD or isinstance(parameter.default, list | dict | set):
                text = "{}" if parameter.kind is parameter.VAR_KEYWORD else self.program.name_for(parameter.default)
                bound[name] = self.compute(text, "removable")
            else:
                bound[name] = self.literal(() if parameter.kind is parameter.VAR_POSITIONAL else parameter.default)
        return bound


def _parameters(function: FunctionType, program: Program) -> str:
    signature = source.signature_of(function)
    return str(
        signature.replace(
            parameters=[
                each if each.default is each.empty else each.replace(default=_Code(program.name_for(each.default)))
                for each in signature.parameters.values()
            ]
        )
    )


class _Code(str):
    __repr__ = str.__str__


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


def _bound_by(node: ast.AST) -> set[str]:
    return names_in(node, context=ast.Store | ast.Del) | source.defined_names(ast.walk(node))


def _is_read(name: str, later: Statements) -> bool:
    for statement in later:
        is_assignment = isinstance(statement, ast.Assign)
        if name in (names_in(statement, context=ast.Load) if is_assignment else names_in(statement)):
            return True
        if is_assignment and any(getattr(target, "id", None) == name for target in statement.targets):  # type: ignore[attr-defined]
            return False
    return False
