"""Writes the table of adapters/common/csrc/op_spec.h."""

from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Input, Op, Output, Shape
from lightop._core.signature import signature
from lightop._ops import FORWARD_OPS, OPS

from . import BANNER, braces, default_values, max_arguments, quoted

_NONE = "kNone"


def _attr_index(op: Op, wanted: object) -> int | str:
    return op.attrs.index(wanted) if wanted in op.attrs else _NONE


def _gradient(op: Op) -> str:
    if op.gradient is None or op.backward is None:
        return braces([_NONE, "{}", "{}", "{}", _NONE, "{}"])
    sources = {t.name: braces(["Source::kInput", i]) for i, t in enumerate(op.inputs)}
    sources |= {t.name: braces(["Source::kOutput", i]) for i, t in enumerate(op.outputs)}
    sources |= {f"grad_{t.name}": braces(["Source::kOutputGrad", i]) for i, t in enumerate(op.outputs)}
    attrs = {attr.name: index for index, attr in enumerate(op.gradient.attrs)}
    return braces(
        [
            list(OPS).index(op.gradient.name),
            braces(sources[t.name] for t in op.gradient.inputs),
            braces(braces([op.attrs.index(attr), attrs[attr.name]]) for attr in op.backward.attrs),
            braces(braces([i, attrs[f"grad_{t.name}_dtype"]]) for i, t in enumerate(op.inputs) if t.differentiable),
            op.inputs.index(op.backward.addend) if op.backward.addend else _NONE,
            braces(braces([op.inputs.index(x), op.outputs.index(y)]) for x, y in op.backward.only_through.items()),
        ]
    )


def _shard(op: Op, axes: Axes) -> str:
    targets = {t.shape: t.broadcasts_to for t in op.inputs if t.broadcasts_to and axes in t.broadcasts_to}

    def place(shape: Shape) -> str:
        pattern = targets.get(shape, shape)
        for index, own in enumerate(pattern):
            if isinstance(own, Axes) and axes in (own, own.groups):
                runs = [at for at, each in enumerate(pattern) if isinstance(each, Axes) and each.variadic]
                # Broadcasting lines axes up from the end.
                from_end = runs[0] < index if runs else shape in targets
                kind = "kBroadcasts" if shape in targets else "kAt" if own is axes else "kGroups"
                return braces([f"Place::{kind}", index - len(pattern) if from_end else index])
        return braces(["Place::kNowhere", 0])

    reference = min((t.optional, i) for i, t in enumerate(op.inputs) if axes in t.shape)[1]
    other_axes = len(op.inputs[reference].shape) - 1 if axes.variadic else _NONE
    places = [braces(place(t.shape) for t in tensors) for tensors in (op.inputs, op.outputs)]
    return braces([reference, other_axes, *places])


def _shards(op: Op) -> str:
    if (moved := op.reordering) is None:
        return braces(_shard(op, axes) for axes in op.shardable)
    kind = "Place::kReordered" if moved.source in op.inputs[0].shape else "Place::kRestored"
    places = braces(["Place::kAt", 0]), braces([kind, _attr_index(op, moved.order)])
    return braces([braces([0, 0, *(braces([place]) for place in places)])])


def _follows_precision(op: Op, tensor: Input | Output) -> bool:
    """Whether mixed precision lowers it along with the first input. Scales, biases and statistics stay as they are."""
    if isinstance(tensor, Output):
        return any(isinstance(source, Input) and _follows_precision(op, source) for source in tensor.dtype)
    first = op.inputs[0]
    # The write would go to a cast's copy.
    if any("float16" not in t.dtypes or t.mutable for t in (first, tensor)):
        return False
    if tensor.dtype_of is not None:
        return _follows_precision(op, tensor.dtype_of)
    gives_dtype = any(source is tensor for output in op.outputs for source in output.dtype)
    return tensor.shape == first.shape or gives_dtype or tensor.lowers_with_input


def _row(op: Op) -> str:
    def output(t: Output) -> str:
        switches = _attr_index(op, t.differentiable), _attr_index(op, t.channels_last)
        source = op.inputs.index(t.own_inputs[0]) if t.own_inputs else _NONE
        facts = t.is_conditional, bool(t.differentiable), *switches, _follows_precision(op, t), source
        return braces([quoted(t.name), *facts])

    def argument(each: Input | Attr) -> tuple[str, str]:
        return quoted(each.name), braces([each.since, op.arguments.index(each)])

    def attribute(attr: Attr) -> str:
        return braces([*argument(attr), f"AttrKind::k{attr.kind.title()}", attr.training_only, *default_values(attr)])

    def is_required(each: Input | Attr) -> bool:
        return each.required if isinstance(each, Attr) else each.since == 1

    return braces(
        [
            quoted(op.name),
            quoted(signature(op)),
            braces(
                braces([*argument(t), t.optional, t.differentiable, t.mutable, _follows_precision(op, t)])
                for t in op.inputs
            ),
            braces(map(output, op.outputs)),
            braces(map(attribute, op.attrs)),
            max(count for count, each in enumerate(op.parameters, 1) if is_required(each)),
            _attr_index(op, FOR_BACKWARD),
            op not in FORWARD_OPS,
            _gradient(op),
            _shards(op),
            _attr_index(op, op.whole_axis),
            list(OPS).index(op.evaluation.name) if op.evaluation else _NONE,
        ]
    )


def op_table() -> str:
    # A function for each row, since GCC takes five times as long over one initialiser with them all.
    rows = "".join(f"      []() noexcept -> OpSpec {{ return {_row(op)}; }}(),\n" for op in OPS.values())
    forms = braces(braces([list(OPS).index(op.name), form]) for op in FORWARD_OPS for form in op.forms)
    return (
        f"{BANNER}#pragma once\n\nnamespace lightop {{\n\n{max_arguments()}"
        f"constexpr size_t kOpCount = {len(OPS)};\nconstexpr Form kForms[] = {forms};\n\n"
        "// Never freed: frameworks run ops while the process exits.\n"
        "inline const std::vector<OpSpec>& op_specs() {\n"
        f"  static const auto* specs = new std::vector<OpSpec>{{\n{rows}  }};\n"
        "  return *specs;\n}\n\n}  // namespace lightop\n"
    )
