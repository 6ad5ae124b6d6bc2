"""The shared steps of a fused block, on Paddle's layers."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.dygraph.base import to_static_mode_guard

from ..._blocks.steps import FusedSteps
from . import parts


def _as_one_operator(step: Callable[..., Any]) -> Any:
    """For to_static's bytecode translator, which would else cut the program at each of the step's checks."""

    def operator(*arguments: Any, **options: Any) -> Any:
        if paddle.in_dynamic_mode():
            return step(*arguments, **options)
        with to_static_mode_guard(True):  # without it, parameters stay eager tensors while shapes are inferred
            return step(*arguments, **options)

    return paddle.jit.marker.unified(operator)


class Steps(FusedSteps):
    _lightop_kit = parts
    _lightop_pair = _as_one_operator(FusedSteps._lightop_pair)
    _lightop_norm_add_act = _as_one_operator(FusedSteps._lightop_norm_add_act)
    _lightop_add = _as_one_operator(FusedSteps._lightop_add)
    _lightop_add_norm = _as_one_operator(FusedSteps._lightop_add_norm)
