"""Under autocast, a block's weights are cast in one launch as it begins, and their gradients in one as it ends.

Its first call shows which of them autocast casts. A wrong guess later costs only time.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch.jit import ScriptModule
from torch.utils.weak import WeakIdKeyDictionary

from lightop._fuse import source

from ._backend import native
from ._eager import is_plain
from ._rules.common.support import has_kernels

# A larger layer is left to its parts. Its gradients would all wait for the last, and DDP could not send them early.
_MOST_PARTS = 48
_WEIGHTS, _UNTRACKED = {"weight", "bias", "parameters"}, {"data", "detach", "no_grad", "set_grad_enabled"}


class _Plan(NamedTuple):
    """Each is a name in an earlier part. The layer itself is part 0."""

    parts: list[tuple[int, str, type]]
    weights: list[tuple[int, str]]


_plans: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


def call_with_weights_lowered(layer: Any, method: Callable[..., Any], arguments: Any, options: Any) -> Any:
    plan = _plans.get(layer)
    if plan is not None and plan.weights:
        _lower(layer, plan)
    result = method(layer, *arguments, **options)
    if plan is None:
        _plans[layer] = _plan_for(layer)
    return result


def _lower(layer: Any, plan: _Plan) -> None:
    parts = [layer]
    for owner, name, cls in plan.parts:
        parts.append(part := parts[owner]._modules.get(name))
        if type(part) is not cls or not is_plain(part, cls):  # a hook may change any weight, or fetch its own
            _plans.pop(layer, None)
            return
    native.lower_weights([parts[owner]._parameters.get(name) for owner, name in plan.weights])


def _plan_for(layer: Any) -> _Plan:
    parts, plan = [layer], _Plan([], [])
    for index, part in enumerate(parts):
        if len(parts) > _MOST_PARTS or _may_edit_weights(part.__class__):
            return _Plan([], [])
        own = [name for name, each in part._parameters.items() if has_kernels(each) and native.is_lowered(each)]
        plan.weights.extend((index, name) for name in own)
        for name, child in part._modules.items():
            if child is not None:
                if isinstance(child, ScriptModule) or not is_plain(child, type(child)):
                    return _Plan([], [])
                parts.append(child)
                plan.parts.append((index, name, type(child)))
    return plan if len(plan.weights) > 1 else _Plan([], [])


@functools.lru_cache(maxsize=4096)
def _may_edit_weights(cls: Any) -> bool:
    """Whether its code may write to a weight in the middle of a call, as one that clips them does."""
    for base in (each for each in cls.__mro__ if not each.__module__.startswith("torch.")):
        for name, method in vars(base).items():
            if isinstance(method, FunctionType) and not any(word in name for word in ("init", "reset", "load")):
                *decorators, function = source.decorators_of(method)
                names = set(function.__code__.co_names)
                if names & _WEIGHTS and (
                    names & _UNTRACKED or any("ctx_factory" in d.__code__.co_freevars for d in decorators)
                ):
                    return True
    return False
