"""Decides how a call on DTensors is split over their mesh. Everything here is a constant of a compiled graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from lightop._core import abi
from lightop._core.backend import constant_in_graphs
from lightop._core.splitting import SUMMED, UNSPLIT, Layout
from lightop._ops import OPS
from lightop._ops.einsum.axes import bind
from lightop._ops.einsum.equation import parse

from .native import list_splits

_CACHED_PLANS = 4096

Extents = tuple[int, ...]
Operand = tuple[Extents, Any, Layout]  # with its dtype in the middle
Mesh = tuple[Extents, Extents]  # its shape, and this rank's place in it
# Plain tuples, because those are what Dynamo takes whole as a constant.
Result = tuple[Extents, Extents, Layout]  # with its strides in the middle
# Each input's layout and its gradient's; the results; the last arguments of a lightop_shard operator, if any is split.
Plan = tuple[tuple[tuple[Layout, Layout], ...], tuple[Result, ...], tuple[Extents, Extents] | None]
Planner = TypeVar("Planner", bound=Callable[..., Plan])


class Split(NamedTuple):
    """As in adapters/common/csrc/splits.h."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    groups: int = 0


def _cached_constant(planner: Planner) -> Planner:
    cached = functools.lru_cache(maxsize=_CACHED_PLANS)(planner)

    @constant_in_graphs  # Dynamo would look through the cache's own wrapper
    def constant_plan(*arguments: Any) -> Any:
        return cached(*arguments)

    return cast(Planner, constant_plan)


@_cached_constant
def plan_op(name: str, operands: tuple[Operand | None, ...], attrs: tuple[Any, ...], mesh: Mesh) -> Plan:
    """Checks the call as a whole, so that every rank refuses a bad one, and before any communicates."""
    op = OPS[name]
    named = {attr.name: value for attr, value in zip(op.attrs, attrs, strict=False)}
    outputs = abi.infer(op, [x and abi.TensorType(x[0], abi.dtype_name(x[1])) for x in operands], named)
    splits = list_splits(
        name,
        [x and x[0] for x in operands],
        [y.shape[: y.rank] if y.dtype else None for y in outputs],
        [named.get(attr.name, attr.default) if attr.kind == "int" else 0 for attr in op.attrs],
    )
    results = [(tuple(y.shape[: y.rank]), tuple(y.strides[: y.rank])) for y in outputs]
    return _plan([Split(*split) for split in splits], operands, results, mesh)


@_cached_constant
def plan_einsum(equation: str, operands: tuple[Operand, ...], mesh: Mesh) -> Plan:
    """Any label may be split, but that of a diagonal."""
    terms, output, extents = bind(parse(equation), [x[0] for x in operands])

    def axis_of(label: str, term: Sequence[str], shape: Sequence[int | None]) -> int:
        return term.index(label) if label in term and shape[term.index(label)] == extents[label] else UNSPLIT

    shape = tuple(extents[label] or 0 for label in output)
    splits = [
        Split([axis_of(label, t, x[0]) for t, x in zip(terms, operands, strict=True)], [axis_of(label, output, shape)])
        for label in extents
        if all(term.count(label) <= 1 for term in terms)
    ]
    strides = tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))
    return _plan(splits, operands, [(shape, strides)], mesh)


def _plan(
    splits: Sequence[Split], operands: Sequence[Operand | None], results: Sequence[tuple[Extents, Extents]], mesh: Mesh
) -> Plan:
    chosen = _choose(splits, operands, mesh[0])

    def produced(axes: Sequence[int | None]) -> Layout:
        """What lacks the axis that is split has a contribution from each rank."""
        return tuple(UNSPLIT if axis is None else SUMMED if axis == UNSPLIT else axis for axis in axes)

    inputs = [tuple(split.inputs[i] if split else UNSPLIT for split in chosen) for i in range(len(operands))]
    gradients = [produced([split.inputs[i] if split else None for split in chosen]) for i in range(len(operands))]
    outputs = tuple(
        (*y, produced([split.outputs[i] if split else None for split in chosen])) for i, y in enumerate(results)
    )
    assert operands[0] is not None
    shards = _shard(outputs[0][0], outputs[0][2], mesh), _shard(operands[0][0], inputs[0], mesh)
    return tuple(zip(inputs, gradients, strict=True)), outputs, shards if any(chosen) else None


def _choose(splits: Sequence[Split], operands: Sequence[Operand | None], mesh_shape: Extents) -> list[Split | None]:
    """For each dimension of the mesh, the split that leaves the most elements where they are, if one leaves any."""
    chosen: list[Split | None] = []
    for dimension, ranks in enumerate(mesh_shape):
        best, most = None, -1
        for split in splits:
            parts = ranks * math.prod(n for n, earlier in zip(mesh_shape, chosen, strict=False) if earlier is split)
            pairs = zip(operands, split.inputs, strict=True)
            kept = [math.prod(x[0]) for x, axis in pairs if x and x[2][dimension] == axis != UNSPLIT]
            if kept and sum(kept) > most and split.groups % parts == 0:
                best, most = split, sum(kept)
        chosen.append(best)
    return chosen


def _shard(shape: Extents, layout: Layout, mesh: Mesh) -> Extents:
    """The extents of a tensor, and then this rank's offsets. DTensor cuts as torch.chunk does."""
    extents, offsets = list(shape), [0] * len(shape)
    for axis, ranks, place in zip(layout, *mesh, strict=True):
        if axis >= 0:
            chunk = -(-extents[axis] // ranks)
            start = min(place * chunk, extents[axis])
            offsets[axis] += start
            extents[axis] = min(chunk, extents[axis] - start)
    return (*shape, *offsets)
