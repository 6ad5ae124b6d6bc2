"""Asks the teller whether a block's own kernels beat the framework's matmuls with a separate activation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from lightop._core import abi
from lightop._core.backend import backend_of, constant_in_graphs

from . import declarations

_DECLARED = {op.name: op for op in declarations.OPS}


def runs_as_op(op: str, tensors: Sequence[Any], numbers: Sequence[Any]) -> bool:
    """A call that is invalid or empty goes to the op too, which says why, or takes it where frameworks do not."""
    backend = backend_of(tensors[0])
    for tensor in tensors:
        if tensor is not None and not backend.is_tensor(tensor):
            return True
    if tensors[0] is None or not _composing_pays(op, backend.tracing.describe(tensors), _trains(tensors)):
        return True
    are_usable = all([isinstance(number, Real) and -math.inf < float(number) < math.inf for number in numbers])
    return not are_usable or not backend.stock.computes_in(tensors[0])


def is_fast(op: str, tensors: Sequence[Any], dtype: Any) -> bool:
    """Whether the call is valid with x in that dtype, and the op's kernels win."""
    (shape, _, device), *others = backend_of(tensors[0]).tracing.describe(tensors)
    return _is_fast(op, ((shape, dtype, device), *others), _trains(tensors))


def multiplies_in(dtype: Any, x: Any, parameters: Sequence[Any]) -> bool:
    """Whether stock layers would."""
    if (narrow := backend_of(x).autocast_operand_dtype("matmul", x)) is not None:
        return bool(narrow == dtype)
    return all([each is None or each.dtype == dtype for each in (x, *parameters)])


def fast_op(name: str, dtype: Any, x: Any, parameters: Sequence[Any], layouts: Sequence[bool]) -> str | None:
    """The op for weights that are [in, out] or not. None unless it wins, and stock code would multiply in `dtype`."""
    if (any(layouts) and not all(layouts)) or not multiplies_in(dtype, x, parameters):
        return None
    name += declarations.SUFFIXES["in_out" if layouts[0] else "out_in"]
    return name if is_fast(name, (x, *parameters), dtype) else None


def has_fast_kernels() -> bool:
    """Whether any call can be fast on this machine."""
    matrix = (None, None), "bfloat16", "cuda"
    return _is_fast("gated_mlp", (matrix,) * 4, True)


def _trains(tensors: Sequence[Any]) -> bool:
    return backend_of(tensors[0]).stock.may_need_gradient(tensors)


@constant_in_graphs
def _composing_pays(op: str, tensors: tuple[Any, ...], trains: bool) -> bool:
    return _ask_teller(op, tensors, trains) is False


@constant_in_graphs
def _is_fast(op: str, tensors: tuple[Any, ...], trains: bool) -> bool:
    return _ask_teller(op, tensors, trains) is True


@functools.lru_cache(maxsize=4096)
def _ask_teller(op: str, tensors: tuple[Any, ...], trains: bool) -> bool | None:
    """Given each tensor's (shape, dtype, device). None for a call that only the op can take or refuse."""
    if any(tensor and (0 in tensor[0] or tensor[2] != tensors[0][2]) for tensor in tensors):
        return None
    types = [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors]
    attrs = {"for_backward": trains} | {attr.name: 0 for attr in _DECLARED[op].attrs if attr.required}
    verdict = abi.tell(_DECLARED[op], types, attrs, abi.device_kind(tensors[0][2]))
    return bool(verdict.profitable) if verdict.supported else None
