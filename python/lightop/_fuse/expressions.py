"""Lifts expressions: one instruction for each operator, in Python's order of evaluation."""

import ast
from collections.abc import Callable, Sequence

from lightop._core.patterns import Node, op

from . import vocabulary
from .constants import MISSING, attribute_of, is_data, steady_global
from .instructions import InstructionWriter
from .program import Value

_MEANINGS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}
_MEANINGS |= {ast.FloorDiv: "//"}
_FIRST, _SECOND = ast.Name("{0}"), ast.Name("{1}")  # the holes of a template


class ExpressionLifter(InstructionWriter):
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
