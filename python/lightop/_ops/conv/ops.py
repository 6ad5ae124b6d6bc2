"""conv2d_bias_act: fused where the teller says so, and otherwise its formula."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightop._core import abi
from lightop._core.arguments import type_error
from lightop._core.backend import Dtype, Tensor, backend_of, constant_in_graphs
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import Act

from .declarations import ON_PLAIN_WEIGHTS
from .options import OP, ConvAttributes, conv_attributes

__all__ = ["conv2d_bias_act"]


_INPUTS = tuple(tensor.name for tensor in ON_PLAIN_WEIGHTS.inputs)


def conv2d_bias_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    act: str = "identity",
    act_param: float | None = None,
    residual: Tensor | None = None,
    data_format: str = "NCHW",
) -> Tensor:
    """`act(conv(x) + bias + residual)`, in the residual's dtype if there is one.

    `weight` is [out, in / groups, kh, kw] in either `data_format`. `padding` is an integer, a pair,
    (top, bottom, left, right), "same" or "valid". A PyTorch `channels_last` tensor is "NCHW", and its result stays
    `channels_last`. A call that the teller declines, or that needs a gradient, runs on the framework's own operators.
    """
    backend = backend_of(x)
    stock = backend.stock
    _require_tensors(x, weight, bias, residual)
    attrs = conv_attributes(stride, padding, dilation, groups, act, act_param, data_format, backend.is_channels_last(x))
    dtype = x.dtype if residual is None else residual.dtype
    if (narrow := backend.autocast_operand_dtype("conv2d", x)) is not None:
        x, weight, bias, dtype = _under_autocast(narrow, x, weight, bias, residual, act, dtype)

    tensors = x, weight, bias, residual
    fuses, empty_result = _plan(*backend.tracing.describe_convolution(tensors, attrs))
    if (fuses or empty_result is not None) and not stock.may_need_gradient(tensors) and dtype == x.dtype:
        return backend.call(OP, *tensors, *attrs)[0]
    if empty_result is None:
        y = _stock_convolution(stock, x, weight, bias, attrs)
    else:
        y = _convolution_of_nothing(stock, x, weight, bias, attrs, empty_result)
    return _finished(stock, y, residual, act, attrs, dtype)


def _require_tensors(x: object, weight: object, bias: object, residual: object) -> None:
    backend = backend_of(x)
    valid = (
        backend.is_tensor(x),
        backend.is_tensor(weight),
        bias is None or backend.is_tensor(bias),
        residual is None or backend.is_tensor(residual),
    )
    if False in valid:
        wrong = valid.index(False)
        raise type_error(OP, _INPUTS[wrong], "a tensor", (x, weight, bias, residual)[wrong])


def _under_autocast(narrow: Dtype, x: Any, weight: Any, bias: Any, residual: Any, act: str, dtype: Dtype) -> Any:
    """The convolution's operands and the result's dtype."""
    backend = backend_of(x)
    operands = [t if t is None or t.dtype not in backend.FLOATS else backend.cast(t, narrow) for t in (x, weight, bias)]
    return *operands, backend.autocast_dtype(act, operands[0], residual) or dtype


@constant_in_graphs
def _plan(tensors: tuple[Any, ...], attrs: tuple[Any, ...]) -> tuple[bool, tuple[int, ...] | None]:
    """Checks a call, given each tensor's (shape, dtype, device).

    Returns whether to fuse it and, if x or the weight is empty, the result's shape.
    """
    return _cached_plan(tensors, attrs)


@functools.lru_cache(maxsize=4096)
def _cached_plan(tensors: tuple[Any, ...], attrs: tuple[Any, ...]) -> tuple[bool, tuple[int, ...] | None]:
    device = str(tensors[0][2])
    for name, tensor in zip(_INPUTS, tensors, strict=True):
        if tensor and str(tensor[2]) != device:
            raise ValueError(f"lightop.{OP}: {name} must be on {device} like the other tensors, got {tensor[2]}")
    types = [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors]
    named = dict(zip(ConvAttributes._fields, attrs, strict=True))
    (result,) = abi.infer(ON_PLAIN_WEIGHTS, types, named)
    shape = tuple(result.shape[: result.rank])
    is_empty = (0 in tensors[0][0] or 0 in tensors[1][0]) and abi.UNKNOWN not in shape
    return bool(
        abi.tell(ON_PLAIN_WEIGHTS, types, named, abi.device_kind(device)).profitable
    ), shape if is_empty else None


def _formula(stock: Stock, x: Any, weight: Any, bias: Any, residual: Any, act: str, **options: Any) -> Any:
    """The steps that the function takes when it does not fuse."""
    backend = backend_of(x)
    attrs = conv_attributes(act=act, channels_last=backend.is_channels_last(x), **options)
    dtype = x.dtype if residual is None else residual.dtype
    if (narrow := backend.autocast_operand_dtype("conv2d", x)) is not None:
        x, weight, bias, dtype = _under_autocast(narrow, x, weight, bias, residual, act, dtype)
    return _finished(stock, _stock_convolution(stock, x, weight, bias, attrs), residual, act, attrs, dtype)


def _stock_convolution(stock: Stock, x: Any, weight: Any, bias: Any, attrs: ConvAttributes) -> Any:
    if weight.dtype == x.dtype and (bias is None or bias.dtype == x.dtype) and stock.computes_in(x):
        return stock.convolve(x, weight, bias, attrs)
    return stock.convolve(stock.widened(x), stock.widened(weight), None if bias is None else stock.widened(bias), attrs)


def _convolution_of_nothing(stock: Stock, x: Any, weight: Any, bias: Any, attrs: ConvAttributes, shape: Extents) -> Any:
    """Frameworks refuse most empty operands. The products with zero give x and the weight their zero gradients."""
    per_channel = (stock.widened(weight) * 0).sum([1, 2, 3]) + (stock.widened(x) * 0).sum()
    if bias is not None:
        per_channel = per_channel + stock.widened(bias)
    channels = shape[attrs.channel_axis]
    return stock.zeros(shape, x) + per_channel.reshape([channels, 1, 1] if attrs.channel_axis == 1 else [channels])


def _finished(stock: Stock, y: Any, residual: Any, act: str, attrs: ConvAttributes, dtype: Dtype) -> Any:
    if y.dtype != dtype:
        y = stock.widened(y)
    if residual is not None:
        y = y + stock.cast(stock.shaped_like(residual, y), y.dtype)
    return stock.laid_out(stock.cast(stock.activations[act](y, attrs.act_param), dtype), attrs)


def _three_by_three(make: Maker, shape: Extents, depthwise: bool = False) -> Arguments:
    """At NxHxWxC, for inference."""
    channels, groups = shape[3], shape[3] if depthwise else 1
    weight, bias = make.constant((channels, channels // groups, 3, 3)), make.constant((channels,))
    options = {"padding": 1, "groups": groups, "act": "silu", "data_format": "NHWC"}
    return {"x": make.constant(shape), "weight": weight, "bias": bias, **options}


_ON_CPU = {"cpu": ("float32",)}
_DEPTHWISE = Example(
    functools.partial(_three_by_three, depthwise=True),
    (2, 13, 11, 64),
    ranks=(4, 4),
    variant="depthwise",
    dtypes=_ON_CPU,
)
_DENSE = replace(
    _DEPTHWISE,
    arguments=_three_by_three,
    timed=(8, 56, 56, 64),
    variant="dense",
    dtypes={**_ON_CPU, **ON_TENSOR_CORES},
    needs_tensor_cores=True,
)
FORMULAS = (Formula(conv2d_bias_act, _formula, _DENSE, _DEPTHWISE, results=()),)


def _op_formula(stock: Stock, x: Any, weight: Any, bias: Any, residual: Any, act: str, **others: Any) -> Any:
    others |= {"act": Act[act], "act_param": others["act_param"] or 0.0}
    attrs = ConvAttributes(*(others[name] for name in ConvAttributes._fields))
    return _finished(stock, _stock_convolution(stock, x, weight, bias, attrs), residual, act, attrs, x.dtype)


OP_FORMULAS = {OP: _op_formula}
