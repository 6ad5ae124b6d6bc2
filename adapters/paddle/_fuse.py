"""Puts lightop's kernels into a Paddle model."""

import functools
from typing import Any, TypeVar

import paddle

from lightop._fuse.blocks.classes import proven_swap
from lightop._fuse.swap import swap_again, swap_layers

from ._rules import SWAPS
from ._rules.steps import Steps

Model = TypeVar("Model")


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Fuses the layers and blocks that lightop knows or can prove, in place, and returns the model.

    Call it before `to_static`. Parameters stay the same objects and `state_dict` keys do not change. `verbose` prints
    what was fused, what was left and why.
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

    layers = root.named_sublayers(include_self=True)
    swap_layers(layers, SWAPS.get, dtype_and_device, verbose, functools.partial(proven_swap, Steps))
    return model


def fuse_again(layer: Any, form: str) -> None:
    swap_again(layer, SWAPS.get, functools.partial(proven_swap, Steps))
