"""Gives the operators shapes for tracing and for the meta device.

The core checks what is known and chooses the dtypes. Only the outputs' extents are worked out here, so that
symbolic ones stay symbolic.
"""

import functools
from typing import Any

import torch

from .. import _core
from .._ops import OPS
from .._ops.declaration import Axes, Op, Shape


def _bind(pattern: Shape, shape: tuple[int, ...], extents: dict[Axes | int, tuple[int, ...]]) -> None:
    start = 0
    for axes in pattern:
        count = len(shape) - len(pattern) + 1 if isinstance(axes, Axes) and axes.variadic else 1
        extents.setdefault(axes, shape[start : start + count])
        start += count


def _tensor_type(tensor: torch.Tensor) -> _core.TensorType:
    # Looking at a symbolic extent would pin the compiled graph to it.
    return _core.TensorType([n if isinstance(n, int) else None for n in tensor.shape], _core.dtype_name(tensor.dtype))


def _fake_outputs(op: Op, *arguments: Any) -> tuple[torch.Tensor | None, ...]:
    tensors = arguments[: len(op.inputs)]
    values = [0 if isinstance(value, torch.SymInt) else value for value in arguments[len(tensors) :]]
    attrs = {attr.name: value for attr, value in zip(op.attrs, values, strict=False)}
    dtypes = _core.output_dtypes(op, [None if t is None else _tensor_type(t) for t in tensors], attrs)

    present = [(spec, tensor) for spec, tensor in zip(op.inputs, tensors, strict=False) if tensor is not None]
    first = present[0][1]
    extents: dict[Axes | int, tuple[int, ...]] = {}
    for spec, tensor in present:
        if tensor.device != first.device:
            raise ValueError(
                f"lightop.{op.name}: {spec.name} must be on {first.device} like the other tensors, got {tensor.device}"
            )
        _bind(spec.shape, tuple(tensor.shape), extents)

    def allocate(pattern: Shape, dtype: str) -> torch.Tensor:
        shape = [n for axes in pattern for n in ((axes,) if isinstance(axes, int) else extents[axes])]
        return first.new_empty(shape, dtype=getattr(torch, dtype))

    return tuple(allocate(t.shape, dtype) if dtype else None for t, dtype in zip(op.outputs, dtypes, strict=True))


def register() -> None:
    for op in OPS.values():
        torch.library.register_fake(f"lightop::{op.name}", functools.partial(_fake_outputs, op))
