"""Hides a row op's [N, H, W, C] tensors from Inductor's choice of layouts.

Near a convolution, Inductor takes any four axes that are kept for backward to be an NCHW image, and copies them to
channels-last. The op needs its own strides, so both passes would copy them back. Five axes are left alone.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightop._core.declaration import Axes, Op, Shape
from lightop._ops import FAMILY_OF, OPS

from .native import dispatch

_FAMILIES = ("row_norm", "elementwise", "mlp")


def _runs(shape: Shape) -> list[Axes]:
    return [axes for axes in shape if isinstance(axes, Axes) and axes.variadic]


def _places_with_rows(op: Op) -> tuple[list[int], list[int]] | None:
    """Among its arguments and its outputs. None unless its only run of axes is one of rows."""
    shapes = [each.shape for each in op.inputs] + [each.shape for each in op.outputs]
    runs = {run for shape in shapes for run in _runs(shape)}
    if FAMILY_OF[op.name] not in _FAMILIES or [run.name for run in runs] != ["rows"]:
        return None
    arguments = [place for place, each in enumerate(op.parameters) if _runs(getattr(each, "shape", ()))]
    return arguments, [place for place, each in enumerate(op.outputs) if _runs(each.shape)]


_PLACES = {name: places for name, op in OPS.items() if (places := _places_with_rows(op))}


def dispatch_traced(op: str, arguments: Sequence[Any]) -> Any:
    if op not in _PLACES or not torch.is_grad_enabled():
        return dispatch(op, arguments)
    inputs, outputs = _PLACES[op]
    given = [place for place in inputs if place < len(arguments) and arguments[place] is not None]
    if not all([isinstance(arguments[place], Tensor) and arguments[place].dim() == 4 for place in given]):
        return dispatch(op, arguments)
    results = dispatch(
        op, tuple([each.unsqueeze(1) if place in given else each for place, each in enumerate(arguments)])
    )
    return tuple(
        [each.squeeze(1) if place in outputs and each is not None else each for place, each in enumerate(results)]
    )
