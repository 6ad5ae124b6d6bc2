"""Runs a call on DTensors: places the inputs as the plan says, runs it on this rank's parts, and wraps the results.

This happens above autograd, so backward runs on forward's parts, with forward's seed and offsets, however its gradient
arrives. It needs only DTensor's public interface, and torch.compile traces it. The first DTensor imports this module.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from lightop._core.arguments import check_argument_types
from lightop._core.splitting import SUMMED, UNSPLIT, Layout
from lightop._ops import OPS

from . import fake, native
from .dtensor_plan import Mesh, Result, plan_einsum, plan_op
from .tracing import constant

_SHARDABLE = [op for op in OPS.values() if op.shardable or op.reordering]
fake.register("lightop_shard", _SHARDABLE)
_ON_SHARD = {op.name: getattr(torch.ops.lightop_shard, op.name).default for op in _SHARDABLE}

# Each input's name, whether it must be a DTensor, and whether it is updated. Other plain tensors count as replicated.
_INPUTS = {
    name: [(tensor.name, index == 0 or tensor.differentiable, tensor.mutable) for index, tensor in enumerate(op.inputs)]
    for name, op in OPS.items()
}
# Each attribute's name and default, and whether it varies.
_ATTRS = {name: [(attr.name, attr.default, attr.varies) for attr in op.attrs] for name, op in OPS.items()}
_PARAMETERS = {name: [each.name for each in op.parameters] for name, op in OPS.items()}


def call(op: str, arguments: Sequence[Any], stand_in: Callable[..., Tensor] | None = None) -> tuple[Any, ...]:
    """`stand_in` takes the local tensors in place of an op that has one output."""
    if not torch.compiler.is_dynamo_compiling():
        check_argument_types(OPS[op], arguments, Tensor, torch.dtype)
    inputs = _INPUTS[op]
    named = {_PARAMETERS[op][place]: value for place, value in enumerate(arguments)}
    tensors = [named.get(name) for name, _, _ in inputs]
    mesh = _common_mesh(op, inputs, tensors)
    settings = [0 if varies else _pinned(named.get(name, default)) for name, default, varies in _ATTRS[op]]
    position = _position(op, mesh)
    layouts, results, shards = plan_op(op, _described(tensors, mesh), tuple(settings), position)

    parts = local_parts(tensors, layouts, mesh)
    for index, (name, _, _) in enumerate(inputs):
        if name == "seed" and parts[index] is not None:
            parts[index] = _from_first_rank(parts[index], mesh, is_first=not any(position[1]))
        if name in named:
            named[name] = parts[index]
    if stand_in is not None:
        outputs = stand_in(*parts)
    elif shards is not None:
        outputs = _ON_SHARD[op](**named, output_shard=shards[0], input_shard=shards[1])
    else:
        outputs = native.dispatch(op, list(named.values()))
    pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, results, strict=True)
    return tuple([None if part is None else whole(part, result, mesh) for part, result in pairs])


def einsum(equation: str, operands: Sequence[Tensor], evaluate: Callable[[str, Sequence[Tensor]], Tensor]) -> Tensor:
    mesh = _common_mesh("einsum", [(f"operand {index}", True, False) for index in range(len(operands))], operands)
    layouts, results, _ = plan_einsum(equation, _described(operands, mesh), _position("einsum", mesh))
    # Parts of different shapes may come out in different orders, and a DTensor has one set of strides.
    return whole(evaluate(equation, local_parts(operands, layouts, mesh)).contiguous(), results[0], mesh)


def _pinned(value: Any) -> Any:
    return constant(value) if isinstance(value, (int, float)) else value


def _common_mesh(op: str, inputs: Sequence[tuple[str, bool, bool]], tensors: Sequence[Tensor | None]) -> DeviceMesh:
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for (name, must_be_distributed, is_updated), tensor in zip(inputs, tensors, strict=True):
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(f"lightop.{op}: {name} must be on the same device mesh as the other DTensors")
            if is_updated and not all(placement.is_replicate() for placement in tensor.placements):
                raise ValueError(f"lightop.{op}: {name} is updated in place, so it must be replicated")
        elif tensor is not None and (must_be_distributed or tensor.requires_grad):
            raise TypeError(f"lightop.{op}: {name} must be a DTensor, since another argument is one")
    return mesh


def _position(op: str, mesh: DeviceMesh) -> Mesh:
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"lightop.{op}: this rank must be in the DTensors' device mesh")
    return tuple([mesh.size(dimension) for dimension in range(mesh.ndim)]), tuple(coordinate)


def layout_of(tensor: Any) -> Layout:
    # A kind of shard that is not one run of its axis has no offset, and is gathered.
    placements: Sequence[Any] = tensor.placements
    return tuple([constant(each.dim) % tensor.ndim if each.is_shard() else UNSPLIT for each in placements])


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod([max(n, 1) for n in shape[axis + 1 :]]) for axis in range(len(shape))])


def _described(tensors: Sequence[Tensor | None], mesh: DeviceMesh) -> tuple[Any, ...]:
    def layout(tensor: Tensor) -> Layout:
        return layout_of(tensor) if isinstance(tensor, DTensor) else (UNSPLIT,) * mesh.ndim

    return tuple([None if t is None else (tuple([constant(n) for n in t.shape]), t.dtype, layout(t)) for t in tensors])


def _placements(layout: Layout) -> tuple[Placement, ...]:
    return tuple([Replicate() if axis == UNSPLIT else Partial() if axis == SUMMED else Shard(axis) for axis in layout])


def local_parts(
    tensors: Sequence[Tensor | None], layouts: Sequence[tuple[Layout, Layout]], mesh: DeviceMesh
) -> list[Any]:
    def part(tensor: Tensor, layout: Layout, gradient: Layout) -> Tensor:
        if not isinstance(tensor, DTensor):
            if all(axis == UNSPLIT for axis in layout):
                return tensor
            tensor = DTensor.from_local(tensor, mesh)
        # Even a redistribution that changes nothing would reduce a partial gradient, which can wait for the optimiser.
        if tensor.placements != (placements := _placements(layout)):
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=_placements(gradient))

    return [None if tensor is None else part(tensor, *pair) for tensor, pair in zip(tensors, layouts, strict=True)]


def _from_first_rank(seed: Tensor, mesh: DeviceMesh, is_first: bool) -> Tensor:
    """Each rank drew its own. A sum stands in for a broadcast, which DTensor has no traceable form of."""
    return DTensor.from_local(seed * int(is_first), mesh, [Partial()] * mesh.ndim).full_tensor()


def whole(part: Tensor, result: Result, mesh: DeviceMesh) -> Tensor:
    shape, strides, layout = result
    if SUMMED not in layout:
        return DTensor.from_local(part, mesh, _placements(layout), shape=torch.Size(shape), stride=strides)
    # Each addend needs the whole gradient, which from_local of a partial sum does not give in every release. So they
    # are stacked and then summed, which moves no data.
    addends = math.prod([mesh.size(dimension) for dimension, axis in enumerate(layout) if axis == SUMMED])
    stacked = tuple([0 if axis == SUMMED else axis if axis == UNSPLIT else axis + 1 for axis in layout])
    stack = whole(part.unsqueeze(0), ((addends, *shape), (math.prod(shape), *strides), stacked), mesh)
    return stack.sum(0, dtype=part.dtype)
