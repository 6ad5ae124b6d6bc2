"""The cross-entropy of a language model's head, whose logits are made a chunk at a time."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

from lightop._core.abi import dtype_name
from lightop._core.arguments import positive_integer, type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import FLOATS
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.splitting import SUMMED, UNSPLIT
from lightop._core.stock import Stock
from lightop._ops.common import has_shape

from .common import check_reduction, check_targets, losses_of_terms, reduced, renamed, require_tensors
from .declarations import INTEGERS, Objective
from .logits import as_peers_do, loss_formula, results_of_logits
from .schedules import ByClasses, ByTokens, sizes_of

__all__ = ["linear_cross_entropy"]

_NAME = "linear_cross_entropy"
# Logits of up to this share of the budget are one chunk, which needs no loop.
_ONE_CHUNK_IN = 32
# With fewer ignored tokens than this share, gathering the others costs more than it saves.
_WORTH_SKIPPING = 1 / 16


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    skip_ignored: bool = False,
    max_extra_bytes: int = 2**30,
) -> Tensor:
    """`cross_entropy(x @ weight.T + bias, targets)`, in about `max_extra_bytes` of memory beyond its gradients.

    `x` is `[..., width]` and `weight` is `[classes, width]`, or the `.T` of a Paddle layer's. The products leave out
    ignored tokens if the targets are on the host. `skip_ignored` does so for any, but waits for the device.
    """
    backend = backend_of(x)
    check_reduction(_NAME, reduction)
    _check_tensors(x, weight, targets, bias)
    budget = positive_integer(_NAME, "max_extra_bytes", max_extra_bytes)
    objective = Objective(ignore_index, label_smoothing, 0.0 if softcap is None else softcap, z_loss)
    _check_types(objective)

    dtype = backend.autocast_operand_dtype("matmul", x) or (x.dtype if x.dtype == weight.dtype else backend.FLOAT32)
    x = backend.cast(x, dtype)
    if not all([backend.stock.computes_in(each) for each in (x, weight, x if bias is None else bias)]):
        x, weight = backend.stock.widened(x), backend.stock.widened(weight)
        bias = None if bias is None else backend.stock.widened(bias)
    try:
        if not backend.chunking.can_loop((x, weight, bias, targets)):
            results = _composed(x, weight, bias, backend.tensors.sent_from_host(targets, x), objective)
        elif backend.splitting.layout(x) or backend.splitting.layout(weight):
            results = _on_parts(x, weight, bias, targets, objective, reduction, skip_ignored, budget)
        else:
            results = _in_chunks(x, weight, bias, targets, objective, reduction, skip_ignored, budget)
    except (TypeError, ValueError) as error:
        raise renamed(error, _NAME) from None
    check_targets(_NAME, results[1], targets, weight.shape[0], ignore_index)
    loss: Tensor = reduced(results, reduction)
    return loss


def _check_tensors(x: Any, weight: Any, targets: Any, bias: Any) -> None:
    tensors = {"x": x, "weight": weight, "targets": targets} | ({} if bias is None else {"bias": bias})
    require_tensors(_NAME, **tensors)
    for name, tensor in tensors.items():
        dtype, allowed = dtype_name(tensor.dtype), INTEGERS if name == "targets" else FLOATS
        if dtype not in allowed:
            raise TypeError(f"lightop.{_NAME}: {name} must be {', '.join(allowed[:-1])} or {allowed[-1]}, got {dtype}")
    if x.ndim == 0:
        raise ValueError(f"lightop.{_NAME}: x must have at least 1 axis, got 0")
    if weight.ndim != 2:
        raise ValueError(f"lightop.{_NAME}: weight must have 2 axes, classes and width, got {weight.ndim}")
    shapes = {"weight": [weight.shape[0], x.shape[-1]], "targets": list(x.shape)[:-1], "bias": [weight.shape[0]]}
    for name, tensor in tensors.items():
        if name != "x" and not has_shape(tensor, shapes[name]):
            raise ValueError(f"lightop.{_NAME}: {name} must have shape {shapes[name]}, got {list(tensor.shape)}")


def _check_types(objective: Objective) -> None:
    if not isinstance(objective.ignore_index, (int, Integral)):
        raise type_error(_NAME, "ignore_index", "an integer", objective.ignore_index)
    for name, value in zip(Objective._fields[1:], objective[1:], strict=True):
        if not isinstance(value, (float, Real)):
            raise type_error(_NAME, name, "a number", value)


def _logits(stock: Stock, x: Any, weight: Any, bias: Any) -> Any:
    return backend_of(x).chunking.linear(*[None if t is None else stock.cast(t, x.dtype) for t in (x, weight, bias)])


def _composed(x: Any, weight: Any, bias: Any, targets: Any, objective: Objective) -> Any:
    return results_of_logits(_logits(backend_of(x).stock, x, weight, bias), targets, objective)


def _in_chunks(
    x: Any, weight: Any, bias: Any, targets: Any, objective: Objective, reduction: str, may_wait: bool, budget: int
) -> Any:
    """As the op `cross_entropy`, but each row's loss is there only if the reduction is "none"."""
    backend, shape = backend_of(x), list(targets.shape)
    chunking = backend.chunking
    counted = _counted_rows(targets, objective.ignore_index, may_wait and _is_large(x, weight, budget))
    x, targets = backend.tensors.as_rows(x), backend.tensors.sent_from_host(targets, x)
    targets = backend.stock.viewable(targets).reshape([x.shape[0]])
    if counted is not None:
        rows = backend.tensors.from_numpy(counted.nonzero()[0], x)
        x, targets = chunking.rows_at(x, rows), chunking.rows_at(targets, rows)

    tensors = x, backend.stock.viewable(weight), None if bias is None else backend.stock.viewable(bias), targets
    by_tokens, wanted = ByTokens(objective, budget), [backend.wants_gradient(each) for each in tensors[:3]]
    # Before the incoming gradient is known, and any loss scale with it, small gradients would underflow in float16.
    can_go_early = reduction != "none" and any(wanted) and dtype_name(x.dtype) != "float16"
    if not _is_large(x, weight, budget):
        results = _composed(*tensors, objective)
    elif can_go_early and by_tokens.suits(sizes_of(x, weight), wanted[1]):
        count = backend.cast((targets != objective.ignore_index).sum(), backend.FLOAT32)
        # The mean of no tokens hands back an infinite gradient, which must not meet the zeros that are held.
        results = None, chunking.differentiated(by_tokens, (*tensors, None)).masked_fill(count == 0, 0.0), count
    else:
        by_classes = ByClasses(objective, budget, chunking.can_hold())
        terms = chunking.differentiated(by_classes, (*tensors, backend.stock.arange(weight.shape[0], x)))
        results = losses_of_terms(terms, targets, weight.shape[0], objective)

    if reduction != "none":
        return None, results[1], results[2]
    losses = results[0]
    if counted is not None:
        losses = backend.stock.library.cat([backend.stock.zeros([1], losses), losses])
        losses = chunking.rows_at(losses, backend.tensors.from_numpy(counted.cumsum() * counted, x))
    return backend.stock.with_viewable_gradient(losses.reshape(shape)), results[1], results[2]


