"""Where `optimize` uses the softmax: on scores that `attention` cannot take, as when code reads their probabilities."""

import math
from collections.abc import Mapping
from typing import Any

from lightop._core.patterns import Node, anything, either, fusion, number, op, tensor
from lightop._ops.attention.patterns import is_mask_of
from lightop._ops.attention.payoff import broadcasts_to
from lightop._ops.spellings import X, are_numbers, dropout, dropped, filled, scaled

from .ops import scale_mask_softmax_dropout

_TRAITS: dict[str, Any] = {"replays": True, "keeps_result": True, "only_reads": ("other",)}
_LEAST_KEYS = 16  # on the CPU, the framework's may be faster on shorter rows


def _softmax(scores: Node) -> Node:
    """Perhaps cast to the dtype of `other`, which is usually q or v."""
    weights = op("softmax", scores, number("axis"))
    return either(weights, op("cast", weights, op("dtype", tensor("other"))))


def _scores() -> Node:
    logits = scaled(X)
    return filled(either(logits + tensor("bias"), op("add_if_given", logits, anything("bias")), logits))


def _gains(found: Mapping[str, Any]) -> bool:
    """A finite fill gives weight to a query's keys if all are hidden, which the kernel would not."""
    prepares = any(name in found for name in ("scale", "divisor", "bias", "fill"))
    fill = found["fill"].value if "fill" in found else -math.inf
    return prepares and are_numbers(fill) and fill == -math.inf


@fusion("scale + mask + softmax + dropout", dropped(_softmax(_scores())), _gains, **_TRAITS)
@fusion("softmax + dropout", dropout(_softmax(X)), **_TRAITS)
def _probabilities(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    axis: int,
    scale: Any = 1.0,
    divisor: Any = 1.0,
    bias: Any = None,
    hidden: Any = None,
    fill: Any = -math.inf,
    other: Any = None,
    p: Any = 0.0,
    training: Any = False,
) -> Any:
    # A compiler fuses all this with its neighbours, and Paddle's inference passes look for the stock operators.
    if kit.is_traced() or len(x.shape) < 3 or axis not in (-1, len(x.shape) - 1):
        return None
    if x.shape[-1] < _LEAST_KEYS or not kit.pays("dropout", layer, x):
        return None
    if not are_numbers(scale, divisor, fill, p) or divisor == 0 or not math.isfinite(scale / divisor):
        return None
    if fill != -math.inf or kit.backend.stock.weighs_infinite_rows(x):
        return None
    if bias is not None and not (kit.takes(bias) and broadcasts_to(bias, x.shape)):
        return None
    if hidden is not None and not is_mask_of(kit, hidden, x.shape):
        return None
    if bias is None and hidden is None and scale == divisor and not (training and p):
        return None  # the framework's softmax is as fast alone
    options = {"scale": scale / divisor, "bias": bias, "p": p, "training": training}
    return scale_mask_softmax_dropout(x, hidden, out_dtype=dtype, **options)
