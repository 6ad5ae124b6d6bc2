"""What can be known of a call, eagerly or while torch.compile or torch.jit traces it."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

_PLAIN_TYPES = frozenset({Tensor, Parameter, type(None)})


def constant(number: Any) -> Any:
    """Pins a compiled graph to the value."""
    if not is_dynamo_compiling() and isinstance(number, (int, float)):
        return number
    if isinstance(number, Tensor):  # an extent or a comparison of extents, under torch.jit.trace
        return operator.index(number)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def is_exporting() -> bool:
    """Whether the call is being recorded for a runtime that has no lightop: TorchScript's or ONNX's."""
    return _is_tracing() or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())


def device(tensor: Tensor) -> Any:
    return tensor.device


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device), as constants. A symbolic extent is None."""
    return tuple([None if t is None else (tuple(map(_if_constant, t.shape)), t.dtype, t.device) for t in tensors])


def describe_convolution(tensors: Sequence[Tensor | None], attrs: tuple[Any, ...]) -> tuple[Any, ...]:
    """As `describe`, with the attributes too. The verdict needs the parameters' extents, so it pins those."""
    if not is_dynamo_compiling() and _PLAIN_TYPES.issuperset(map(type, tensors)):
        if _is_tracing():
            return describe(tensors), attrs
        return tuple([None if t is None else (t.shape, t.dtype, t.device) for t in tensors]), attrs
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    def shape(tensor: Tensor, is_parameter: bool) -> tuple[Any, ...]:
        return tuple([guard_scalar(n) if is_parameter or has_static_value(n) else None for n in tensor.shape])

    described = [None if t is None else (shape(t, i in (1, 2)), t.dtype, t.device) for i, t in enumerate(tensors)]
    return tuple(described), tuple([guard_scalar(value) for value in attrs])


def _if_constant(extent: int) -> int | None:
    if not is_dynamo_compiling() and isinstance(extent, int):
        return extent
    if isinstance(extent, Tensor):
        return None
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    return int(guard_scalar(extent)) if has_static_value(extent) else None


def extents(tensor: Tensor) -> list[Any]:
    return list(tensor.shape)