def _is_large(x: Any, weight: Any, budget: int) -> bool:
    operand_bytes = 4 if x.dtype == backend_of(x).FLOAT32 else 2
    return bool(math.prod(list(x.shape)[:-1]) * weight.shape[0] * operand_bytes * _ONE_CHUNK_IN > budget)


def _counted_rows(targets: Any, ignore_index: int, may_wait: bool) -> Any:
    """A flat NumPy mask of the rows that are not ignored, or None where no row is to be left out."""
    backend = backend_of(targets)
    values = backend.tensors.values_at_hand(targets)
    if values is None and may_wait and backend.chunking.can_wait(targets):
        values = backend.tensors.to_numpy(targets)
    if values is None:
        return None
    counted = values.reshape(-1) != ignore_index
    return counted if 0 < counted.sum() <= counted.size * (1 - _WORTH_SKIPPING) else None


def _on_parts(
    x: Any, weight: Any, bias: Any, targets: Any, objective: Objective, reduction: str, may_wait: bool, budget: int
) -> Any:
    """Each dimension of the mesh keeps its split of the classes, or else of the tokens. No logits move."""
    backend = backend_of(x)
    splitting, rank = backend.splitting, x.ndim - 1
    for name, tensor in {"x": x, "weight": weight, "bias": bias}.items():
        if tensor is not None and not splitting.layout(tensor):
            raise TypeError(f"lightop.{_NAME}: {name} must be on a device mesh, since another argument is")
    classes = tuple([0 if axis == 0 else UNSPLIT for axis in splitting.layout(weight)])
    tokens = tuple(
        [a if 0 <= a < rank and c != 0 else UNSPLIT for a, c in zip(splitting.layout(x), classes, strict=False)]
    )

    def part(tensor: Any, own: tuple[int, ...], other: tuple[int, ...]) -> Any:
        gradient = tuple([axis if beside == UNSPLIT else SUMMED for axis, beside in zip(own, other, strict=True)])
        return None if tensor is None else splitting.part(tensor, own, gradient, x)

    own_x, own_targets = part(x, tokens, classes), part(targets, tokens, classes)
    parameters = part(weight, classes, tokens), part(bias, classes, tokens)
    if 0 not in classes:
        losses, *totals = _in_chunks(own_x, *parameters, own_targets, objective, reduction, may_wait, budget)
        summed = tuple([UNSPLIT if axis == UNSPLIT else SUMMED for axis in tokens])
        losses = None if losses is None else splitting.whole(losses, tuple(targets.shape), tokens, x)
        return losses, *[splitting.whole(total, (), summed, x) for total in totals]

    class_ids, rows = part(backend.stock.arange(weight.shape[0], x), classes, tokens), backend.tensors.as_rows(own_x)
    tensors = rows, *parameters, own_targets.reshape([rows.shape[0]]), class_ids
    terms = backend.chunking.differentiated(ByClasses(objective, budget, backend.chunking.can_hold()), tensors)
    parts = math.prod([ranks for ranks, axis in zip(splitting.mesh_shape(x), classes, strict=True) if axis == 0])
    layout = tuple([rank if own == 0 else axis for own, axis in zip(classes, tokens, strict=True)])
    terms = splitting.whole(terms.reshape([*own_targets.shape, 1, 4]), (*targets.shape, parts, 4), layout, x)
    return losses_of_terms(terms, targets, weight.shape[0], objective)


