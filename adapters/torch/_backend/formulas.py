"""Runs an op's formula where PyTorch wants something of it that no kernel gives.

The dispatcher sends a call here under torch.func and torch.jit.trace. The adapter's autograd sends one that has a
tangent or is being exported to ONNX, and a backward that is itself differentiated or batched. So an ordinary call runs
none of this, and a program that holds `torch.ops.lightop` gets it too.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightop._core.declaration import FLOATS, Op
from lightop._core.stock import FUSED, Stock
from lightop._ops import FORWARD_OPS, OP_FORMULAS, OPS
from lightop._ops.channel_norm.batch_norm import batch_norm_formula

from . import calls, fake, native
from .operators import TorchStock, dense, stock
from .tracing import is_exporting

Tensors = Sequence[Tensor | None]


class _TransformStock(TorchStock):
    def batch_norm(self, x: Tensor, vectors: Sequence[Any], training: bool, momentum: float, eps: float) -> Any:
        """PyTorch's has a wrong Hessian in forward mode, but nothing else may update what a transform captured."""
        if training:
            super().batch_norm(x.detach(), (*vectors[:2], None, None), training, momentum, eps)
            vectors = (None, None, *vectors[2:])
        return batch_norm_formula(self.composed, x, vectors, training, momentum, eps, unbiased_running_var=True)


# Elementary operators have every derivative.
_FOR_TRANSFORMS = _TransformStock(FUSED - {"batch_norm"})
# What ONNX has an operator for, in both exporters.
_FOR_EXPORT = stock.without(*FUSED - {"batch_norm", "layer_norm", "group_norm", "dropout"})

_library = torch.library.Library("lightop", "IMPL")


def register() -> None:
    native.set_formulas(sys.modules[__name__])
    for op in FORWARD_OPS:
        kernel = functools.partial(_as_kernel, op)
        if op.name in OP_FORMULAS:
            _library.impl(op.name, kernel, "Tracer")
        if _has_derivatives(op):
            _library.impl(op.name, kernel, "FuncTorchDynamicLayerFrontMode")
        elif not op.updated:
            torch.library.register_vmap(f"lightop::{op.name}", functools.partial(_on_each_sample, op), lib=_library)


def replaces_kernel(name: str, has_tangent: bool, on_shard: bool) -> bool:
    if name not in OP_FORMULAS or on_shard:
        return False
    return _has_derivatives(OPS[name]) if has_tangent else is_exporting()


def outputs(name: str, inputs: Tensors, attrs: Sequence[Any]) -> Tensors:
    """As the kernel checks, rounds and lays them out. Those that only backward would read are None."""
    op = OPS[name]
    options = {attr.name: value for attr, value in zip(op.attrs, attrs, strict=True)}
    dtypes = fake.output_dtypes(op, inputs, options)
    tensors = {spec.name: t if spec.mutable else _widened(op, t) for spec, t in zip(op.inputs, inputs, strict=True)}
    exports = is_exporting()
    results = _evaluated(op, _FOR_EXPORT if exports else _FOR_TRANSFORMS, tensors | options)

    finished: list[Tensor | None] = [None] * len(op.outputs)
    for index, (spec, result, dtype) in enumerate(zip(op.outputs, results, dtypes, strict=False)):
        if result is None:
            continue
        result = stock.cast(result, getattr(torch, str(dtype)))
        channels_last = bool(spec.channels_last and options[spec.channels_last.name])
        finished[index] = result if channels_last and exports else dense(result, channels_last)
    return finished


