"""The shared steps of a fused block, on Paddle's layers."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base.dygraph.base import in_to_static_mode, to_static_mode_guard
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder

from lightop._fuse.blocks.steps import FusedSteps

from . import parts


def _as_one_operator(step: Callable[..., Any]) -> Any:
    """For to_static's bytecode translator, which would else cut the program at each of the step's checks."""

    def operator(*arguments: Any, **options: Any) -> Any:
        if paddle.in_dynamic_mode() or in_to_static_mode():
            return step(*arguments, **options)
        # The translator is inferring shapes, in a scratch program that does not know the parts' parameters.
        with to_static_mode_guard(True):
            result = step(*arguments, **options)
        _global_parameter_recorder.pop(paddle.static.default_main_program())
        return result

    return paddle.jit.marker.unified(operator)


class Steps(FusedSteps):
    _lightop_kit = parts
    _lightop_pair = _as_one_operator(FusedSteps._lightop_pair)
    _lightop_norm_add_act = _as_one_operator(FusedSteps._lightop_norm_add_act)
    _lightop_add = _as_one_operator(FusedSteps._lightop_add)
    _lightop_add_norm = _as_one_operator(FusedSteps._lightop_add_norm)


def dropped(dropout: Any, x: Any) -> Any:
    """`dropout(x)`, without the copy that Paddle makes in evaluation."""
    return dropout(x) if getattr(dropout, "training", True) or parts.kind(dropout) != "dropout" else x


class UnfusedSteps:
    """For a layer that knows that none of its steps pays, and so spares them their checks."""

    @staticmethod
    def _lightop_pair(first: Any, second: Any, x: Any) -> Any:
        return second(first(x))

    @staticmethod
    def _lightop_add(dropout: Any, x: Any, residual: Any) -> Any:
        return residual + dropped(dropout, x)

    @staticmethod
    def _lightop_add_norm(norm: Any, dropout: Any, x: Any, residual: Any, return_sum: bool = False) -> Any:
        total = residual + dropped(dropout, x)
        return (norm(total), total) if return_sum else norm(total)