def _formula(
    stock: Stock, x: Any, weight: Any, targets: Any, bias: Any, skip_ignored: bool, max_extra_bytes: int, **options: Any
) -> Any:
    is_narrow = x.dtype == weight.dtype and stock.computes_in(x)
    return loss_formula(stock, _logits(stock, x if is_narrow else stock.widened(x), weight, bias), targets, **options)


def _arguments(make: Maker, shape: Extents) -> Arguments:
    """At tokens x width x classes."""
    tokens, width, classes = shape
    weight = make.constant((classes, width)) * width**-0.5
    weight.requires_grad = True
    return {"x": make.normal((tokens, width)), "weight": weight, "targets": make.integers((tokens,), 0, classes)}


def _in_little_memory(make: Maker, shape: Extents) -> Arguments:
    return _arguments(make, shape) | {"bias": make.normal(shape[2:]), "max_extra_bytes": 2 * shape[0] * shape[2]}


def _floor(shape: Extents, float_bytes: int) -> float:
    return 3 * (shape[0] + shape[2]) * shape[1] * float_bytes


FORMULAS = (
    Formula(
        linear_cross_entropy,
        _formula,
        *(
            Example(
                arguments,
                (600, 16, 700),
                (2048, 512, 32000),
                (3, 3),
                floor=_floor,
                variant=variant,
                needs_stock_arithmetic=True,
                for_peers=as_peers_do,
            )
            for arguments, variant in ((_arguments, ""), (_in_little_memory, "in chunks"))
        ),
        results=(),
    ),
)
