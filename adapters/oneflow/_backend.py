"""OneFlow's side of the shared functions, in eager mode and in nn.Graph."""

from typing import Any

import oneflow as flow

from .._adapter_build import AdapterBuild
from .._argument_types import check_argument_types
from .._core import dtype_name
from .._ops import OPS
from .._ops.declaration import DTYPES, FLOATS

Tensor = Any
Dtype = Any

_call = AdapterBuild("oneflow").import_module().call

_OP_INDICES = {name: index for index, name in enumerate(OPS)}
_DTYPE_POSITIONS = {
    name: [len(op.inputs) + index for index, attr in enumerate(op.attrs) if attr.kind == "dtype"]
    for name, op in OPS.items()
}
_SEED_LIMIT = 1 << 31


def call(op: str, *arguments: Any) -> Any:
    converted = list(arguments)
    for position in _DTYPE_POSITIONS[op]:
        dtype = arguments[position]
        if dtype is not None and not isinstance(dtype, flow.dtype):
            check_argument_types(op, arguments, flow.Tensor, flow.dtype)
        converted[position] = 0 if dtype is None else DTYPES.index(dtype_name(dtype))
    try:
        return _call(_OP_INDICES[op], tuple(converted))
    except TypeError:
        check_argument_types(op, arguments, flow.Tensor, flow.dtype)
        raise


def is_tensor(value: object) -> bool:
    return isinstance(value, flow.Tensor)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor.to(dtype)


def draw_seed(x: Tensor) -> Tensor:
    if x.is_global:
        # All ranks share the seed, and the kernel offsets each shard within the one mask.
        where = {"placement": x.placement, "sbp": [flow.sbp.broadcast] * len(x.sbp)}
    else:
        where = {"device": x.device}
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


def _in_autocast(*tensors: Tensor) -> bool:
    return flow.is_autocast_enabled() and all(is_tensor(t) and dtype_name(t.dtype) in FLOATS for t in tensors)


def autocast_norm_dtype(norm: str, x: Tensor) -> Dtype | None:
    """The dtype of OneFlow's own norm of x under autocast, or None outside it."""
    return x.dtype if _in_autocast(x) else None


def autocast_sum_dtype(x: Tensor, *others: Tensor) -> Dtype | None:
    """The dtype of the tensors' sum under autocast, or None outside it."""
    if not _in_autocast(x, *others):
        return None
    return x.dtype if all(tensor.dtype == x.dtype for tensor in others) else flow.float32
