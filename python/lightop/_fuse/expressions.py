"""Lifts expressions: one instruction for each operator and call, in Python's order of evaluation."""

import ast
import functools
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from lightop._core.patterns import Node, op

from . import vocabulary
from .constants import MISSING, PURE_FUNCTIONS, attribute_of, is_changing, is_data, steady_global
from .kit import Kit
from .program import Effect, Instruction, Program, Unknown, Value
from .resumption import Progress, Resumption
from .scope import Scope
from .source import Unreadable, defined_names, names_in
from .unread import is_harmless_function, is_harmless_method, may_change_layers

_MEANINGS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_MEANINGS |= {ast.FloorDiv: "//"}
_FIRST, _SECOND = ast.Name("{0}"), ast.Name("{1}")  # the holes of a template
_OF_EXTENTS = frozenset({"shape", "ndim", "tuple", "concatenate", "slice"})


class ExpressionLifter:
    scope: Scope

    def __init__(self, kit: Kit, training: bool | None) -> None:
        """With `training`, the code is read as it would run in that mode."""
        self.kit, self.training, self.program = kit, training, Program(kit.FUNCTION_COMPARISON)
        self.block = self.program.body
        self.stored_attributes: set[str] = set()
        self.progress: list[Progress] = []  # of each list of statements that is open in the block
        self.last_recheck: Instruction | None = None
        self.may_have_changed = False  # since then

    def inline(
        self, site: ast.Call, callee: Value, owner: Value | None, arguments: list[Value], options: dict[str, Value]
    ) -> Value | None:
        raise NotImplementedError

    # Instructions

    def emit(self, lines: Sequence[Any], effect: Effect, reads: Iterable[Value] = ()) -> Instruction:
        instruction = Instruction(list(lines), effect, list(reads), self.scope.calls, recheck=self.last_recheck)
        for value in instruction.reads:
            value.uses.append(instruction)
        self.block.append(instruction)
        return instruction

    def assume(self, guards: Iterable[str]) -> None:
        self.program.assume(guards, self.last_recheck)

    def recheck_if_changed(self) -> None:
        if self.may_have_changed:
            self.last_recheck, self.may_have_changed = self.emit([], "recheck"), False
            self.last_recheck.resumption = Resumption(self.progress)

    def compute(self, text: str, effect: Effect, reads: Iterable[Value] = (), meaning: Node | None = None) -> Value:
        value = Value("unknown", code=self.program.temporary())
        value.instruction = instruction = self.emit([f"{value.code} = {text}"], effect, reads)
        instruction.results.append(value)
        if meaning is not None and meaning.op == "in_place":
            meaning, target = meaning.args
            instruction.overwrites = target if isinstance(target, Value) else None
        if meaning is not None and meaning.op == "stateful":
            meaning, instruction.effect = meaning.args[0], "stateful"
        if meaning is not None:
            value.op, value.args, value.value = meaning.op, meaning.args, meaning.value
        return value

    def described(
        self, text: str, reads: Sequence[Value], meaning: Callable[[], Node] | None, otherwise: Effect
    ) -> Value:
        assumed: list[Value] = []
        vocabulary.assumptions.set(assumed)
        try:
            node = meaning() if meaning else None
        except (Unknown, TypeError):
            node = None
        if node is None:
            return self.compute(text, otherwise, reads)
        is_of_extents = node.op in _OF_EXTENTS or (node.args and all(map(_is_of_extents, node.args)))
        value = self.compute(text, "removable" if is_of_extents else "pure", reads, node)
        assert value.instruction is not None
        value.instruction.guards += [guard for constant in assumed for guard in self.program.guard_on(constant)]
        return value

    def literal(self, thing: Any) -> Value:
        return Value("constant", value=thing, code=self.program.name_for(thing))

    def constant(self, template: str, operands: Sequence[Value], thing: Any) -> Value:
        """It is read where the stock code reads it, since a later call may change it."""
        if not any(operand.path for operand in operands) and is_data(self.kit, thing) and not callable(thing):
            return self.literal(thing)
        code, path = (
            template.format(*names) for names in ([o.code for o in operands], [o.path or o.code for o in operands])
        )
        if isinstance(thing, ModuleType):
            return Value("constant", value=thing, code=code, path=path)
        value = self.compute(code, "removable", operands)
        value.op, value.value, value.path = "constant", thing, path
        return value

    def folded(self, template: str, operands: Sequence[Value]) -> Value | None:
        if not all(operand.is_constant for operand in operands):
            return None
        names = {f"_{index}": operand.value for index, operand in enumerate(operands)}
        try:
            thing = eval(template.format(*names), {}, names)
        except Exception:  # it is raised again when the code runs
            return None
        return self.constant(template, operands, thing) if is_data(self.kit, thing) else None

    def decided(self, condition: Value) -> bool | None:
        """Its truth, which a guard then holds it to. None if only the call can tell."""
        if not condition.is_constant or not is_data(self.kit, condition.value):
            return None
        if condition.path:
            self.assume([condition.path if condition.value else f"not {condition.path}"])
        return bool(condition.value)

    def assign(self, name: str, value: Value) -> None:
        scope = self.scope
        if name in scope.held and name not in scope.captured:  # as the stock code frees its old value here
            self.emit([f"{scope.variable(name)} = None"], "pure")
            scope.held.remove(name)
        scope.values[name] = value
        scope.pending.add(name)
        self.store(scope.captured & {name})

    def store(self, names: Iterable[str]) -> None:
        """Sets these variables, for code that stays as it is."""
        for name in sorted(self.scope.pending.intersection(names)):
            value = self.scope.values[name]
            self.emit([f"{self.scope.variable(name)} = {value.code}"], "pure", [value])
            self.scope.pending.remove(name)
            self.scope.held.add(name)

    def opaque(self, node: ast.AST, is_harmless: bool = False) -> str:
        if self.scope.calls and any(isinstance(each, ast.Try) for each in ast.walk(node)):
            raise Unreadable("has a `try`, so it stays a call")
        self.store(names_in(node) | defined_names(ast.walk(node)))
        self.scope.forget(names_in(node, context=ast.Store))
        self.may_have_changed |= not is_harmless and may_change_layers(node)
        return self.scope.text(node)

    # Expressions

    def lift(self, node: ast.expr) -> Value:
        method = getattr(self, f"_{type(node).__name__}", None)
        value: Value | None = method(node) if method else None
        value = self.progress[-1].evaluated[node] = value or self.compute(self.opaque(node), "opaque")
        self.recheck_if_changed()
        return value

    def _Constant(self, node: ast.Constant) -> Value:
        return self.literal(node.value)

    def _Name(self, node: ast.Name) -> Value:
        scope = self.scope
        if node.id in scope.locals:
            if node.id not in scope.values:
                scope.values[node.id] = self.compute(scope.variable(node.id), "pure")
                scope.values[node.id].hint = scope.hints.get(node.id)
            return scope.values[node.id]
        code, thing = scope.outer(node.id)
        if steady_global(thing) is MISSING:
            return self.compute(code, "pure")
        found = Value("constant", value=thing, code=code, path="" if code.isidentifier() else code)
        return self.constant("{0}", [found], thing) if found.path else found

    def _Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.lift(node.value), node.attr)

    def attribute(self, owner: Value, name: str) -> Value:
        is_readable = owner.is_constant and name not in self.stored_attributes
        thing = attribute_of(self.kit, owner.value, name) if is_readable else MISSING
        if name == "training" and isinstance(thing, bool) and self.training is not None:
            thing = self.training
        if thing is not MISSING:
            # A class's or a module's attribute may be patched, so it has a path even if its owner has none.
            anchored = owner if owner.path else Value("constant", value=owner.value, code=owner.code, path=owner.code)
            return self.constant(f"{{0}}.{name}", [anchored], thing)
        if name in vocabulary.ATTRIBUTES:
            return self.compute(f"{owner.code}.{name}", "removable", [owner], op(name, owner))
        is_of_a_layer = owner.is_constant and isinstance(owner.value, self.kit.Layer)
        return self.compute(f"{owner.code}.{name}", "pure", [owner], op("attribute") if is_of_a_layer else None)

    def _operation(self, template: str, operands: Sequence[Value], meaning: Callable[[], Node] | None = None) -> Value:
        is_foldable = all(is_data(self.kit, operand.value) for operand in operands)
        text = template.format(*(operand.code for operand in operands))
        return (is_foldable and self.folded(template, operands)) or self.described(text, operands, meaning, "pure")

    def _BinOp(self, node: ast.BinOp) -> Value:
        left, right = self.lift(node.left), self.lift(node.right)
        meaning = self.meaning_of(node.op)
        template = f"({ast.unparse(ast.BinOp(_FIRST, node.op, _SECOND))})"
        return self._operation(template, [left, right], meaning and (lambda: meaning(left, right)))

    def meaning_of(self, operator: ast.operator) -> vocabulary.Meaning | None:
        return vocabulary.OPERATORS.get(_MEANINGS.get(type(operator), ""))

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        operand = self.lift(node.operand)
        name = {ast.USub: "neg", ast.Invert: "invert"}.get(type(node.op))
        meaning = (lambda: op(name, operand)) if name else None
        return self._operation(f"({ast.unparse(ast.UnaryOp(node.op, _FIRST))})", [operand], meaning)

    def _Compare(self, node: ast.Compare) -> Value | None:
        if len(node.ops) > 1:
            return None
        (operator,), (other,) = node.ops, node.comparators
        if isinstance(other, ast.List | ast.Set) and isinstance(operator, ast.In | ast.NotIn):
            other = ast.Tuple(other.elts, ast.Load())
        operands = [self.lift(node.left), self.lift(other)]
        template = f"({ast.unparse(ast.Compare(_FIRST, [operator], [_SECOND]))})"
        is_identity = isinstance(operator, ast.Is | ast.IsNot)  # which is safe to ask of anything
        return (is_identity and self.folded(template, operands)) or self._operation(template, operands)

    def _Tuple(self, node: ast.Tuple | ast.List) -> Value | None:
        if any(isinstance(item, ast.Starred) for item in node.elts):
            return None
        items = [self.lift(item) for item in node.elts]
        holes = "".join(f"{{{index}}}, " for index in range(len(items)))
        if isinstance(node, ast.List):
            return self.compute(f"[{holes}]".format(*(i.code for i in items)), "removable", items, op("tuple", *items))
        return self._operation(f"({holes})", items, lambda: op("tuple", *items))

    _List = _Tuple

    def _Slice(self, node: ast.Slice) -> Value:
        parts = [
            self.literal(None) if part is None else self.lift(part) for part in (node.lower, node.upper, node.step)
        ]
        return self._operation("{0}({1}, {2}, {3})", [self.literal(slice), *parts], lambda: op("slice", *parts))

    def _Subscript(self, node: ast.Subscript) -> Value:
        owner, index = self.lift(node.value), self.lift(node.slice)
        if isinstance(node.value, ast.Name) and (made := self._made_by_lookup(node.value.id, index)):
            return made
        if isinstance(owner.value, self.kit.Layer) and not (
            isinstance(owner.value, self.kit.SEQUENCES) and type(index.value) is int
        ):
            return self.compute(f"{owner.code}[{index.code}]", "pure", [owner, index])
        return self._operation("{0}[{1}]", [owner, index], lambda: op("item", owner, index))

    def _made_by_lookup(self, name: str, key: Value) -> Value | None:
        """One layer stands for all that a global table makes of this key."""
        if name in self.scope.locals or not key.is_constant:
            return None
        (code, table), name_for = self.scope.outer(name), self.program.name_for
        if (layer := self.kit.made_by_lookup(table, key.value)) is None:
            return None
        is_unchanged = f"{code}.get({name_for(key.value)}) is {name_for(table.get(key.value))}"
        self.assume([*self.program.guard_on(key), is_unchanged])
        return self.literal(layer)

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        first, *others = node.values
        value, rest = self.lift(first), others[0] if len(others) == 1 else ast.BoolOp(node.op, others)
        truth, is_or = self.decided(value), isinstance(node.op, ast.Or)
        if truth is None:
            return self.compute(f"{value.code} {'or' if is_or else 'and'} ({self.opaque(rest)})", "opaque", [value])
        return value if truth == is_or else self.lift(rest)

    def _IfExp(self, node: ast.IfExp) -> Value:
        condition = self.lift(node.test)
        if (truth := self.decided(condition)) is not None:
            return self.lift(node.body if truth else node.orelse)
        text = f"({self.opaque(node.body)}) if {condition.code} else ({self.opaque(node.orelse)})"
        return self.compute(text, "opaque", [condition])

    def _Call(self, node: ast.Call) -> Value:
        owner = self.lift(node.func.value) if isinstance(node.func, ast.Attribute) else None
        name = getattr(node.func, "attr", "")
        is_method = owner is not None and (not owner.is_constant or self.kit.backend.is_tensor(owner.value))
        if owner is None:
            callee = self.lift(node.func)
        elif isinstance(owner.value, super) or (is_method and self._cannot_be_replaced(name)):
            callee = Value("unknown", code=f"{owner.code}.{name}", value=name)
        else:
            callee = self.progress[-1].evaluated[node.func] = self.attribute(owner, name)
        operands = [self.lift(arg.value if isinstance(arg, ast.Starred) else arg) for arg in node.args]
        named = [self.lift(keyword.value) for keyword in node.keywords]
        prefixes = ["*" * isinstance(arg, ast.Starred) for arg in node.args]
        prefixes += [f"{keyword.arg}=" if keyword.arg else "**" for keyword in node.keywords]
        text = f"{callee.code}({', '.join(p + v.code for p, v in zip(prefixes, operands + named, strict=True))})"
        reads = [*([owner] if owner else []), callee, *operands, *named]
        if is_method and name in ("view", "reshape") and not named and (shape := _unpacked_shape(prefixes, operands)):
            return self.compute(text, "pure", reads, op("reshape", owner, shape))
        if (
            owner
            and owner.is_constant
            and "*" not in prefixes
            and (member := self.kit.member_meaning(owner.value, name))
        ):
            given = {keyword.arg or "others": value for keyword, value in zip(node.keywords, named, strict=True)}
            return self._unread_if_unknown(
                self.described(text, reads, lambda: member(callee, *operands, **given), "opaque")
            )
        hands_itself_on = owner is not None and owner.path == "self" and operands[:1] == [owner] and not prefixes[0]
        delegate = name * hands_itself_on
        if any(prefix.startswith("*") for prefix in prefixes):
            return _calling(callee, delegate, self._unread_if_unknown(self.compute(text, "opaque", reads), callee))
        options = {str(keyword.arg): value for keyword, value in zip(node.keywords, named, strict=True)}

        if is_method:
            method = vocabulary.METHODS.get(name)
            result = self.described(text, reads, method and (lambda: method(owner, *operands, **options)), "opaque")
            is_harmless = is_harmless_method(self.kit, name) and all(map(_is_setting, [*operands, *named]))
            return result if is_harmless else self._unread_if_unknown(result)
        if callee.is_constant and not options and (value := self._builtin(callee, operands, text)):
            return value
        if any(callee.value is cls for cls in self.kit.STATELESS) and (layer := self._made(callee, operands, options)):
            return layer
        if inlined := self.inline(node, callee, owner, operands, options):
            return inlined
        function = callee.value
        if type(function) is functools.partial and not function.args:
            options = {name: self.literal(value) for name, value in function.keywords.items()} | options
            function = function.func
        meaning = self.kit.meanings.get(id(function))
        return _calling(callee, delegate, self.call(text, reads, callee, meaning, operands, options))

    def call(
        self,
        text: str,
        reads: Sequence[Value],
        callee: Value,
        meaning: Any,
        arguments: list[Value],
        options: dict[str, Value],
    ) -> Value:
        value = self.described(text, reads, meaning and (lambda: meaning(*arguments, **options)), "call")
        assert value.instruction is not None
        value.instruction.guards += self.program.guard_on(callee) if meaning else []
        if value.op != "unknown" and callee.path.startswith("self"):  # a hooked layer could take its place
            self.assume(self.program.guard_on(callee))
        return self._unread_if_unknown(value, callee)

    def _unread_if_unknown(self, result: Value, callee: Value | None = None) -> Value:
        """Notes a call that may have changed the layer."""
        if result.op == "unknown" and not self.is_in_expansion():
            self.may_have_changed |= not is_harmless_function(self.kit, callee)
        return result

    def is_in_expansion(self) -> bool:
        return self.scope.function in self.kit.expansions.values()

    def _cannot_be_replaced(self, method: str) -> bool:
        """Whether it is one of a tensor's or a container's. Any other is looked up before the call's arguments."""
        return method in vocabulary.METHODS or any(
            hasattr(cls, method) for cls in (self.kit.library.Tensor, list, dict)
        )

    def _made(self, callee: Value, arguments: list[Value], options: dict[str, Value]) -> Value | None:
        """One layer stands for all that the code makes with these settings."""
        settings = [*arguments, *options.values()]
        if not all(each.is_constant and isinstance(each.value, int | float | str | None) for each in settings):
            return None
        try:
            layer = callee.value(*(each.value for each in arguments), **{n: v.value for n, v in options.items()})
        except Exception:  # it is raised again when the code runs
            return None
        self.assume(guard for each in (callee, *settings) for guard in self.program.guard_on(each))
        return self.literal(layer)

    def _builtin(self, callee: Value, arguments: list[Value], text: str) -> Value | None:
        function = callee.value
        if not all(argument.is_constant for argument in arguments):
            return None
        if function is super and len(arguments) == 2:
            return Value("constant", tuple(arguments), super(*(each.value for each in arguments)), code=text)
        if function in (getattr, hasattr) and len(arguments) >= 2:
            owner, name = arguments[0].value, arguments[1].value
            if name in self.stored_attributes or is_changing(self.kit, type(owner), name):
                return None
            if hasattr(owner, name) and attribute_of(self.kit, owner, name) is MISSING:
                return None
        elif not any(function is pure for pure in (*PURE_FUNCTIONS, *self.kit.CONSTANT_FUNCTIONS)):
            return None
        holes = ", ".join(f"{{{index + 1}}}" for index in range(len(arguments)))
        is_safe = function in (isinstance, type, getattr, hasattr) or all(is_data(self.kit, a.value) for a in arguments)
        return self.folded(f"{{0}}({holes})", [callee, *arguments]) if is_safe else None


def _unpacked_shape(prefixes: Sequence[str], extents: Sequence[Value]) -> Node | None:
    """For arguments such as `*x.shape[:-1], -1, 2`."""
    parts = [op("starred", each) if prefix else each for prefix, each in zip(prefixes, extents, strict=True)]
    return op("unpacked", *parts) if any(prefixes) else None


def _calling(callee: Value, delegate: str, result: Value) -> Value:
    if result.instruction is not None:
        result.instruction.callee, result.instruction.delegate = callee, delegate
    return result


def _is_setting(value: Value) -> bool:
    is_plain = value.is_constant and not callable(value.value) and not hasattr(value.value, "shape")
    return is_plain or value.op in ("dtype", "device") or _is_of_extents(value)


def _is_of_extents(node: Node) -> bool:
    if node.op == "constant":
        return isinstance(node.value, int | tuple | slice)
    is_arithmetic = node.op in ("add", "sub", "mul", "floordiv", "neg", "item")
    return node.op in _OF_EXTENTS or (is_arithmetic and all(map(_is_of_extents, node.args)))
