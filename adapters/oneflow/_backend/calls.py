"""Calls an op on OneFlow's tensors, in eager mode and in nn.Graph."""

from typing import Any

import oneflow as flow

from lightop._builder.adapter import AdapterBuild
from lightop._core.abi import dtype_name
from lightop._core.arguments import check_argument_types
from lightop._core.declaration import DTYPES, Attr, Op
from lightop._ops import OPS

Tensor = Any
Dtype = Any
VALUE_TYPES = (flow.Tensor,)
FLOAT32 = flow.float32
FLOATS = (flow.float32, flow.float16, flow.bfloat16)

_call = AdapterBuild("oneflow").import_module().call

_OP_INDICES = {name: index for index, name in enumerate(OPS)}
_DTYPE_POSITIONS = {
    name: [index for index, each in enumerate(op.parameters) if isinstance(each, Attr) and each.kind == "dtype"]
    for name, op in OPS.items()
}
_SEED_LIMIT = 1 << 31


def call(op: str, *arguments: Any) -> Any:
    converted = list(arguments)
    for position in _DTYPE_POSITIONS[op]:
        if position >= len(arguments):
            break
        dtype = arguments[position]
        if dtype is not None and not isinstance(dtype, flow.dtype):
            check_argument_types(OPS[op], arguments, flow.Tensor, flow.dtype)
        converted[position] = 0 if dtype is None else DTYPES.index(dtype_name(dtype))
    if OPS[op].updated:
        _refuse_split_updates(OPS[op], arguments)
    try:
        return _call(_OP_INDICES[op], tuple(converted))
    except TypeError:
        check_argument_types(OPS[op], arguments, flow.Tensor, flow.dtype)
        raise


def _refuse_split_updates(op: Op, arguments: tuple[Any, ...]) -> None:
    """OneFlow would update a copy of a split tensor, and then drop it."""
    tensors, _ = op.split(arguments)
    for index in op.updated:
        name, tensor = op.inputs[index].name, tensors[index]
        if is_tensor(tensor) and tensor.is_global and any(sbp != flow.sbp.broadcast for sbp in tensor.sbp):
            raise ValueError(
                f"lightop.{op.name}: {name} is updated in place, so it must be broadcast, got {tensor.sbp}"
            )


def is_tensor(value: object) -> bool:
    return isinstance(value, flow.Tensor)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor.to(dtype)


def placed_like(x: Tensor) -> dict[str, Any]:
    """The options that put the whole of a new tensor wherever `x` is."""
    return {"placement": x.placement, "sbp": [flow.sbp.broadcast] * len(x.sbp)} if x.is_global else {"device": x.device}


def draw_seed(x: Tensor) -> Tensor:
    where = placed_like(x)  # all ranks share the seed, and the kernel offsets each shard within the one mask
    if flow._oneflow_internal.lazy_mode.is_enabled():
        where["generator"] = _call_site_generator()
    return flow.randint(0, _SEED_LIMIT, (2,), **where)


def _call_site_generator() -> Any:
    """In a graph, calls that share a generator all draw the same numbers. This one is seeded from the default."""
    with flow._oneflow_internal.lazy_mode.guard(False):
        seed = flow.randint(0, _SEED_LIMIT, (1,)).item()
    generator = flow.Generator()
    generator.manual_seed(seed)
    return generator


def is_channels_last(x: Tensor) -> bool:
    return False  # a user op's inputs arrive dense


def wants_gradient(tensor: Tensor | None) -> bool:
    return isinstance(tensor, flow.Tensor) and tensor.requires_grad and flow.is_grad_enabled()


def autocast_dtype(operator: str, x: Tensor, *others: Tensor | None) -> Dtype | None:
    """Under autocast, the dtype that OneFlow's own `operator` would give the sum of the tensors. None outside it."""
    if not flow.is_autocast_enabled():
        return None
    tensors = [x, *(tensor for tensor in others if tensor is not None)]
    if not all(is_tensor(tensor) and tensor.dtype in FLOATS for tensor in tensors):
        return None
    return x.dtype if all(tensor.dtype == x.dtype for tensor in tensors) else flow.float32


def autocast_operand_dtype(operator: str, x: Tensor) -> Dtype | None:
    """What autocast would cast the operands of a "conv2d" or a "matmul" to. None outside it."""
    if not flow.is_autocast_enabled():
        return None
    return flow.get_autocast_gpu_dtype() if x.is_cuda else flow.get_autocast_cpu_dtype()
