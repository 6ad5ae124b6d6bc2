"""What a plan is made of. Each step replaces one of a list of tensors, which starts as the operands.

`kit` is an adapter's `_einsum_steps`. Strides decide only which steps are chosen: a plan is right for any.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from .axes import Labels

Groups = tuple[Labels, ...]  # the labels merged into each axis of a tensor; an axis of extent 1 has none


@dataclass(frozen=True)
class Step:
    slot: int
    axes: Groups  # of its result

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Shaped(Step):
    shape: tuple[Any, ...]

    def resized(self, extents: Mapping[str, Any]) -> "Shaped":
        return replace(self, shape=shape_of(self.axes, extents))


def shape_of(axes: Groups, extents: Mapping[str, Any]) -> tuple[Any, ...]:
    # Starting from 1 would add a multiplication to a traced program.
    return tuple(math.prod(map(extents.__getitem__, axis[1:]), start=extents[axis[0]]) if axis else 1 for axis in axes)


@dataclass(frozen=True)
class Reshape(Shaped):
    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.reshape(tensors[self.slot], self.shape)


@dataclass(frozen=True)
class Zeros(Shaped):
    """The result where some extent is 0. It still depends on the operands, so that they get gradients."""

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.zeros_from(tensors, self.shape)


@dataclass(frozen=True)
class View(Step):
    dims: tuple[int, ...]

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.view(tensors[self.slot], self.dims)


@dataclass(frozen=True)
class Copy(Step):
    dims: tuple[int, ...]

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.permute(tensors[self.slot], self.dims)


@dataclass(frozen=True)
class Diagonal(Step):
    """It becomes the last axis."""

    first: int
    second: int

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.diagonal(tensors[self.slot], 0, self.first, self.second)


@dataclass(frozen=True)
class Sum(Step):
    dims: tuple[int, ...]
    summed: Labels

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.sum_over(tensors[self.slot], self.dims)


@dataclass(frozen=True)
class Product(Step):
    left: int
    right: int

    def take(self, tensors: list[Any]) -> tuple[Any, Any]:
        """Lets go of the factors, so that their memory is free for later steps."""
        factors = tensors[self.left], tensors[self.right]
        tensors[self.left] = tensors[self.right] = None
        return factors


@dataclass(frozen=True)
class Multiply(Product):
    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.multiply(*self.take(tensors))


@dataclass(frozen=True)
class Matmul(Product):
    """One factor may lack the batch axes, and is then used for every matrix of the other."""

    transpose_left: bool
    transpose_right: bool
    summed: Labels

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.matmul(*self.take(tensors), self.transpose_left, self.transpose_right)


@dataclass(frozen=True)
class GuardGradient(Step):
    """Where products are handed on as views, their gradients come back in any layout, which matmul may not read."""

    batch_rank: int
    row_rank: int

    def run(self, kit: Any, tensors: list[Any]) -> Any:
        return kit.guard_gradient(tensors[self.slot], self.batch_rank, self.row_rank)
