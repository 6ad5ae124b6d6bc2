"""Puts lightop's kernels into a PyTorch model."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TypeVar

import torch

from lightop._fuse.swap import become, swap_again, swap_layers

from ._rules import find_swap
from ._rules.common.channels_last import CONV_FORMS, store_weights_channels_last

Model = TypeVar("Model", bound=torch.nn.Module)


def optimize(model: Model, *, verbose: bool = False) -> Model:
    """Fuses the layers and blocks that lightop knows, in place, and returns the model.

    Parameters stay the same objects and `state_dict` keys do not change. `verbose` prints what was
    fused, what was left and why.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"lightop.optimize: model must be a torch.nn.Module, got {type(model).__name__}")

    def dtype_and_device(layer: torch.nn.Module) -> tuple[object, object]:
        floats = (p for p in itertools.chain(layer.parameters(), model.parameters()) if p.is_floating_point())
        parameter = next(floats, torch.empty(0))
        # A model on the meta device has yet to choose one.
        return parameter.dtype, "cpu" if parameter.is_meta else parameter.device

    with _without_fsdp_classes(model), _keeping_fx_leaves(model):
        swap_layers(model.named_modules(), find_swap, dtype_and_device, verbose)
    return model


def fuse_again(layer: torch.nn.Module, form: str) -> None:
    if form:
        store_weights_channels_last(layer)
        become(CONV_FORMS[form])(layer)
    else:
        swap_again(layer, find_swap)


@contextlib.contextmanager
def _without_fsdp_classes(model: torch.nn.Module) -> Iterator[None]:
    """`fully_shard` gives a module a class made of its mixin and the module's own. Fused classes go beneath that."""
    sharded = [
        (layer, type(layer))
        for layer in model.modules()
        if len(type(layer).__bases__) == 2 and type(layer).__bases__[0].__name__ == "FSDPModule"
    ]
    for layer, wrapper in sharded:
        become(wrapper.__bases__[1])(layer)
    try:
        yield
    finally:
        for layer, wrapper in sharded:
            mixin, stock = wrapper.__bases__
            fused = type(layer)
            members = {name: value for name, value in vars(wrapper).items() if name != "forward"}
            become(wrapper if fused is stock else type(wrapper.__name__, (mixin, fused), members))(layer)


@contextlib.contextmanager
def _keeping_fx_leaves(model: torch.nn.Module) -> Iterator[None]:
    """torch.fx calls a layer instead of tracing it if its `__module__` is PyTorch's, so a swapped one keeps that."""
    builtin = [(layer, type(layer)) for layer in model.modules() if type(layer).__module__.startswith("torch.nn.")]
    yield
    for layer, stock in builtin:
        if type(layer) is not stock:
            layer.__module__ = stock.__module__
