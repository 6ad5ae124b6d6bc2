"""Where `optimize` finds a cross-entropy: of logits as they are, and with `keep_logits=False` of a whole head."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.backend import constant_in_graphs
from lightop._core.break_evens import break_even
from lightop._core.patterns import DROPS_LOGITS, Node, anything, either, fusion, number, op, output, tagged, tensor
from lightop._ops.spellings import X, linear

from .declarations import INTEGERS
from .linear import linear_cross_entropy
from .logits import cross_entropy

WITHOUT_LOGITS = "head + cross-entropy, without logits"
LOGITS = tensor("logits")

_PRODUCT = linear(X, "head")
_SCALED = either(_PRODUCT * number("factor"), _PRODUCT / number("divisor"), _PRODUCT)
HEAD = output("returned", either(op("tanh", _SCALED / number("cap")) * number("cap_again"), _SCALED))


def _as_rows(logits: Node) -> Node:
    return either(op("reshape", logits, anything("shape")), tagged(op("rows", logits), shape=(-1, None)), logits)


def _loss_of(logits: Node) -> Node:
    options = "targets", "ignore_index", "reduction", "smoothing", "is_paddles"
    return op("cross_entropy", _as_rows(logits), *map(anything, options))


def _shifted(logits: Node) -> Node:
    some = op("item", logits, anything("index"))
    return either(op("contiguous", some), some, logits)


def is_only_returned(found: Mapping[str, Any]) -> bool:
    """Whether nothing outside the match would miss the logits."""
    return all(map(_only_returns, found["returned_readers"]))


def _only_returns(reader: Any) -> bool:
    kinds = [value.op for value in reader.results]
    if kinds == ["tuple"]:
        return all(map(_only_returns, reader.results[0].users()))
    return kinds == ["only_returned"] or str(reader.lines[0]).startswith("return ")


def _accepts(kit: Any, shape: list[Any], targets: Any, reduction: Any, smoothing: Any, is_paddles: bool) -> bool:
    """`shape` is that of the logits. PyTorch and OneFlow have the classes on axis 1."""
    if not kit.backend.is_tensor(targets) or dtype_name(targets.dtype) not in INTEGERS:
        return False
    if reduction not in ("none", "sum", "mean") or not 0 <= smoothing <= 1 or len(shape) < 2:
        return False
    if is_paddles:
        return smoothing == 0 and list(targets.shape) in (shape[:-1], [*shape[:-1], 1])
    return len(shape) == 2 and list(targets.shape) == shape[:1]


def _taken(kit: Any, loss: Any, dtype: Any, targets: Any, rank: int, is_paddles: bool, **options: Any) -> Any:
    """`loss(targets, **options)`, by the conventions of the stock function. `rank` is that of the logits."""
    if not is_paddles:
        return kit.cast(loss(targets, **options), dtype)
    has_column, reduction, ignore_index = targets.ndim == rank, options["reduction"], options["ignore_index"]
    result = loss(
        targets.squeeze(-1) if has_column else targets,
        **{**options, "reduction": "none" if reduction == "none" else "sum"},
    )
    if reduction == "mean":  # which counts ignored rows too if their index is negative
        counted = targets != ignore_index if ignore_index >= 0 else targets == targets
        result = result / kit.cast(counted, kit.FLOAT32).sum().clip(1)
    return kit.cast(result.unsqueeze(-1) if has_column and reduction == "none" else result, dtype)


def _rows_shape(own: list[Any], shape: Any) -> list[Any] | None:
    """That of the logits once the stock code has reshaped them. None unless that only merges their leading axes."""
    if shape is None:
        return own
    rows = -1 if any([extent < 0 for extent in own[:-1]]) else math.prod(own[:-1])
    is_rows = isinstance(shape, (tuple, list)) and len(shape) == 2 and len(own) > 0
    return [rows, own[-1]] if is_rows and shape[0] in (-1, rows) and shape[1] in (None, own[-1]) else None


@constant_in_graphs
def _smallest(framework: str) -> float:
    return _cached_break_even("cross_entropy", framework, "cpu")


_cached_break_even = functools.cache(break_even)


@fusion("cross-entropy", _loss_of(LOGITS))
def loss_of_logits(
    kit: Any,
    layer: Any,
    dtype: Any,
    logits: Any,
    targets: Any,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    is_paddles: bool,
    shape: Any = None,
) -> Any:
    rows = _rows_shape(list(logits.shape), shape)
    if rows is None or kit.backend.splitting.layout(logits):
        return None
    is_small = all([extent >= 0 for extent in rows]) and math.prod(rows) < _smallest(kit.library.__name__)
    if is_small or not _accepts(kit, rows, targets, reduction, smoothing, is_paddles):
        return None
    loss = functools.partial(cross_entropy, logits if shape is None else kit.backend.tensors.as_rows(logits))
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": smoothing}
    return _taken(kit, loss, dtype, targets, len(rows), is_paddles, **options)


def head_loss(
    kit: Any,
    layer: Any,
    x: Any,
    head_weight: Any,
    head_is_in_out: bool,
    head_bias: Any = None,
    factor: float = 1,
    divisor: float = 1,
    cap: float | None = None,
    cap_again: float | None = None,
    returned_dtype: Any = None,
    wants_returned: bool = False,
) -> Any:
    """`loss(targets, **options)` for what `HEAD` matched, with targets of any shape. None if logits must be made."""
    if DROPS_LOGITS not in vars(layer) or not layer.training or cap != cap_again or not (cap is None or cap > 0):
        return None
    if head_weight.ndim != 2 or kit.backend.splitting.layout(x) or kit.backend.splitting.layout(head_weight):
        return None

    def loss(targets: Any, **options: Any) -> Any:
        rows, bias, scale = kit.backend.tensors.as_rows(x), head_bias, factor / divisor
        if scale != 1:
            rows, bias = rows * scale, None if bias is None else bias * scale
        weight, flat = head_weight.T if head_is_in_out else head_weight, targets.reshape([-1])
        result = linear_cross_entropy(rows, weight, flat, bias, softcap=cap, skip_ignored=True, **options)
        return result.reshape(kit.backend.tracing.extents(targets)) if result.ndim else result

    return loss


@fusion(WITHOUT_LOGITS, _loss_of(_shifted(HEAD)), is_only_returned)
def loss_of_head(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    targets: Any,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    is_paddles: bool,
    shape: Any = None,
    index: Any = None,
    **head: Any,
) -> Any:
    if index is not None:
        if not isinstance(index, tuple) or not all([each is ... or isinstance(each, slice) for each in index]):
            return None
        if (... in index or len(index) >= x.ndim) and index[-1] is not ... and index[-1] != slice(None):
            return None  # it would choose classes
        x = x[index]
    rows = _rows_shape([*x.shape[:-1], head["head_weight"].shape[-1 if head["head_is_in_out"] else 0]], shape)
    loss = head_loss(kit, layer, x, **head)
    if loss is None or rows is None or not _accepts(kit, rows, targets, reduction, smoothing, is_paddles):
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": smoothing}
    result = _taken(kit, loss, dtype, targets, len(rows), is_paddles, **options)
    return (result, None) if head["wants_returned"] else result
