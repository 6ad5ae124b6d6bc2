"""Writes a program's instructions, and keeps track of its variables, its constants and what it assumes."""

import ast
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

from lightop._core.patterns import Node

from . import vocabulary
from .constants import is_data
from .kit import Kit
from .program import Effect, Instruction, Program, Unknown, Value
from .resumption import Progress, Resumption
from .scope import Scope
from .source import Unreadable, defined_names, names_in
from .unread import may_change_layers

_OF_EXTENTS = frozenset({"shape", "ndim", "tuple", "concatenate", "slice"})


class InstructionWriter:
    scope: Scope

    def __init__(self, kit: Kit, training: bool | None) -> None:
        """With `training`, the code is read as it would run in that mode."""
        self.kit, self.training, self.program = kit, training, Program(kit.FUNCTION_COMPARISON)
        self.block = self.program.body
        self.stored_attributes: set[str] = set()
        self.progress: list[Progress] = []  # of each list of statements that is open in the block
        self.last_recheck: Instruction | None = None
        self.may_have_changed = False  # since then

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
        only_measures = node.op in _OF_EXTENTS or (node.args and all(map(is_of_extents, node.args)))
        value = self.compute(text, "removable" if only_measures else "pure", reads, node)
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


def is_of_extents(node: Node) -> bool:
    if node.op == "constant":
        return isinstance(node.value, int | tuple | slice)
    is_arithmetic = node.op in ("add", "sub", "mul", "floordiv", "neg", "item")
    return node.op in _OF_EXTENTS or (is_arithmetic and all(map(is_of_extents, node.args)))
