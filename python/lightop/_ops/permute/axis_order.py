"""An order of axes in one integer, as common_kernels/runtime/axis_order.h reads it."""

import operator
from collections.abc import Sequence
from numbers import Integral

from lightop._core.abi import MAX_RANK
from lightop._core.arguments import type_error


def packed_order(dims: Sequence[int], rank: int) -> int:
    if not isinstance(dims, Sequence) or isinstance(dims, str):
        raise type_error("permute", "dims", "a sequence of integers", dims)
    if rank > MAX_RANK:
        raise ValueError(f"lightop.permute: x must have at most {MAX_RANK} axes, got {rank}")
    axes = []
    for dim in dims:
        if type(dim) is not int and (isinstance(dim, bool) or not isinstance(dim, Integral)):
            raise type_error("permute", "each of dims", "an integer", dim)
        axes.append(operator.index(dim) + (rank if dim < 0 else 0))
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"lightop.permute: dims must name each of the {rank} axes of x once, got {list(dims)}")
    order = 0
    for axis in reversed(axes):
        order = order << 4 | axis
    return order - (order >> 63 << 64)  # attributes are signed


def unpacked_order(order: int, rank: int) -> list[int]:
    return [order >> 4 * place & 15 for place in range(rank)]
