"""What can be known of a call, eagerly or while torch.compile traces it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling


def constant(number: Any) -> Any:
    """Pins a compiled graph to the value."""
    if not is_dynamo_compiling() and isinstance(number, (int, float)):
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)


def device(tensor: Tensor) -> Any:
    return tensor.device


def describe(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """Each tensor's (shape, dtype, device), as constants. A symbolic extent is None."""
    return tuple([None if t is None else (tuple(map(_if_constant, t.shape)), t.dtype, t.device) for t in tensors])


def _if_constant(extent: int) -> int | None:
    if not is_dynamo_compiling() and isinstance(extent, int):
        return extent
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    return int(guard_scalar(extent)) if has_static_value(extent) else None


def extents(tensor: Tensor) -> list[Any]:
    return list(tensor.shape)
