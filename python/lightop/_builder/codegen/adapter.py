"""Writes the table of adapters/common/csrc/op_spec.h."""

import string

from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Input, Op, Output, Shape
from lightop._ops import FORWARD_OPS, OPS

from . import BANNER, braces, quoted

_TORCH_TYPES = {"bool": "bool", "int": "int", "float": "float", "dtype": "ScalarType?"}
_NONE = "kNone"


def _is_conditional(output: Output) -> bool:
    return output.produced_if is not None or all(isinstance(source, Attr) for source in output.dtype)


def torch_schema(op: Op) -> str:
    def argument(attr: Attr) -> str:
        kind = "SymInt" if attr.varies else _TORCH_TYPES[attr.kind]
        return f"{kind} {attr.name}" + ("" if attr.required else f"={attr.default}")

    def tensor(index: int, t: Input) -> str:
        alias = f"({string.ascii_lowercase[index]}!)" if t.mutable else ""
        return f"Tensor{alias}{'?' if t.optional else ''} {t.name}"

    inputs = [tensor(index, t) for index, t in enumerate(op.inputs)]
    outputs = [f"Tensor{'?' if _is_conditional(t) else ''} {t.name}" for t in op.outputs]
    return f"{op.name}({', '.join([*inputs, *map(argument, op.attrs)])}) -> ({', '.join(outputs)})"


def _attr_index(op: Op, wanted: object) -> int | str:
    return next((index for index, attr in enumerate(op.attrs) if attr is wanted), _NONE)


def _gradient(op: Op) -> str:
    if op.gradient is None or op.backward is None:
        return braces([_NONE, "{}", "{}", "{}", _NONE])
    sources = {t.name: braces(["Source::kInput", i]) for i, t in enumerate(op.inputs)}
    sources |= {t.name: braces(["Source::kOutput", i]) for i, t in enumerate(op.outputs)}
    sources |= {f"grad_{t.name}": braces(["Source::kOutputGrad", i]) for i, t in enumerate(op.outputs)}
    return braces(
        [
            list(OPS).index(op.gradient.name),
            braces(sources[t.name] for t in op.gradient.inputs),
            braces(_attr_index(op, attr) for attr in op.backward.attrs),
            braces(index for index, t in enumerate(op.inputs) if t.differentiable),
            op.inputs.index(op.backward.addend) if op.backward.addend else _NONE,
        ]
    )


def _shard(op: Op, axes: Axes) -> str:
    targets = {t.shape: t.broadcasts_to for t in op.inputs if t.broadcasts_to and axes in t.broadcasts_to}

    def place(shape: Shape) -> str:
        pattern = targets.get(shape, shape)
        for index, own in enumerate(pattern):
            if isinstance(own, Axes) and axes in (own, own.groups):
                follows_a_run = any(isinstance(before, Axes) and before.variadic for before in pattern[:index])
                kind = "kBroadcasts" if shape in targets else "kAt" if own is axes else "kGroups"
                return braces([f"Place::{kind}", index - len(pattern) if follows_a_run else index])
        return braces(["Place::kNowhere", 0])

    reference = next(i for i, t in enumerate(op.inputs) if axes in t.shape and not t.optional)
    other_axes = len(op.inputs[reference].shape) - 1 if axes.variadic else _NONE
    places = [braces(place(t.shape) for t in tensors) for tensors in (op.inputs, op.outputs)]
    return braces([reference, other_axes, *places])


def _shards(op: Op) -> str:
    if (moved := op.reordering) is None:
        return braces(_shard(op, axes) for axes in op.shardable)
    kind = "Place::kReordered" if moved.source in op.inputs[0].shape else "Place::kRestored"
    places = braces(["Place::kAt", 0]), braces([kind, _attr_index(op, moved.order)])
    return braces([braces([0, 0, *(braces([place]) for place in places)])])


def _row(op: Op) -> str:
    def output(t: Output) -> str:
        switches = _attr_index(op, t.differentiable), _attr_index(op, t.channels_last)
        return braces([quoted(t.name), _is_conditional(t), bool(t.differentiable), *switches])

    return braces(
        [
            quoted(op.name),
            quoted(torch_schema(op)),
            braces(braces([quoted(t.name), t.optional, t.differentiable, t.mutable]) for t in op.inputs),
            braces(map(output, op.outputs)),
            braces(braces([quoted(a.name), f"AttrKind::k{a.kind.title()}", a.training_only]) for a in op.attrs),
            _attr_index(op, FOR_BACKWARD),
            op not in FORWARD_OPS,
            _gradient(op),
            _shards(op),
            _attr_index(op, op.whole_axis),
            list(OPS).index(op.evaluation.name) if op.evaluation else _NONE,
        ]
    )


def op_table() -> str:
    rows = "".join(f"      {_row(op)},\n" for op in OPS.values())
    return (
        f"{BANNER}#pragma once\n\nnamespace lightop {{\n\nconstexpr size_t kOpCount = {len(OPS)};\n\n"
        "// Never freed: frameworks run ops while the process exits.\n"
        "inline const std::vector<OpSpec>& op_specs() {\n"
        f"  static const auto* specs = new std::vector<OpSpec>{{\n{rows}  }};\n"
        "  return *specs;\n}\n\n}  // namespace lightop\n"
    )
