"""Two ways to take the loss of `x @ weight.T + bias` and its gradients in bounded memory, on the framework's matmuls.

A logit's gradient needs its whole row, and the weight's gradient needs every row. Chunks of tokens meet the first need,
but must keep a float32 sum the size of the weight. Blocks of classes meet the second, but must make again the logits
that they had no room to keep.

Both take `x [tokens, width]`, in the dtype that the products are to have, then the weight, the bias, the targets and
the ids of the weight's classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lightop._core.backend import backend_of

from .declarations import Objective

# A matmul's tiles divide runs that are multiples of this.
_TILE = 256
# Longer chunks are no faster. On a GPU they must be long enough to hide the traffic of the float32 sum.
_MOST_TOKENS = {True: 4096, False: 512}
_FEWEST_TOKENS = {True: 1536, False: 128}
_BLOCKS_IN_BUDGET = 8


class Sizes(NamedTuple):
    tokens: int
    classes: int
    width: int
    operand_bytes: int
    weight_bytes: int
    casts_weight: bool
    is_on_gpu: bool

    @property
    def logits(self) -> int:
        return self.tokens * self.classes * self.operand_bytes


def sizes_of(x: Any, weight: Any) -> Sizes:
    backend = backend_of(x)
    operand_bytes, weight_bytes = [4 if each.dtype == backend.FLOAT32 else 2 for each in (x, weight)]
    classes, width = weight.shape
    return Sizes(x.shape[0], classes, width, operand_bytes, weight_bytes, x.dtype != weight.dtype, bool(x.is_cuda))


def _runs(count: int, longest: int) -> list[tuple[int, int]]:
    """As few as can be, and nearly equal."""
    unit = _TILE if longest >= _TILE else 1
    runs = max(-(-count // max(longest // unit * unit, 1)), 1)
    length = max(-(-count // (runs * unit)) * unit, 1)
    return [(start, min(start + length, count)) for start in range(0, count, length)]


def _cast(tensor: Any, like: Any) -> Any:
    return None if tensor is None else backend_of(like).cast(tensor, like.dtype)


class ByTokens(NamedTuple):
    """Gives the sum of the losses. Forward makes the gradients too, in three products, and backward scales them."""

    objective: Objective
    budget: int

    def _room_for_tokens(self, sizes: Sizes, trains_weight: bool) -> int:
        elements = sizes.classes * sizes.width
        weights = elements * (trains_weight * (4 - sizes.weight_bytes) + sizes.casts_weight * sizes.operand_bytes)
        rows = sizes.tokens * sizes.width * (4 - sizes.operand_bytes)
        return (self.budget - weights - rows) // (sizes.classes * sizes.operand_bytes)

    def suits(self, sizes: Sizes, trains_weight: bool) -> bool:
        if not trains_weight:
            return self._room_for_tokens(sizes, False) >= _FEWEST_TOKENS[False]
        sums = 4 * sizes.classes * sizes.width  # which a narrow gradient is made from, and so lies beside
        if sizes.logits <= sums or (sizes.weight_bytes < 4 and sums > self.budget):
            return False
        return self._room_for_tokens(sizes, True) >= _FEWEST_TOKENS[sizes.is_on_gpu]

    def composed(self, tensors: Sequence[Any]) -> Any:
        x, weight, bias, targets, _ = tensors
        backend = backend_of(x)
        logits = backend.stock.functional.linear(x, _cast(weight, x), _cast(bias, x))
        return backend.call("cross_entropy", logits, targets, *self.objective)[1]

    def forward(self, tensors: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, list[Any]]:
        x, weight, bias, targets, _ = tensors
        backend, sizes = backend_of(x), sizes_of(x, weight)
        chunking, float32 = backend.chunking, backend.FLOAT32
        weight, bias = _cast(weight, x), _cast(bias, x)
        longest = min(self._room_for_tokens(sizes, wanted[1]), _MOST_TOKENS[sizes.is_on_gpu], -(-sizes.tokens // 2))
        losses, of_x, of_weight, of_bias = [], [], None, None
        for start, end in _runs(sizes.tokens, longest):
            gradient = chunking.linear(x[start:end], weight, bias)
            losses.append(backend.call("cross_entropy_in_place", gradient, targets[start:end], *self.objective)[0])
            if wanted[0]:
                of_x.append(chunking.product(gradient, weight, float32))
            if wanted[1]:
                of_weight = chunking.product(gradient, x[start:end], float32, transpose_a=True, total=of_weight)
            if wanted[2]:
                of_bias = chunking.column_sums(gradient) + (0 if of_bias is None else of_bias)
            del gradient  # before the next is made
        joined = backend.stock.library.cat
        return joined(losses).sum(), [g for g in (joined(of_x) if of_x else None, of_weight, of_bias) if g is not None]

    def backward(self, tensors: Sequence[Any], wanted: Sequence[bool], result: Any, held: list[Any], grad: Any) -> Any:
        held = held or self.forward(tensors, wanted)[1]
        backend = backend_of(grad)

        def scaled(total: Any, dtype: Any) -> Any:
            if dtype == backend.FLOAT32:
                return total.mul_(grad)
            return backend.call("cross_entropy_scale", total, grad, dtype)[0]

        return [scaled(held.pop(0), t.dtype) if w else None for t, w in zip(tensors[:3], wanted, strict=True)]


class ByClasses(NamedTuple):
    """Gives each row's terms, as one part. Backward takes any gradient of them.

    Forward keeps the first blocks of logits. They may fill the room of the weight's gradient too: backward then turns
    some of them into their smaller rows of it, before it makes the whole.
    """

    objective: Objective
    budget: int
    keeps_logits: bool

    def _blocks(self, sizes: Sizes) -> list[tuple[int, int]]:
        room = self.budget // _BLOCKS_IN_BUDGET // (max(sizes.tokens, sizes.width, 1) * sizes.operand_bytes)
        return _runs(sizes.classes, min(room, max(sizes.classes // _BLOCKS_IN_BUDGET, _TILE)))

    def _kept_and_early(self, sizes: Sizes, trains_weight: bool) -> tuple[int, int]:
        """How many blocks are kept, and how many of those are used before the weight's gradient is made."""
        blocks = self._blocks(sizes)
        if not self.keeps_logits or not blocks:
            return 0, 0
        block, rows = (blocks[0][1] * n for n in (sizes.tokens * sizes.operand_bytes, sizes.width * sizes.weight_bytes))
        cast = blocks[0][1] * sizes.width * sizes.operand_bytes * sizes.casts_weight
        room = self.budget - 4 * sizes.tokens * sizes.width - block - cast
        borrowed = sizes.classes * sizes.width * sizes.weight_bytes if trains_weight else 0
        for kept in range(len(blocks) - 1, 0, -1):
            excess = kept * block - room
            early = -(-excess // (block - rows)) if 0 < excess <= borrowed and rows < block else 0
            if excess <= 0 or 0 < early <= kept:
                return kept, early
        return 0, 0

    def _terms(self, logits: Any, targets: Any, class_ids: Any) -> Any:
        options = self.objective.ignore_index, self.objective.softcap
        return backend_of(logits).call("cross_entropy_terms", logits, targets, class_ids, class_ids[:1], *options)[0]

    def composed(self, tensors: Sequence[Any]) -> Any:
        x, weight, bias, targets, class_ids = tensors
        return self._terms(
            backend_of(x).stock.functional.linear(x, _cast(weight, x), _cast(bias, x)), targets, class_ids
        )

    def forward(self, tensors: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, list[Any]]:
        x, weight, bias, targets, class_ids = tensors
        backend, sizes = backend_of(x), sizes_of(x, weight)
        library, kept = backend.stock.library, self._kept_and_early(sizes, wanted[1])[0] if any(wanted) else 0
        if sizes.classes == 0:  # on a rank that the split has left without any
            lowest = backend.tensors.scalar(-3e38, x) * backend.cast(backend.stock.arange(4, x) == 0, backend.FLOAT32)
            return backend.stock.zeros([sizes.tokens, 1, 4], x) + lowest, []
        parts, held = [], list[Any]()
        for start, end in self._blocks(sizes):
            own_bias = None if bias is None else _cast(bias[start:end], x)
            logits = backend.chunking.linear(x, _cast(weight[start:end], x), own_bias)
            parts.append(self._terms(logits, targets, class_ids[start:end]))
            if len(held) < kept:
                held.append(logits)
            del logits
        terms = library.cat(parts, 1)
        largest = library.amax(terms[:, :, :1], 1, keepdim=True)
        terms = library.cat([terms[:, :, 1:2] * (terms[:, :, :1] - largest).exp(), terms[:, :, 2:]], 2)
        return library.cat([largest, terms.sum(1, keepdim=True)], 2), held

    def backward(self, tensors: Sequence[Any], wanted: Sequence[bool], result: Any, held: list[Any], grad: Any) -> Any:
        x, weight, bias, targets, class_ids = tensors
        backend, sizes = backend_of(x), sizes_of(x, weight)
        chunking, blocks = backend.chunking, self._blocks(sizes)
        if not blocks:
            zeros = [None if t is None else backend.stock.zeros(t.shape, x) for t in tensors[:3]]
            return [_cast(zero, t) if w else None for zero, t, w in zip(zeros, tensors, wanted, strict=False)]
        early = self._kept_and_early(sizes, wanted[1])[1] if held else 0
        options = self.objective.ignore_index, self.objective.softcap
        of_x, of_weight, early_rows, of_bias = None, None, list[Any](), []
        for index, (start, end) in enumerate(blocks):
            if wanted[1] and index == early:
                of_weight = chunking.empty(weight.shape, weight.dtype, x)
                for first, last in blocks[:early]:
                    of_weight[first:last] = early_rows.pop(0)
            rows = _cast(weight[start:end], x)
            gradient = (
                held.pop(0) if held else chunking.linear(x, rows, None if bias is None else _cast(bias[start:end], x))
            )
            backend.call(
                "cross_entropy_terms_in_place", gradient, targets, class_ids[start:end], result, grad, *options
            )
            if wanted[0]:
                of_x = chunking.product(gradient, rows, backend.FLOAT32, total=of_x)
            if wanted[1] and index < early:
                early_rows.append(chunking.product(gradient, x, weight.dtype, transpose_a=True))
            elif wanted[1]:
                chunking.write_product(of_weight, start, gradient, x)
            if wanted[2]:
                of_bias.append(chunking.column_sums(gradient))
            del gradient
        return [_cast(of_x, x), of_weight, _cast(backend.stock.library.cat(of_bias), bias) if of_bias else None]
