"""A twin has layers of its own and its model's tensors, so it can be fused while other threads use the model."""

import collections
import copy
import glob
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from lightop._fuse import models
from lightop._fuse.kit import EXCLUDED
from lightop.torch._kit import KIT

_CONTAINERS = (dict, collections.OrderedDict, list, set)
_SCALARS = (bool, int, float, str, type(None))
_OF_EVERY_LAYER = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
_STATE_DEPTH = 3
_FUSING = threading.Lock()


def has_own_hooks(layer: nn.Module) -> bool:
    """Those expect the layer itself, at every step. transformers leaves some behind that do nothing unless asked."""
    hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    is_hooked = any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
    return is_hooked or "forward" in vars(layer) or layer._compiled_call_impl is not None


def twin_of(model: nn.Module) -> Any:
    """In its stock classes."""
    twins = {layer: object.__new__(type(layer)) for layer in model.modules()}
    for layer, twin in twins.items():
        own = vars(twin)
        own.update({name: each.copy() if type(each) in _CONTAINERS else each for name, each in vars(layer).items()})
        own["_modules"] = {name: twins.get(part) for name, part in layer._modules.items()}  # type: ignore[arg-type]
        own["_forward_hooks"].clear()
        own.pop("_output_capturing_hooks_installed", None)
    with _FUSING:
        models.restore(KIT, twins[model])
    return twins[model]


def fuse(twin: Any, model: nn.Module) -> None:
    """Leaves the layers that the model's own `optimize` was told to."""
    excluded = [glob.escape(name) for name, layer in model.named_modules() if EXCLUDED in vars(layer)]
    with _FUSING, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "lightop.optimize")
        models.optimize(KIT, twin, False, excluded, True)


def own_configs(twin: Any) -> list[Any]:
    """Gives its layers copies of their configurations, and returns those."""
    copied: dict[int, Any] = {}
    for layer in twin.modules():
        for name, value in vars(layer).items():
            if isinstance(value, PreTrainedConfig):
                vars(layer)[name] = copy.deepcopy(value, copied)
    return [each for each in copied.values() if isinstance(each, PreTrainedConfig)]


class PythonState:
    """What the layers hold. A graph would not repeat a change to that."""

    def __init__(self, twin: Any) -> None:
        self._twin = twin
        self._values = self._read()

    def has_changed(self) -> bool:
        now = self._read()
        return len(now) != len(self._values) or not all(map(_is_same, now, self._values))

    def _read(self) -> list[Any]:
        seen: set[int] = set()
        held = [
            each for layer in self._twin.modules() for key, each in vars(layer).items() if key not in _OF_EVERY_LAYER
        ]
        return list(_leaves(held, _STATE_DEPTH, seen))


def _leaves(values: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    for value in values:
        yield value
        if not depth or isinstance(value, (*_SCALARS, Tensor)) or callable(value) or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | set | collections.deque):
            yield from _leaves(value, depth - 1, seen)
        else:
            members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            yield from _leaves(members.values(), depth - 1, seen)


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _SCALARS) and first == second)
