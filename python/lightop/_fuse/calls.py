"""Lifts calls: of operators and methods that have a meaning, of builtins on constants, and of unread code."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

from lightop._core.patterns import Node, op

from . import vocabulary
from .constants import MISSING, PURE_FUNCTIONS, attribute_of, is_changing, is_data
from .expressions import ExpressionLifter
from .instructions import is_of_extents
from .program import Value
from .unread import is_harmless_function, is_harmless_method


class CallLifter(ExpressionLifter):
    def inline(
        self, site: ast.Call, callee: Value, owner: Value | None, arguments: list[Value], options: dict[str, Value]
    ) -> Value | None:
        raise NotImplementedError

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
    return is_plain or value.op in ("dtype", "device") or is_of_extents(value)