def gradients(
    name: str, operands: Tensors, attrs: Sequence[Any], zeros: Tensors, wanted: Sequence[bool], on_shard: bool
) -> Tensors | None:
    """Each input's, by differentiating the formula. None leaves the call to the gradient op.

    `operands` are that op's inputs. Backward keeps too little to repeat the call, so the formula runs on other values
    that have the same derivatives. Adding `zeros`, which have the inputs' history, joins them to the graph.
    """
    op = OPS[name]
    options = {attr.name: value for attr, value in zip(op.attrs, attrs, strict=True)}
    assert op.gradient is not None
    given = {spec.name: tensor for spec, tensor in zip(op.gradient.inputs, operands, strict=True)}
    if on_shard and options.get("p"):  # a formula does not know where a shard lies in the mask
        return None
    if name not in OP_FORMULAS or not op.is_restorable:
        return None if torch.is_grad_enabled() else _gradients_by_element(op, given, options, zeros, wanted)

    with torch.enable_grad(), torch._C._DisableFuncTorch():
        arguments = options | _restored_arguments(op, given, options)
        # Views, so that one input's gradient leaves out what reaches it through another input.
        leaves = [None if zero is None else zero.view_as(zero) for zero in zeros]
        for spec, leaf in zip(op.inputs, leaves, strict=True):
            if leaf is not None:
                value = arguments[spec.name]
                arguments[spec.name] = _widened(op, leaf) if value is None else value + _widened(op, leaf)
        results = _evaluated(op, stock.composed, arguments)

    pairs = [(y, given.get(f"grad_{spec.name}")) for spec, y in zip(op.outputs, results, strict=False)]
    reached = [(y, grad) for y, grad in pairs if grad is not None and y is not None and y.requires_grad]
    targets = [leaf for leaf, is_wanted in zip(leaves, wanted, strict=True) if is_wanted and leaf is not None]
    if not reached or not targets:
        return [None] * len(op.inputs)
    (results, incoming), create_graph = zip(*reached, strict=True), torch.is_grad_enabled()
    found = iter(torch.autograd.grad(results, targets, incoming, create_graph=create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _gradients_by_element(
    op: Op, operands: dict[str, Any], options: dict[str, Any], zeros: Tensors, wanted: Sequence[bool]
) -> Tensors | None:
    """For a loss, whose results are few. The kernel gives the gradient of each, and the incoming ones weigh those."""
    assert op.gradient is not None
    incoming = {name: grad for y in op.outputs if (grad := operands.get(name := f"grad_{y.name}")) is not None}
    if any(grad.ndim > 1 or not grad.numel() for grad in incoming.values()):
        return None
    dtypes = {
        x.name: zero.dtype for x, zero, each in zip(op.inputs, zeros, wanted, strict=True) if each and zero is not None
    }
    others = options | operands | dict.fromkeys(incoming) | {f"grad_{name}_dtype": torch.float32 for name in dtypes}
    totals: dict[str, Any] = dict.fromkeys(dtypes, 0)
    for name, grad in incoming.items():
        for index in range(grad.numel()):
            with torch._C._DisableFuncTorch():
                unit = (torch.arange(grad.numel(), device=grad.device) == index).to(grad.dtype).reshape(grad.shape)
                arguments = [(others | {name: unit}).get(each.name) for each in op.gradient.parameters]
                found = native.dispatch(op.gradient.name, arguments)
            for spec, each in zip(op.gradient.outputs, found, strict=True):
                if each is not None:
                    target = spec.name.removeprefix("grad_")
                    totals[target] = totals[target] + each * grad.reshape(-1)[index]
    return [totals[x.name].to(dtypes[x.name]) if x.name in dtypes else None for x in op.inputs]


def _restored_arguments(op: Op, operands: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Every input, without its history, and any attributes that must change with them."""
    assert op.backward is not None
    assert op.gradient is not None
    saved = {
        each.name: None if (t := operands[each.name]) is None else _widened(op, t.detach())
        for each in op.backward.saves
    }
    arguments = {spec.name: saved.get(spec.name) for spec in op.inputs}
    if op.backward.restores:
        arguments |= op.backward.restores(saved)
    # An axis that no operand has belongs to an output that no gradient reaches.
    known = {axes.name: (1,) for axes in op.axes} | dict(fake.known_extents(op.gradient, [*operands.values()], options))
    device = next(tensor.device for tensor in operands.values() if tensor is not None)
    for spec in op.inputs:
        if arguments[spec.name] is None and not spec.optional:
            zero = torch.zeros((), dtype=torch.float32, device=device)
            arguments[spec.name] = zero.expand(fake.shape_of(spec.shape, known))
    return arguments


def _as_kernel(op: Op, *arguments: Any) -> Any:
    # The dispatcher leaves out the last arguments where they have their defaults.
    named = dict(zip(op.arguments, arguments, strict=False))
    inputs, attrs = [named.get(spec) for spec in op.inputs], [named.get(attr, attr.default) for attr in op.attrs]
    results = outputs(op.name, inputs, attrs)
    return results[0] if len(results) == 1 else tuple(results) or None


def _on_each_sample(op: Op, info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
    """vmap's rule for an op whose formula cannot stand in for it."""
    overload, pairs = getattr(torch.ops.lightop, op.name).default, list(zip(arguments, axes, strict=True))
    results = [
        overload(*(x if axis is None else x.select(axis, i) for x, axis in pairs)) for i in range(info.batch_size)
    ]
    if len(op.outputs) == 1:
        return torch.stack(results), 0
    stacked = tuple(None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True))
    return stacked, tuple(None if each is None else 0 for each in stacked)


def _evaluated(op: Op, vocabulary: Stock, arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    spelled = dict(arguments)
    for attr in op.attrs:
        if attr.spelling:
            spelled |= attr.spelling(arguments)
    with torch._C._DisableAutocast():  # the function has already chosen the dtypes
        results = OP_FORMULAS[op.name](vocabulary, **spelled)
    return results if isinstance(results, tuple) else (results,)


def _widened(op: Op, tensor: Any) -> Any:
    """Kernels compute in float32."""
    return (
        stock.widened(tensor) if tensor is not None and tensor.dtype in calls.FLOATS and not op.reordering else tensor
    )


def _has_derivatives(op: Op) -> bool:
    """An op that rounds to integers, or reads them, must refuse a derivative rather than give zero."""
    integer_results = [
        source for y in op.outputs for source in y.dtype if isinstance(source, str) and source not in FLOATS
    ]
    has_only_floats = not integer_results and all(x.dtypes == FLOATS for x in op.inputs)
    return op.name in OP_FORMULAS and (op.backward is not None or has_only_floats)
