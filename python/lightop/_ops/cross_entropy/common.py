"""What the two functions do before and after their ops."""

import math
import re
from collections.abc import Sequence
from typing import Any

from lightop._core.arguments import choose, type_error
from lightop._core.backend import backend_of

from .declarations import Objective

_REDUCTIONS = {name: name for name in ("none", "sum", "mean")}


def check_reduction(function: str, reduction: str) -> None:
    choose(function, "reduction", reduction, _REDUCTIONS)


def require_tensors(function: str, **tensors: Any) -> None:
    for name, value in tensors.items():
        if not backend_of(value).is_tensor(value):
            raise type_error(function, name, "a tensor", value)


def renamed(error: Exception, function: str) -> Exception:
    """An op's refusal, in the name of the function that the user called."""
    return type(error)(re.sub(r"lightop\.cross_entropy\w*:", f"lightop.{function}:", str(error)))


def losses_of_terms(terms: Any, targets: Any, classes: int, objective: Objective) -> Any:
    options = objective.ignore_index, objective.label_smoothing, objective.z_loss
    return backend_of(terms).call("cross_entropy_of_terms", terms, targets, classes, *options)


def reduced(results: Sequence[Any], reduction: str) -> Any:
    """From an op's `losses`, `loss` and `count`."""
    return results[0] if reduction == "none" else results[1] if reduction == "sum" else results[1] / results[2].detach()


def check_targets(function: str, total: Any, targets: Any, classes: int, ignore_index: int) -> None:
    """The kernels make the loss NaN for a target that is no class, so only then are the targets searched."""
    tensors = backend_of(total).tensors
    value = tensors.values_at_hand(total)
    if value is None or not math.isnan(value.item()):
        return
    for row, target in enumerate(tensors.to_numpy(targets).reshape(-1).tolist()):
        if target != ignore_index and not 0 <= target < classes:
            raise ValueError(
                f"lightop.{function}: targets must be from 0 to {classes - 1}, or the ignored {ignore_index}, "
                f"got {target} in row {row}"
            )
