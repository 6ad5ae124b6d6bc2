"""Writes the core's share of each op: its kernel's argument struct, its shape rule and its table row.

Usage: python -m lightop._builder.codegen.core OUTPUT_FOLDER
"""

import re
import sys
from collections.abc import Iterable, Iterator
from enum import IntEnum
from pathlib import Path

from lightop._core.declaration import Attr, Axes, Check, Input, Op, Output, Shape
from lightop._core.expr import Expr, literal
from lightop._ops import FAMILY_OF, OPS

from . import BANNER, braces, default_values, max_arguments, quoted, write_if_changed

_CPP_TYPES = {"bool": "bool", "int": "int64_t", "float": "float", "dtype": "Dtype"}


def _struct_name(kernel: str) -> str:
    return kernel.title().replace("_", "") + "Args"


def _header(includes: Iterable[str], body: str) -> str:
    lines = "".join(f'#include "{name}"\n' for name in includes)
    return f"{BANNER}#pragma once\n\n{lines}\nnamespace lightop {{\n\n{body}\n}}  // namespace lightop\n"


def _enums(ops: list[Op]) -> dict[str, type[IntEnum]]:
    """Those that the ops' kernels get, by the names of their headers."""
    found = [attr.choices for op in ops for attr in op.attrs if attr.choices]
    found += [type(value) for op in ops for value in op.switches.values() if isinstance(value, IntEnum)]
    return {re.sub(r"\B([A-Z])", r"_\1", each.__name__).lower() + "_enum.h": each for each in found}


def _enumerator(member: IntEnum) -> str:
    return "k" + "".join(word.capitalize() for word in member.name.split("_"))


def _enum_header(choices: type[IntEnum]) -> str:
    name = choices.__name__
    members = "".join(f"  {_enumerator(member)} = {member.value},\n" for member in choices)
    every = ", ".join(f"{name}::{_enumerator(member)}" for member in choices)
    body = f"enum class {name} : int32_t {{\n{members}}};\n\nusing Every{name} = Choices<{every}>;\n"
    return _header(["runtime/portable.h"], body)


def _field_type(attr: Attr) -> str:
    return attr.choices.__name__ if attr.choices else _CPP_TYPES[attr.kind]


def _as_field(attr: Attr, value: str) -> str:
    return f"static_cast<{_field_type(attr)}>({value})" if attr.choices else value


def _switch(name: str, value: bool | int) -> Attr:
    """An argument that an op fixes is a field like any other."""
    choices = type(value) if isinstance(value, IntEnum) else None
    return Attr(name, "bool" if isinstance(value, bool) else "int", choices=choices)


def _args_header(kernel: str) -> str:
    ops = [op for op in OPS.values() if op.kernel == kernel]
    fields: dict[str, str] = {}
    for op in ops:
        fields |= {name: f"Tensor {name};" for name in [t.name for t in op.inputs] + [t.name for t in op.outputs]}
        for attr in (*op.attrs, *(_switch(name, value) for name, value in op.switches.items())):
            fields[attr.name] = f"{_field_type(attr)} {attr.name} = {_as_field(attr, literal(attr.default or 0))};"
    body = "".join(f"  {line}\n" for line in sorted(fields.values()))
    includes = [*(f"generated/{name}" for name in _enums(ops)), "runtime/tensor.h"]
    return _header(includes, f"struct {_struct_name(kernel)} {{\n{body}}};\n")


def _attr_value(attr: Attr, index: int) -> str:
    return f"call.real({index})" if attr.kind == "float" else f"call.integer({index})"


def _axes_variable(axes: Axes | int) -> str:
    return axes.name if isinstance(axes, Axes) else f"extent_{axes}"


def _axes_definition(axes: Axes | int) -> str:
    if isinstance(axes, int):
        return f"Axes::fixed({axes})"
    return f'Axes::{"many" if axes.variadic else "one"}("{axes.name}")'


def _pattern(shape: Shape) -> str:
    return braces(f"&{_axes_variable(axes)}" for axes in shape)


def _dtype_constant(name: str) -> str:
    return f"LIGHTOP_{name.upper()}"


def _output_dtype(output: Output) -> str:
    def term(source: Attr | Input | str) -> str:
        if isinstance(source, str):
            return f"Dtype{{{_dtype_constant(source)}}}"
        return f"{source.name}.dtype()" if isinstance(source, Input) else source.name

    *preferred, choice = map(term, output.dtype)
    for earlier in reversed(preferred):
        choice = f"({earlier} ? {earlier} : {choice})"
    return f"{output.condition.cpp()} ? {choice} : LIGHTOP_NONE" if output.condition else choice


def _require(check: Check) -> str:
    expectation = (check.expectation,) if isinstance(check.expectation, str) else check.expectation
    parts = (f"{check.subject} must ", *expectation, ", got ", check.value)
    message = ", ".join(part.cpp() if isinstance(part, Expr) else quoted(str(part)) for part in parts)
    return f"if (!({check.condition.cpp_is_unknown()} || {check.condition.cpp()})) rule.refuse({message});"


def _match(op: Op, tensor: Input) -> Iterator[str]:
    index = op.inputs.index(tensor)
    yield f"rule.match({index}, {braces(map(_dtype_constant, tensor.dtypes))}, {_pattern(tensor.shape)});"
    if tensor.dtype_of:
        yield f"rule.same_dtype({index}, {[t.name for t in op.inputs].index(tensor.dtype_of.name)});"
    if tensor.broadcasts_to:
        yield f"rule.broadcast({index}, {_pattern(tensor.broadcasts_to)});"
    if tensor.mutable:
        yield f"rule.update({index});"


