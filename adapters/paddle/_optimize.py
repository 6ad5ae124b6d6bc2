"""Puts lightop's kernels into a Paddle model."""

from typing import Any, TypeVar

import paddle

from .._layer_swap import Swap, become, qualified_name, swap_layers
from . import nn

Model = TypeVar("Model")

_SWAPS = {qualified_name(paddle.nn.LayerNorm): Swap(become(nn.LayerNorm))}


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Swaps the model's layer norms for lightop's, in place, and returns it. Call it before `to_static`.

    Parameters stay the same objects and `state_dict` keys do not change. `verbose` prints what was
    swapped, what was left and why.
    """
    root: Any = model
    if not isinstance(root, paddle.nn.Layer):
        raise TypeError(f"lightop.optimize: model must be a paddle.nn.Layer, got {type(model).__name__}")

    def dtype_and_device(layer: Any) -> tuple[object, object]:
        parameter = next(iter(layer.parameters() or root.parameters()), None)
        return (
            (paddle.get_default_dtype(), paddle.get_device())
            if parameter is None
            else (parameter.dtype, parameter.place)
        )

    swap_layers(root.named_sublayers(include_self=True), _SWAPS.get, dtype_and_device, verbose)
    return model
