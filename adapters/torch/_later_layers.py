"""Fuses the adapters that PEFT puts into a model after `optimize` has seen it."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.nn.modules.module import register_module_module_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from lightop._fuse import models
from lightop._fuse.kit import EXCLUDED

from ._kit import KIT

# Each optimised layer, with a weak reference to the one that holds it, or None.
_HOLDERS = WeakIdKeyDictionary()


def watch(layers: Any) -> None:
    _listen()
    for layer in layers:
        _HOLDERS.setdefault(layer, None)
        for child in layer.children():
            _HOLDERS[child] = weakref.ref(layer)


def unwatch(layers: Any) -> None:
    for layer in layers:
        _HOLDERS.pop(layer, None)


@functools.cache
def _listen() -> None:
    # The hook also sees the compiler's own half-built modules, on which compiling it fails. torch.compiler.disable
    # would import the compiler, and break the graph of a forward that builds a module.
    set_code_exec_strategy(_on_new_part.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    register_module_module_registration_hook(_on_new_part)


def _on_new_part(holder: nn.Module, name: str, part: nn.Module | None) -> None:
    if not type(part).__module__.startswith("peft.") or holder not in _HOLDERS:
        return
    replaced = holder._modules.get(name)
    if replaced is not None and EXCLUDED not in vars(replaced) and EXCLUDED not in vars(holder):
        holder._modules[name] = part  # PyTorch is about to, and the holders' guards must see it
        models.follow_new_part(KIT, part, list(_holders_from(holder)))


def _holders_from(layer: Any) -> Iterator[Any]:
    while layer is not None:
        yield layer
        reference = _HOLDERS.get(layer)
        layer = None if reference is None else reference()
