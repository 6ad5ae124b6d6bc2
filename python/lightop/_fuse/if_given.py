"""Reads `if mask is not None: x = x + mask`, and the same with `masked_fill`, as one operator with an optional operand.

Left as a branch, it would cut the attention round it in two.
"""

import ast
from typing import Any

from lightop._core.patterns import op

from .expressions import ExpressionLifter
from .program import Value
from .source import names_in

# An operand is worked out where the branch was. Of calls it may hold only these, which change nothing.
_HARMLESS = frozenset(
    {"bool", "eq", "expand", "finfo", "float", "logical_not", "reshape", "size", "to", "unsqueeze", "view"}
)


def lifted_if_given(lifter: ExpressionLifter, node: ast.If, condition: Value) -> tuple[str, Value] | None:
    """The variable that the branch sets, and its value after the branch. None for any other branch."""
    if node.orelse or len(node.body) != 1 or not ast.unparse(node.test).endswith(" is not None"):
        return None
    if not isinstance(node.test, ast.Compare) or not (step := _step_of(node.body[0])):
        return None
    name, method, operands = step
    if name not in lifter.scope.values or name in names_in(*operands) or not all(map(_is_harmless, operands)):
        return None
    x, test = lifter.lift(ast.Name(name)), condition.code
    if x.is_constant:
        return None
    texts = [lifter.opaque(each, is_harmless=True) for each in operands]
    values = [lifter.compute(f"({text}) if {test} else None", "pure", [condition]) for text in texts]
    meaning = op("masked_fill_if_given" if len(values) == 2 else "add_if_given", x, *values)
    given = ", ".join(value.code for value in values)
    text = {"+": f"{x.code} + {given}", "+=": x.code}.get(method, f"{x.code}.{method}({given})")
    meaning = op("in_place", meaning, x) if method in ("+=", "masked_fill_") else meaning
    result = lifter.compute(f"({text}) if {test} else {x.code}", "pure", [x, condition, *values], meaning)
    if method == "+=":
        assert result.instruction is not None
        result.instruction.lines += [f"if {test}:", f"    {result.code} += {given}"]
    return name, result


def _step_of(statement: Any) -> tuple[str, str, list[ast.expr]] | None:
    """The variable that it updates, how, and with what."""
    match statement:
        case ast.AugAssign(ast.Name(name), ast.Add(), addend):
            return name, "+=", [addend]
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(read), ast.Add(), addend)) if read == name:
            return name, "+", [addend]
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(read), method), [_, _] as operands, [])):
            return (name, method, operands) if read == name and method in ("masked_fill", "masked_fill_") else None
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "masked_fill_"), [_, _] as operands, [])):
            return name, "masked_fill_", operands
    return None


def _is_harmless(operand: ast.expr) -> bool:
    nodes = list(ast.walk(operand))
    called = [getattr(each.func, "attr", getattr(each.func, "id", "")) for each in nodes if isinstance(each, ast.Call)]
    return _HARMLESS.issuperset(called) and not any(isinstance(each, ast.NamedExpr) for each in nodes)
