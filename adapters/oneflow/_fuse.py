"""Puts lightop's kernels into a OneFlow model."""

import functools
import itertools
from typing import Any, TypeVar

import oneflow as flow

from lightop._fuse.blocks.classes import proven_swap
from lightop._fuse.swap import Swap, qualified_name, stand_in, swap_again, swap_layers

from . import nn
from ._rules import Steps
from ._rules.parts import has_kernels

Model = TypeVar("Model")


def _from_rms_layer_norm(layer: Any) -> None:
    layer.normalized_shape, layer.eps, layer.elementwise_affine = (
        tuple(layer.weight.shape),
        layer.variance_epsilon,
        True,
    )
    _RMS_NORM.apply(layer)


def _lacks_kernels(layer: Any, x: Any) -> bool:
    return not has_kernels(x)


_RMS_NORM = stand_in(nn.RMSNorm, _lacks_kernels)
_SWAPS = {
    qualified_name(flow.nn.LayerNorm): stand_in(nn.LayerNorm, _lacks_kernels),
    qualified_name(flow.nn.GroupNorm): stand_in(nn.GroupNorm, _lacks_kernels),
    qualified_name(flow.nn.RMSNorm): _RMS_NORM,
    qualified_name(flow.nn.RMSLayerNorm): Swap(_from_rms_layer_norm),
}


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Fuses the model's norms, and the runs of layers that its code proves, in place, and returns it.

    Call it before building an `nn.Graph`. Parameters stay the same objects and `state_dict` keys do not
    change. `verbose` prints what was fused, what was left and why.
    """
    root: Any = model
    if not isinstance(root, flow.nn.Module):
        raise TypeError(f"lightop.optimize: model must be a oneflow.nn.Module, got {type(model).__name__}")

    def dtype_and_device(layer: Any) -> tuple[object, object]:
        parameter = next(itertools.chain(layer.parameters(), root.parameters()), flow.empty(0))
        return parameter.dtype, (parameter.placement if parameter.is_global else parameter.device).type

    swap_layers(root.named_modules(), _SWAPS.get, dtype_and_device, verbose, functools.partial(proven_swap, Steps))
    return model


def fuse_again(layer: Any, form: str) -> None:
    swap_again(layer, _SWAPS.get, functools.partial(proven_swap, Steps))
