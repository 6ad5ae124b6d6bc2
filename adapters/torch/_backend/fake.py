"""Gives the operators shapes for tracing and for the meta device.

The core checks what is known and chooses the dtypes. Only the outputs' extents are worked out here, so that
symbolic ones stay symbolic.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from lightop._core import abi
from lightop._core.declaration import Axes, Op, Output, Shape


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


def _fake_outputs(op: Op, names: list[str], *arguments: Any) -> Any:
    named = dict(zip(names, arguments, strict=False))
    tensors = [named.get(spec.name) for spec in op.inputs]
    given = {attr.name: named[attr.name] for attr in op.attrs if attr.name in named}
    attrs = {name: 0 if isinstance(value, torch.SymInt) else value for name, value in given.items()}
    dtypes = abi.output_dtypes(op, [None if t is None else _tensor_type(t) for t in tensors], attrs)

    present = [(spec, tensor) for spec, tensor in zip(op.inputs, tensors, strict=False) if tensor is not None]
    first = present[0][1]
    known: dict[str, Any] = {attr.name: attr.default for attr in op.attrs} | attrs
    known |= {spec.name: tensor.shape for spec, tensor in present}
    for spec, tensor in present:
        if tensor.device != first.device:
            raise ValueError(
                f"lightop.{op.name}: {spec.name} must be on {first.device} like the other tensors, got {tensor.device}"
            )
        _bind(spec.shape, tuple(tensor.shape), known)
    known |= {axes.name: (axes.derived.value(known),) for axes in op.axes if axes.derived}
    if op.reordering:
        known |= op.reordering.missing_extents(known)

    def allocate(output: Output, dtype: str) -> torch.Tensor:
        shape = [n for axes in output.shape for n in ((axes,) if isinstance(axes, int) else known[axes.name])]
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
