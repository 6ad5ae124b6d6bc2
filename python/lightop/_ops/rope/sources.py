"""Turns what the rotary patterns matched into a call of `rope`, if the shapes and the slices are those of one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .ops import rmsnorm_rope, rope

_HEADS_SWAPPED = [0, 2, 1, 3]
_KNOWN = "known"  # in place of an index that the pattern has read, or that the code does not have


class Source(NamedTuple):
    """q or k, and how the stock code treats it."""

    x: Any
    is_transposed: bool = False
    is_transposed_later: bool = False  # after the norm
    eps: float | None = None  # None without a norm
    weight: Any = None
    weight_offset: float = 0.0
    norm_shape: Any = None
    part_index: Any = _KNOWN
    rest_index: Any = _KNOWN
    low_index: Any = _KNOWN
    high_index: Any = _KNOWN
    even_index: Any = _KNOWN
    odd_index: Any = _KNOWN
    interleaved: bool = False
    has_half_tables: bool = False
    needs_four_axes: bool = False
    is_dense: bool = False  # the stock result is, where it would else have x's order of axes in memory

    @property
    def is_swapped(self) -> bool:
        return self.is_transposed != self.is_transposed_later

    def settings(self) -> tuple[Any, ...]:
        """Those that one launch has a single one of."""
        return self.is_dense, self.interleaved, self.has_half_tables, self.eps, self.weight_offset

    def is_rotary(self, rotary: Any) -> bool:
        """Whether its slices are those of an embedding of that width, and its norm is over each head."""
        rank, depth = len(self.x.shape), self.x.shape[-1]
        if rank != 4 and (rank != 3 or self.needs_four_axes or self.is_transposed or self.is_transposed_later):
            return False
        if rotary % 2 or rotary <= 0 or (rotary != depth if self.part_index is _KNOWN else rotary > depth):
            return False
        if self.weight is not None and list(self.weight.shape) != [depth]:
            return False
        if self.norm_shape is not None and self.norm_shape not in (depth, [depth], (depth,)):
            return False
        half = rotary // 2
        slices = (
            *((self.part_index, depth, 0, rotary, 1), (self.rest_index, depth, rotary, depth, 1)),
            *((self.low_index, rotary, 0, half, 1), (self.high_index, rotary, half, rotary, 1)),
            *((self.even_index, rotary, 0, rotary, 2), (self.odd_index, rotary, 1, rotary, 2)),
        )
        return all([index is _KNOWN or _takes_columns(index, rank, *wanted) for index, *wanted in slices])


def _takes_columns(index: Any, rank: int, width: Any, start: Any, stop: Any, step: int) -> bool:
    if not isinstance(index, tuple) or not index or not isinstance(index[-1], slice):
        return False
    is_whole = [isinstance(each, slice) and each == slice(None) for each in index[:-1]]
    if not (len(index) == 2 and index[0] is ...) and is_whole != [True] * (rank - 1):
        return False
    last = index[-1]
    ends = last.start or 0, width if last.stop is None else last.stop
    return bool(ends[0] == start and ends[1] == stop and (last.step or 1) == step)


def embed(kit: Any, sources: Sequence[Source], dtype: Any, found: Mapping[str, Any]) -> Sequence[Any] | None:
    """A result for each source, with the stock code's strides. None leaves them to the stock code."""
    first, last = sources[0], sources[-1]
    is_dense, interleaved, has_half_tables, eps, weight_offset = settings = first.settings()
    if last.settings() != settings or (tables := _tables(kit, found, has_half_tables, interleaved)) is None:
        return None
    rank, table = len(first.x.shape), _extents(*tables[0])
    if not table or len(table) > rank or table != _extents(*tables[1]):
        return None
    if not all([source.is_rotary(table[-1]) and len(source.x.shape) == rank for source in sources]):
        return None

    # The op reads any strides and writes densely, so it is given the heads in the order that the result must have.
    is_swapped = not is_dense and rank == 4 and first.is_swapped != kit.is_permuted(first.x)
    heads = [each.x if each.is_swapped == is_swapped else kit.permuted(each.x, _HEADS_SWAPPED) for each in sources]
    if not is_dense and any([kit.is_permuted(x) for x in heads]):
        return None
    if rank == 3:
        heads = [x.unsqueeze(0) for x in heads]
    axis = _head_axis([list(x.shape) for x in heads], [1] * (4 - len(table)) + table, is_swapped)
    if axis is None:
        return None
    cos, sin = [_without_axis(*each, (3 - axis if is_swapped else axis) - 4) for each in tables]

    q, k, layout = heads[0], heads[1] if len(heads) > 1 else None, "BSHD" if axis == 2 else "BHSD"
    results: Any
    if eps is None:
        results = kit.embedded(rope, q, k, cos, sin, layout=layout, interleaved=interleaved, out_dtype=dtype)
    else:
        weights = first.weight, None if k is None else last.weight
        options = {"layout": layout, "interleaved": interleaved, "eps": eps, "weight_offset": weight_offset}
        results = kit.embedded(rmsnorm_rope, q, k, cos, sin, *weights, **options, out_dtype=dtype)
    if rank == 3:
        return [y.squeeze(0) for y in results[: len(heads)]]
    return [kit.permuted(y, _HEADS_SWAPPED) if is_swapped else y for y in results[: len(heads)]]


def _tables(
    kit: Any, found: Mapping[str, Any], are_halves: bool, interleaved: bool
) -> list[tuple[Any, int | None]] | None:
    """cos and sin, each with any axis that the stock code inserts in it."""
    backend = kit.backend
    if "turns" in found:
        turns = found["turns"]
        if "cos" in found or not backend.is_tensor(turns) or not turns.is_complex() or not kit.takes(turns.real):
            return None
        if backend.wants_gradient(turns) or not turns.shape:
            return None
        return [(part.repeat_interleave(2, -1), None) for part in (turns.real, turns.imag)]
    tables = []
    for name in ("cos", "sin"):
        table, axis = found[name], found.get(f"{name}_axis")
        rank = len(table.shape)
        if backend.wants_gradient(table) or rank == 0 or not (axis is None or -rank - 1 <= axis < rank) or axis == -1:
            return None
        if are_halves:
            table = kit.library.stack([table, table], -1 if interleaved else -2).flatten(-2)
        tables.append((table, axis if axis is None or axis < 0 else axis - rank - 1))
    return tables


def _extents(table: Any, inserted: int | None) -> list[Any]:
    extents = list(table.shape)
    return extents if inserted is None else [*extents[: inserted + 1], 1, *extents[inserted + 1 :]]


def _head_axis(shapes: Sequence[list[Any]], table: list[Any], is_swapped: bool) -> int | None:
    """One that the tables are the same along, and in which alone q and k differ. No other broadcasts the heads."""
    q, k = shapes[0], shapes[-1]
    if is_swapped:
        table = [table[axis] for axis in _HEADS_SWAPPED]
    for axis in (2, 1):
        others = 0, 3 - axis
        if table[axis] == 1 and q[3] == k[3] and all([q[at] == k[at] and table[at] in (q[at], 1) for at in others]):
            return axis
    return None


def _without_axis(table: Any, inserted: int | None, axis: int) -> Any:
    if inserted == axis:
        return table
    table = table if inserted is None else table.unsqueeze(inserted)
    return table.squeeze(axis) if len(table.shape) >= -axis else table
