"""Knows whether hooks on saved tensors are set, which Paddle does not tell."""

import functools
from collections.abc import Callable
from typing import Any

from paddle.base import core

are_set = False  # for all threads, as the hooks are


def _noting(function: Callable[..., Any], sets_them: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def noted(*hooks: Any) -> Any:
        global are_set
        result, are_set = function(*hooks), sets_them
        return result

    return noted


core.eager.register_saved_tensors_hooks = _noting(core.eager.register_saved_tensors_hooks, True)
core.eager.reset_saved_tensors_hooks = _noting(core.eager.reset_saved_tensors_hooks, False)
