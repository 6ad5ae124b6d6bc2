"""What the elementwise ops share."""

from __future__ import annotations

import functools

from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Input, Shape
from lightop._core.formula import Example
from lightop._ops.common import TOKEN_ROWS


def operand(name: str, shape: Shape, optional: bool = False) -> Input:
    return Input(name, shape, optional=optional, differentiable=True)


def promoted(residual: Tensor, *addends: Tensor) -> Tensor:
    backend = backend_of(residual)
    dtype = backend.autocast_dtype("add", residual, *addends)
    return residual if dtype is None else backend.cast(residual, dtype)


example = functools.partial(Example, checked=(24, 3, 272), timed=TOKEN_ROWS)
