"""Calls an op on Paddle's tensors, in dygraph and in static programs."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base import core
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

from lightop._builder.adapter import AdapterBuild
from lightop._core.abi import TensorType, dtype_name, output_dtypes
from lightop._core.arguments import check_argument_types
from lightop._core.declaration import DTYPES, FOR_BACKWARD, Op
from lightop._ops import MUTABLE_INPUTS, OPS

Tensor = Any  # a paddle.Tensor, or in a static program a paddle.pir.Value
Dtype = Any
FLOAT32 = paddle.float32
FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)


def _load(path: str) -> ctypes.CDLL:
    load_op_meta_info_and_register_op(path)
    return ctypes.CDLL(path)


ADAPTER = AdapterBuild("paddle").load(_load)
ADAPTER.lightop_paddle_note_registered_names()

VALUE_TYPES = (paddle.Tensor, paddle.pir.Value)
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
        return _run_now(OPS[op], tensors, _attributes(OPS[op], arguments, wanted))
    except (AttributeError, TypeError, ValueError):
        check_argument_types(OPS[op], arguments, paddle.Tensor, _DTYPE_TYPES)
        raise


def _add_to_program(op: Op, arguments: tuple[Any, ...]) -> Any:
    # Paddle ends the process if anything throws while it adds a custom op, so the checks come first.
    check_argument_types(op, arguments, VALUE_TYPES, _DTYPE_TYPES)
    tensors, values = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
    types = [None if tensor is None else TensorType(tensor.shape, dtype_name(tensor.dtype)) for tensor in tensors]
    output_dtypes(op, types, {attr.name: value for attr, value in zip(op.attrs, values, strict=False)})

    inputs = [paddle.empty([0], spec.dtypes[0]) if t is None else t for spec, t in zip(op.inputs, tensors, strict=True)]
    # A program may be trained later, whatever is known while it is built.
    wanted = [tensor is not None for tensor in tensors]
    return paddle._C_ops._run_custom_op(f"lightop_{op.name}", *inputs, *_attributes(op, arguments, wanted))


def _run_now(op: Op, inputs: Sequence[Tensor | None], attributes: list[Any]) -> Any:
    if not MUTABLE_INPUTS[op.name]:
        return paddle._C_ops._run_custom_op(f"lightop_{op.name}", *inputs, *attributes)
    # Paddle would make what is updated in place a result that requires a gradient. It would also update a
    # dense copy of a strided tensor, and then drop it.
    given, updated = list(inputs), {i: tensor for i in MUTABLE_INPUTS[op.name] if (tensor := inputs[i]) is not None}
    for i, tensor in updated.items():
        given[i] = tensor.detach() if tensor.is_contiguous() else tensor.clone().contiguous()
    outputs = paddle._C_ops._run_custom_op(f"lightop_{op.name}", *given, *attributes)
    for i, tensor in updated.items():
        if not tensor.is_contiguous():
            tensor[:] = given[i]
    return outputs


def _attributes(op: Op, arguments: tuple[Any, ...], wanted_grads: list[bool]) -> list[Any]:
    """The declared attributes, and the three that csrc/ops.cpp adds."""
    tensors, values = arguments[: len(op.inputs)], arguments[len(op.inputs) :]
    return [
        *(_CONVERTERS[attr.kind](value) for attr, value in zip(op.attrs, values, strict=False)),
        *([any(wanted_grads)] if FOR_BACKWARD in op.attrs else []),
        [0 if tensor is None else _dtype_code(tensor.dtype) for tensor in tensors],
        sum(flag << index for index, flag in enumerate(wanted_grads)),
        False,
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
    return isinstance(value, VALUE_TYPES)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def draw_seed(x: Tensor) -> Tensor:
    if not paddle.in_dynamic_mode():
        return paddle.randint(0, (1 << 31) - 1, [2])
    return paddle._C_ops.randint(0, (1 << 31) - 1, [2], paddle.int64, x.place)


def is_channels_last(x: Tensor) -> bool:
    return False  # a custom op's inputs arrive dense


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and is_tensor(tensor) and not tensor.stop_gradient and paddle.is_grad_enabled()


# Paddle has no RMS norm in its AMP lists: users compose it, and the mean decides.
_AMP_NAMES = {"rms_norm": "mean", "softrelu": "softplus", "power": "pow", "matmul": "matmul_v2"}


def autocast_dtype(operator: str, x: Tensor, *others: Tensor | None) -> Dtype | None:
    """Under AMP, the dtype that Paddle's own `operator` would give the sum of the tensors. None outside it."""
    amp = core._get_amp_attrs()
    if amp._amp_level == core.AmpLevel.O0:
        return None
    tensors = [x, *(tensor for tensor in others if tensor is not None)]
    if not all(is_tensor(tensor) and tensor.dtype in FLOATS for tensor in tensors):
        return None
    if _AMP_NAMES.get(operator, operator) in core._get_amp_op_list()[1]:
        return paddle.float32
    if all(tensor.dtype == x.dtype for tensor in tensors):
        return x.dtype
    promotes = amp._amp_level != core.AmpLevel.O2 or amp._use_promote
    return paddle.float32 if promotes else getattr(paddle, amp._amp_dtype)


def autocast_operand_dtype(operator: str, x: Tensor) -> Dtype | None:
    """What AMP would cast the operands of a "conv2d" or a "matmul" to. None outside it."""
    amp = core._get_amp_attrs()
    if amp._amp_level == core.AmpLevel.O0:
        return None
    is_kept_wide = _AMP_NAMES.get(operator, operator) in core._get_amp_op_list()[1]
    return paddle.float32 if is_kept_wide else getattr(paddle, amp._amp_dtype)