def _rule_body(op: Op) -> Iterator[str]:
    """Derived axes wait for the checks that make them safe to work out, and what uses them waits in turn."""
    derived = {axes.name: axes.derived for axes in op.axes if axes.derived}
    later = [t for t in op.inputs if any(isinstance(axes, Axes) and axes.derived for axes in t.shape)]
    shapes = [t.shape for t in op.inputs] + [t.broadcasts_to or () for t in op.inputs] + [t.shape for t in op.outputs]
    for axes in dict.fromkeys(axes for shape in shapes for axes in shape):
        yield f"Axes {_axes_variable(axes)} = {_axes_definition(axes)};"
    yield from (f"[[maybe_unused]] const Tensor {t.name} = call.input({i});" for i, t in enumerate(op.inputs))
    yield from (line for tensor in op.inputs if tensor not in later for line in _match(op, tensor))
    for index, attr in enumerate(op.attrs):
        value = _attr_value(attr, index)
        if attr.kind == "dtype" and op.reordering:
            value = f'rule.kept_dtype_attr("{attr.name}", {value}, {op.inputs[0].name}.dtype())'
        elif attr.kind == "dtype":
            value = f'rule.dtype_attr("{attr.name}", {value}, {braces(map(_dtype_constant, attr.dtypes))})'
        elif attr.choices:
            choices = braces(braces([quoted(member.name), member.value]) for member in attr.choices)
            value = f'rule.enum_attr("{attr.name}", {value}, {choices})'
        yield f"[[maybe_unused]] const {_CPP_TYPES[attr.kind]} {attr.name} = {value};"
    yield from (_require(check) for check in op.checks if check.condition.names().isdisjoint(derived))
    if moved := op.reordering:
        yield f"rule.reorder({moved.order.name}, {moved.source.name}, {moved.result.name});"
    for name, extent in derived.items():
        yield f"if (!({extent.cpp_is_unknown()})) {name}.extents[0] = {extent.cpp()};"
    yield from (_require(check) for check in op.checks if not check.condition.names().isdisjoint(derived))
    yield from (line for tensor in later for line in _match(op, tensor))
    for index, output in enumerate(op.outputs):
        channels_last = output.channels_last.cpp() if output.channels_last else "false"
        yield f"rule.output({index}, {_output_dtype(output)}, {_pattern(output.shape)}, {channels_last});"


def _arguments_body(op: Op) -> Iterator[str]:
    yield f"{_struct_name(op.kernel)} args;"
    for index, t in enumerate(op.inputs):
        given = f"call.input({index})"
        yield f"args.{t.name} = {f'transposed({given}, {t.name}_view)' if t.transposed else given};"
    yield from (f"args.{t.name} = call.output({index});" for index, t in enumerate(op.outputs))
    yield from (f"args.{a.name} = {_as_field(a, _attr_value(a, index))};" for index, a in enumerate(op.attrs))
    yield from (
        f"args.{name} = {_as_field(_switch(name, value), literal(value))};" for name, value in op.switches.items()
    )
    yield "return args;"


def _functions(op: Op) -> Iterator[str]:
    arguments = f"arguments_of_{op.name}"
    # A default argument lives to the end of the caller's statement, and so outlasts the kernel.
    views = "".join(f", lightop_tensor&& {t.name}_view = {{}}" for t in op.inputs if t.transposed)
    bodies = {
        f"void infer_{op.name}(const Call& call, Inference& rule)": _rule_body(op),
        f"{_struct_name(op.kernel)} {arguments}(const Call& call{views})": _arguments_body(op),
        f"void launch_{op.name}(const Call& call, Launch& launch)": [f"{op.kernel}_builds({arguments}(call), launch);"],
        f"Verdict tell_{op.name}(const Call& call, int32_t device)": [f"return judge({arguments}(call), device);"],
    }
    for signature, body in bodies.items():
        yield f"{signature} {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def _table_row(op: Op) -> str:
    return braces(
        [
            quoted(op.name),
            braces(braces([quoted(t.name), t.optional, t.mutable]) for t in op.inputs),
            braces(quoted(t.name) for t in op.outputs),
            braces(braces([quoted(a.name), a.required, *default_values(a)]) for a in op.attrs),
            f"infer_{op.name}",
            f"launch_{op.name}",
            f"tell_{op.name}",
        ]
    )


def _ops_source(kernels: list[str]) -> str:
    ops = sorted(OPS.values(), key=lambda op: op.name)
    family_of = {op.kernel: FAMILY_OF[op.name] for op in ops}
    return "\n".join(
        [
            f"{BANNER}#include <cmath>\n",
            *(f'#include "generated/{kernel}_args.h"' for kernel in kernels),
            *(f'#include "runtime/{header}.h"' for header in ("dispatch", "inference", "teller")),
            "\nnamespace lightop {\n",
            *(f"LIGHTOP_KERNEL({family_of[kernel]}, {kernel}, {_struct_name(kernel)});" for kernel in kernels),
            "\nnamespace {\n",
            *(function for op in ops for function in _functions(op)),
            "}  // namespace\n\nconst std::initializer_list<Op> kOps = {",
            *(f"    {_table_row(op)}," for op in ops),
            "};\n\n}  // namespace lightop\n",
        ]
    )


def generate(folder: Path) -> None:
    kernels = sorted({op.kernel for op in OPS.values()})
    for kernel in kernels:
        write_if_changed(folder / f"{kernel}_args.h", _args_header(kernel))
    for name, choices in _enums(list(OPS.values())).items():
        write_if_changed(folder / name, _enum_header(choices))
    write_if_changed(folder / "max_arguments.h", _header([], max_arguments()))
    write_if_changed(folder / "ops.cpp", _ops_source(kernels))


if __name__ == "__main__":
    generate(Path(sys.argv[1]))
