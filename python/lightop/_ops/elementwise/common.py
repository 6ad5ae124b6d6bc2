"""What the elementwise ops share."""

from __future__ import annotations

import functools

from lightop._core.declaration import Input, Shape
from lightop._core.formula import Example
from lightop._ops.common import TOKEN_ROWS


def operand(name: str, shape: Shape, optional: bool = False) -> Input:
    return Input(name, shape, optional=optional, differentiable=True)


example = functools.partial(Example, checked=(24, 3, 272), timed=TOKEN_ROWS)
