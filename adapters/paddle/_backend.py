"""Paddle's side of the shared functions, in dygraph and in static programs."""

import operator
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

from .._adapter_build import AdapterBuild
from .._argument_types import check_argument_types
from .._core import TensorType, dtype_name, output_dtypes
from .._ops import OPS
from .._ops.declaration import DTYPES, FLOATS, FOR_BACKWARD, Op

Tensor = Any  # a paddle.Tensor, or in a static program a paddle.pir.Value
Dtype = Any

load_op_meta_info_and_register_op(str(AdapterBuild("paddle").ensure()))

_TENSOR_TYPES = (paddle.Tensor, paddle.pir.Value)
_DTYPE_TYPES = (core.DataType, core.VarDesc.VarType, str)
_DTYPE_CODES = {dtype: code for code, name in enumerate(DTYPES) for dtype in (name, getattr(paddle, name, name))} | {
    None: 0
}


def call(op: str, *arguments: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return _add_to_program(OPS[op], arguments)
    try:
        tensors = arguments[: len(OPS[op].inputs)]
        recording = paddle.is_grad_enabled()
        wanted = [recording and tensor is not None and not tensor.stop_gradient for tensor in tensors]
        return paddle._C_ops._run_custom_op(f"lightop_{op}", *tensors, *_attributes(OPS[op], arguments, wanted))
    except (AttributeError, TypeError, ValueError):
        check_argument_types(op, arguments, paddle.Tensor, _DTYPE_TYPES)
        raise


def _add_to_program(op: Op, arguments: tuple[Any, ...]) -> Any:
    # Paddle ends the process if anything throws while it adds a custom op, so the checks come first.
    check_argument_types(op.name, arguments, _TENSOR_TYPES, _DTYPE_TYPES)
    tensors, values = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
    types = [None if tensor is None else TensorType(tensor.shape, dtype_name(tensor.dtype)) for tensor in tensors]
    output_dtypes(op, types, {attr.name: value for attr, value in zip(op.attrs, values, strict=False)})

    inputs = [paddle.empty([0], spec.dtypes[0]) if t is None else t for spec, t in zip(op.inputs, tensors, strict=True)]
    # A program may be trained later, whatever is known while it is built.
    wanted = [tensor is not None for tensor in tensors]
    return paddle._C_ops._run_custom_op(f"lightop_{op.name}", *inputs, *_attributes(op, arguments, wanted))


def _attributes(op: Op, arguments: tuple[Any, ...], wanted_grads: list[bool]) -> list[Any]:
    """The declared attributes, and the two that csrc/ops.cpp adds."""
    tensors, values = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
    return [
        *(_CONVERTERS[attr.kind](value) for attr, value in zip(op.attrs, values, strict=False)),
        *([any(wanted_grads)] if FOR_BACKWARD in op.attrs else []),
        [0 if tensor is None else _dtype_code(tensor.dtype) for tensor in tensors],
        sum(flag << index for index, flag in enumerate(wanted_grads)),
    ]


def _dtype_code(dtype: Dtype) -> int:
    code = _DTYPE_CODES.get(dtype)
    return DTYPES.index(dtype_name(dtype)) if code is None else code


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "int": operator.index,
    "float": lambda value: float(+value),  # the sign refuses a string, which float() would parse
    "dtype": _dtype_code,
}


def is_tensor(value: object) -> bool:
    return isinstance(value, _TENSOR_TYPES)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def draw_seed(x: Tensor) -> Tensor:
    if not paddle.in_dynamic_mode():
        return paddle.randint(0, (1 << 31) - 1, [2])
    return paddle._C_ops.randint(0, (1 << 31) - 1, [2], paddle.int64, x.place)


def _in_amp(*tensors: Tensor) -> bool:
    if core._get_amp_attrs()._amp_level == core.AmpLevel.O0:
        return False
    return all(is_tensor(tensor) and dtype_name(tensor.dtype) in FLOATS for tensor in tensors)


def autocast_norm_dtype(norm: str, x: Tensor) -> Dtype | None:
    """The dtype of Paddle's own norm of x under AMP, or None outside it."""
    if not _in_amp(x):
        return None
    run_in_float32 = core._get_amp_op_list()[1]
    # Paddle has no RMS norm in its lists: users compose it, and the mean decides.
    return paddle.float32 if {"layernorm": "layer_norm", "rmsnorm": "mean"}[norm] in run_in_float32 else x.dtype


def autocast_sum_dtype(x: Tensor, *others: Tensor) -> Dtype | None:
    """The dtype of the tensors' sum under AMP, or None outside it."""
    if not _in_amp(x, *others):
        return None
    if all(tensor.dtype == x.dtype for tensor in others):
        return x.dtype
    amp = core._get_amp_attrs()
    promotes = amp._amp_level != core.AmpLevel.O2 or amp._use_promote
    return paddle.float32 if promotes else getattr(paddle, amp._amp_dtype)
