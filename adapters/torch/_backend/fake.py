"""Gives the operators shapes for tracing and for the meta device.

The core checks what is known and chooses the dtypes. Only the outputs' extents are worked out here, so that
symbolic ones stay symbolic.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lightop._core import abi
from lightop._core.declaration import Axes, Op, Output, Shape
from lightop._core.expr import Known


def _bind(pattern: Shape, shape: tuple[int, ...], known: dict[str, Any]) -> None:
    start = 0
    for axes in pattern:
        count = len(shape) - len(pattern) + 1 if isinstance(axes, Axes) and axes.variadic else 1
        if isinstance(axes, Axes):
            known.setdefault(axes.name, shape[start : start + count])
        start += count


def _tensor_type(tensor: torch.Tensor) -> abi.TensorType:
    # Looking at a symbolic extent would pin the compiled graph to it.
    return abi.TensorType([n if isinstance(n, int) else None for n in tensor.shape], abi.dtype_name(tensor.dtype))


def output_dtypes(op: Op, tensors: Sequence[torch.Tensor | None], attrs: Known) -> list[str | None]:
    """Checks a call, too."""
    dtypes = abi.output_dtypes(op, [None if t is None else _tensor_type(t) for t in tensors], attrs)
    present = [(spec.name, t.device) for spec, t in zip(op.inputs, tensors, strict=True) if t is not None]
    for name, device in present:
        if device != present[0][1]:
            raise ValueError(
                f"lightop.{op.name}: {name} must be on {present[0][1]} like the other tensors, got {device}"
            )
    return dtypes


def known_extents(op: Op, tensors: Sequence[torch.Tensor | None], attrs: Known) -> Known:
    """Those of the op's axes and inputs by name, beside its attributes."""
    present = [(spec, tensor) for spec, tensor in zip(op.inputs, tensors, strict=True) if tensor is not None]
    known: dict[str, Any] = {attr.name: attr.default for attr in op.attrs} | dict(attrs)
    known |= {spec.name: tensor.shape for spec, tensor in present}
    for spec, tensor in present:
        _bind(spec.shape, tuple(tensor.shape), known)
    known |= {axes.name: (axes.derived.value(known),) for axes in op.axes if axes.derived}
    if op.reordering:
        known |= op.reordering.missing_extents(known)
    return known


def shape_of(pattern: Shape, known: Known) -> list[int]:
    return [n for axes in pattern for n in ((axes,) if isinstance(axes, int) else known[axes.name])]


def _fake_outputs(op: Op, names: list[str], *arguments: Any) -> Any:
    named = dict(zip(names, arguments, strict=False))
    tensors = [named.get(spec.name) for spec in op.inputs]
    given = {attr.name: named[attr.name] for attr in op.attrs if attr.name in named}
    attrs = {name: 0 if isinstance(value, torch.SymInt) else value for name, value in given.items()}
    dtypes, known = output_dtypes(op, tensors, attrs), known_extents(op, tensors, attrs)
    first = next(tensor for tensor in tensors if tensor is not None)

    def allocate(output: Output, dtype: str) -> torch.Tensor:
        shape = shape_of(output.shape, known)
        order = list(range(len(shape)))
        if output.channels_last and output.channels_last.value(known):
            order.append(order.pop(1))
        return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=first.device)

    outputs = tuple(allocate(t, dtype) if dtype else None for t, dtype in zip(op.outputs, dtypes, strict=True))
    return outputs[0] if len(outputs) == 1 else outputs or None


def register(namespace: str, ops: Iterable[Op]) -> None:
    for op in ops:
        overload = getattr(getattr(torch.ops, namespace), op.name).default
        names = [argument.name for argument in overload._schema.arguments]
        torch.library.register_fake(overload, functools.partial(_fake_outputs, op, names))
