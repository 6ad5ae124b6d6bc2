"""Lifts a call of a helper or of a small part by putting its body in the call's place, under guards."""

import ast
import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from lightop._core.patterns import op

from . import readers, source
from .calls import CallLifter
from .constants import descendants
from .kit import METHODS, STOCK_CLASS, Kit, stock_class
from .liveness import Statements
from .program import Call, Value
from .rules import RULE
from .scope import Scope
from .source import RESULT

# A part with more layers than this is fused by itself, so that one hook undoes little.
LARGEST_PART = 12
_DEEPEST_CALL = 8


class InliningLifter(CallLifter):
    layer: Any

    def __init__(self, kit: Kit, training: bool | None, inlines: Callable[[Any], bool]) -> None:
        super().__init__(kit, training)
        self.inlines, self.scopes = inlines, 0

    def statements(self, body: Statements, later: Statements) -> None:
        raise NotImplementedError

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
            self.assume(guards)
            self.scope.calls += (call,)
            text = f"{callee.code}({', '.join(argument.code for argument in arguments)})"
            result = self.layer_call(text, callee, meaning, arguments)
            self.scope.calls = self.scope.calls[:-1]
            return result
        body = source.inlined_body(function)
        bound = self._bound(function, [*receiver, *arguments], options) if body is not None else None
        if body is None or bound is None:
            return None
        self.assume(guards)
        self.stored_attributes |= source.stored_attributes(function.__code__)
        self.scopes += 1
        outer = self.scope
        self.scope = scope = Scope(
            self.program, function, source.tree_of(function), (*outer.calls, call), str(self.scopes)
        )
        for name, value in {**bound, RESULT: self.literal(None)}.items():
            self.assign(name, value)
        self.progress[-1].evaluated[site] = Value("unknown", code=scope.variable(RESULT))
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
        function, caller = self.scope.function, self.caller()
        if result.uses or caller is None:
            return lambda: None
        search = readers.guards_if_only_multiplied
        return functools.cache(lambda: search(self.kit, self.program, function, caller.value, caller.path, site))

    def caller(self) -> Value | None:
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
            is_small = descendants(kit, target, LARGEST_PART) <= LARGEST_PART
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
            function, member = target.__func__, callee.path.rpartition(".")[2]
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
        elif id(target) in kit.expansions and not self.is_in_expansion():
            return kit.expansions[id(target)], [], self.program.guard_on(callee)
        elif isinstance(target, FunctionType) and (target.__name__ == "forward" or not kit.is_own(target)):
            function, found = target, ([], self.program.guard_on(callee))
        if not isinstance(function, FunctionType):
            return None
        library = function.__globals__.get("__name__", "").partition(".")[0]
        return None if library == "lightop" or library in sys.stdlib_module_names else (function, *found)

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
