"""Calls an op on Paddle's tensors, in dygraph and in static programs."""

import ctypes
from typing import Any

import paddle
from paddle.base import core
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

from lightop._builder.adapter import AdapterBuild
from lightop._core import declaration
from lightop._core.abi import TensorType, dtype_name, output_dtypes
from lightop._core.arguments import check_argument_types
from lightop._core.declaration import Axes, Op, Shape
from lightop._ops import OPS

from . import forms, writes
from .forms import dtype_code, in_earliest_form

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
# The flags of csrc/forms.h.
_NEEDS_NO_GRADIENT, _IS_VIEW, _HAS_SHAPE = 1 << 8, 1 << 9, 1 << 10


# Bytecode translation cannot follow a custom op, and fails on its declaration. So it leaves this and its helpers alone.
core.eval_frame_skip_file_prefix((__file__, forms.__file__, declaration.__file__))


@paddle.jit.marker.force_dynamic
def call(op: str, *arguments: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return _add_to_program(OPS[op], arguments)
    try:
        return _run_now(OPS[op], *OPS[op].split(arguments))
    except (AttributeError, TypeError, ValueError):
        check_argument_types(OPS[op], arguments, paddle.Tensor, _DTYPE_TYPES)
        raise


def _run_now(op: Op, tensors: list[Tensor | None], values: list[Any]) -> Any:
    recording = paddle.is_grad_enabled()
    notes, is_recorded = [], False
    for tensor in tensors:
        wanted = recording and tensor is not None and not tensor.stop_gradient
        notes.append(0 if tensor is None else dtype_code(tensor.dtype) + (0 if wanted else _NEEDS_NO_GRADIENT))
        is_recorded |= wanted
    name, count, attributes = in_earliest_form(op, tensors, values, for_backward=is_recorded)
    del tensors[count:], notes[count:]
    if not op.updated:
        for index in op.shape_givers if is_recorded else ():
            if (tensor := tensors[index]) is not None:
                notes[index] += _HAS_SHAPE
                notes += _in_halves(tensor.ndim, *tensor.shape, *[0] * tensor.ndim)
        return paddle._C_ops._run_custom_op(name, *tensors, *attributes, notes, False)

    if is_recorded and op.backward is None:
        advice = "detach its inputs, or call it under no_grad"
        raise RuntimeError(f"lightop.{op.name} has no gradient and writes in place: {advice}")
    for index in op.updated:
        if index < count and (tensor := tensors[index]) is not None:
            # Paddle would make what is updated in place a result that requires a gradient.
            tensors[index] = _with_own_version(tensor) if op.evaluation else tensor.detach()
            if not tensor.is_contiguous() and tensor.size > 0:
                tensors[index] = paddle.as_strided(tensors[index], [1], [1], tensor.offset)
                notes[index] += _IS_VIEW
                notes += _in_halves(tensor.ndim, *tensor.shape, *tensor.strides)
    return paddle._C_ops._run_custom_op(name, *tensors, *attributes, notes, False)[: len(op.outputs)]


def _with_own_version(tensor: Tensor) -> Tensor:
    """Paddle's batch norm saves its running statistics, so its pending backward would raise if theirs changed."""
    if not tensor.is_dense() or tensor.size == 0:
        return tensor.detach()
    alias = core.eager.Tensor()
    alias.get_tensor()._share_data_with(tensor.get_tensor())
    return alias


def _in_halves(*numbers: int) -> list[int]:
    return [half for number in numbers for half in divmod(number, 1 << 31)]


def _add_to_program(op: Op, arguments: tuple[Any, ...]) -> Any:
    # Paddle ends the process if anything throws while it adds a custom op, so the checks come first.
    check_argument_types(op, arguments, VALUE_TYPES, _DTYPE_TYPES)
    tensors, values = op.split(arguments)
    types = [None if tensor is None else TensorType(tensor.shape, dtype_name(tensor.dtype)) for tensor in tensors]
    output_dtypes(op, types, {attr.name: value for attr, value in zip(op.attrs, values, strict=True)})

    # A program may be trained later, whatever is known while it is built.
    name, count, attributes = in_earliest_form(op, tensors, values, for_backward=True)
    present = {index: writes.latest(tensor) for index, tensor in enumerate(tensors) if tensor is not None}
    for index in op.updated:
        if index in present:
            writes.require_own_block(op, index, present[index])
            present[index] = writes.kept_from_folding(present[index], present.values())
    # Paddle's autograd takes a scalar for an absent input, so one goes in as a vector.
    scalars = [i for i, tensor in present.items() if not tensor.shape and _is_of_any_rank(op.inputs[i].shape)]
    scalars *= any(op.inputs[i].differentiable for i in scalars)
    present |= {i: present[i].reshape([1]) for i in scalars}
    inputs = [present[i] if i in present else paddle.empty([0], op.inputs[i].dtypes[0]) for i in range(count)]
    notes = [dtype_code(present[i].dtype) if i in present else 0 for i in range(count)]
    results = paddle._C_ops._run_custom_op(name, *inputs, *attributes, notes, False)
    for index, updated in zip(op.updated, results[len(op.outputs) :], strict=False):
        writes.record(inputs[index], updated)
    return [
        result.reshape([]) if 0 in scalars and _is_of_any_rank(output.shape) and result.shape == [1] else result
        for output, result in zip(op.outputs, results, strict=False)
    ]


def _is_of_any_rank(shape: Shape) -> bool:
    return bool(shape) and all(isinstance(axes, Axes) and axes.variadic for axes in shape)


def is_tensor(value: object) -> bool:
    return isinstance(value, VALUE_TYPES)


def cast(tensor: Tensor, dtype: Dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.astype(dtype)


def draw_seed(x: Tensor) -> Tensor:
    if not paddle.in_dynamic_mode():
        # A program cannot know whether it will be captured.
        return _replayable_seed() if paddle.get_device().startswith("gpu") else paddle.randint(0, (1 << 31) - 1, [2])
    if core.is_cuda_graph_capturing():
        return _replayable_seed()
    return paddle._C_ops.randint(0, (1 << 31) - 1, [2], paddle.int64, x.place)


def _replayable_seed() -> Tensor:
    """A CUDA graph replays `randint` with the offset that it was captured with. Only dropout's moves on."""
    bits = paddle.full([2, 31], 2.0, paddle.float64).cumprod(1)
    kept = paddle._C_ops.dropout(bits, None, 0.5, False, "downgrade_in_infer", 0, False)
    return kept.sum(1).astype(paddle.int64)


def is_channels_last(x: Tensor) -> bool:
    return False  # a custom op's inputs arrive dense


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and is_tensor(tensor) and not tensor.stop_gradient and paddle.is_grad_enabled()


# Paddle has no RMS norm in its AMP lists: users compose it, and the mean decides.
_AMP_NAMES = {"rms_norm": "mean", "softrelu": "softplus", "power": "pow", "sum": "reduce_sum", "matmul": "matmul_v2"}
_AMP_NAMES["cross_entropy"] = "softmax_with_cross_entropy"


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
