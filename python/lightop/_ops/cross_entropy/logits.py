"""The cross-entropy of logits that exist."""

from __future__ import annotations

import math
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker, moves
from lightop._core.splitting import UNSPLIT
from lightop._core.stock import Stock

from .common import check_reduction, check_targets, losses_of_terms, reduced, renamed, require_tensors
from .declarations import Objective

__all__ = ["cross_entropy"]


def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy, in float32, of raw logits `[..., classes]` and integer targets `[...]`.

    `reduction` is "none", "sum" or "mean", which is over the targets that are not `ignore_index`. `softcap=c` first
    turns each logit into `c * tanh(logit / c)`. `z_loss` adds that many times the square of a row's log-sum-exp.
    """
    backend = backend_of(logits)
    check_reduction("cross_entropy", reduction)
    require_tensors("cross_entropy", logits=logits, targets=targets)
    targets = backend.tensors.sent_from_host(targets, logits)
    objective = Objective(ignore_index, label_smoothing, 0.0 if softcap is None else softcap, z_loss)
    try:
        results = results_of_logits(logits, targets, objective)
    except (TypeError, ValueError) as error:
        raise renamed(error, "cross_entropy") from None
    check_targets("cross_entropy", results[1], targets, logits.shape[-1], ignore_index)
    loss: Tensor = reduced(results, reduction)
    return loss


def results_of_logits(logits: Any, targets: Any, objective: Objective) -> Any:
    """Each row's loss, their sum and their count. A vocabulary that is split across devices stays so."""
    backend = backend_of(logits)
    parts = backend.splitting.parts(logits, logits.ndim - 1)
    if parts == 1:
        return backend.call("cross_entropy", logits, targets, *objective)
    classes, layout, placed = logits.shape[-1], backend.splitting.layout(logits), backend.splitting.placed
    rows = tuple([UNSPLIT if axis == logits.ndim - 1 else axis for axis in layout])
    columns = tuple([0 if axis == logits.ndim - 1 else UNSPLIT for axis in layout])
    ids, targets = [placed(backend.stock.arange(n, logits), columns) for n in (classes, parts)], placed(targets, rows)
    terms = backend.call("cross_entropy_terms", logits, targets, *ids, objective.ignore_index, objective.softcap)[0]
    return losses_of_terms(placed(terms, rows), targets, classes, objective)


def loss_formula(
    stock: Stock, logits: Any, targets: Any, reduction: str, natively: bool = False, **options: Any
) -> Any:
    """`natively` is for peers, whose examples have no more options than the frameworks' own function."""
    if not natively:
        return reduced(_results(stock, logits, targets, **options), reduction)
    rows, ids = stock.widened(logits).reshape([-1, logits.shape[-1]]), stock.cast(targets, stock.library.int64)
    loss = stock.functional.cross_entropy(rows, ids.reshape([-1]), reduction=reduction)
    return loss.reshape(list(targets.shape)) if reduction == "none" else loss


def _capped(stock: Stock, logits: Any, is_ignored: Any, softcap: float | None) -> Any:
    """An ignored row may hold anything."""
    logits = stock.widened(logits).masked_fill(is_ignored.unsqueeze(-1), 0.0)
    return (logits / softcap).tanh() * softcap if softcap else logits


def _at(stock: Stock, values: Any, columns: Any) -> Any:
    if backend_of(values).tracing.constant(values.shape[-1] == 0):
        return values.sum(-1)
    columns = stock.cast(columns, stock.library.int64).clip(0, values.shape[-1] - 1)
    return stock.gather(values, values.ndim - 1, columns.unsqueeze(-1)).squeeze(-1)


def _finished(stock: Stock, losses: Any, targets: Any, classes: int, ignore_index: int) -> tuple[Any, Any, Any]:
    is_wrong, is_ignored = stock.library.logical_or(targets < 0, targets >= classes), targets == ignore_index
    losses = losses.masked_fill(is_wrong, math.nan).masked_fill(is_ignored, 0.0)
    return losses, losses.sum(), stock.cast(targets != ignore_index, losses.dtype).sum()


def _results(
    stock: Stock,
    logits: Any,
    targets: Any,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
    for_backward: bool = False,
) -> tuple[Any, Any, Any]:
    logits = _capped(stock, logits, targets == ignore_index, softcap)
    logarithms = stock.functional.log_softmax(logits, -1)
    losses = surprise = -_at(stock, logarithms, targets)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - logarithms.mean(-1) * label_smoothing
    if z_loss:
        losses = losses + (_at(stock, logits, targets) + surprise).square() * z_loss
    return _finished(stock, losses, targets, logits.shape[-1], ignore_index)


# The two below serve only PyTorch, for second derivatives of a split vocabulary.


def _terms(
    stock: Stock, logits: Any, targets: Any, class_ids: Any, part_ids: Any, ignore_index: int, softcap: float
) -> Any:
    logits, count, parts = _capped(stock, logits, targets == ignore_index, softcap), part_ids.shape[0], []
    for part, ids in zip(logits.tensor_split(count, -1), class_ids.tensor_split(count), strict=True):
        lowest = stock.library.finfo(stock.library.float32).min
        largest = stock.functional.pad(part.detach(), (0, 1), value=lowest).amax(-1)
        at_target = part.masked_fill(ids != targets.unsqueeze(-1), 0.0).sum(-1)
        terms = largest, (part - largest.unsqueeze(-1)).exp().sum(-1), at_target, part.sum(-1)
        parts.append(stock.library.stack(terms, -1))
    return stock.library.stack(parts, -2)


def _of_terms(
    stock: Stock, terms: Any, targets: Any, class_count: int, ignore_index: int, label_smoothing: float, z_loss: float
) -> Any:
    tops, sums, at_target, totals = terms.masked_fill((targets == ignore_index)[..., None, None], 1.0).unbind(-1)
    largest = tops.detach().amax(-1)
    log_partition = (sums * (tops.detach() - largest.unsqueeze(-1)).exp()).sum(-1).log() + largest
    losses = log_partition - at_target.sum(-1) * (1 - label_smoothing) + log_partition.square() * z_loss
    if label_smoothing:
        losses = losses - totals.sum(-1) * (label_smoothing / class_count)
    return _finished(stock, losses, targets, class_count, ignore_index)


def as_peers_do(stock: Stock, arguments: Arguments) -> Arguments:
    has_options = any(arguments.get(name) for name in ("label_smoothing", "softcap", "z_loss"))
    return {"natively": not has_options}


def _arguments(make: Maker, shape: Extents) -> Arguments:
    return {"logits": make.normal(shape), "targets": make.integers(shape[:-1], 0, shape[-1]), "reduction": "none"}


_EXAMPLE = Example(_arguments, (24, 1031), (1024, 32000), (2, math.inf), floor=moves(3), for_peers=as_peers_do)
FORMULAS = (Formula(cross_entropy, loss_formula, _EXAMPLE, results=()),)
OP_FORMULAS = {"cross_entropy": _results, "cross_entropy_terms": _terms, "cross_entropy_of_terms": _of_terms}
