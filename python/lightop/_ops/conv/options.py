"""Turns a convolution's options, as users give them, into the op's attributes."""

import operator
from numbers import Real
from typing import Any, NamedTuple

from lightop._core.arguments import type_error
from lightop._ops.activation import activation_arguments
from lightop._ops.common import channel_axis

OP = "conv2d_bias_act"
_NO_PADS = (0, 0, 0, 0)
_PADDING = "an integer, a pair, (top, bottom, left, right), 'same' or 'valid'"
_PAIR = "an integer or a pair of integers"


class ConvAttributes(NamedTuple):
    """In their declared order."""

    stride_h: int
    stride_w: int
    pad_top: int
    pad_bottom: int
    pad_left: int
    pad_right: int
    same: bool
    dilation_h: int
    dilation_w: int
    groups: int
    act: int
    act_param: float
    channel_axis: int
    channels_last: bool

    @property
    def strides(self) -> list[int]:
        return [self.stride_h, self.stride_w]

    @property
    def dilations(self) -> list[int]:
        return [self.dilation_h, self.dilation_w]

    def pads(self, axis: int, size: Any, kernel: int) -> tuple[Any, Any]:
        """Before and after spatial axis 0 or 1. `size` may be symbolic."""
        if not self.same:
            return (self.pad_left, self.pad_right) if axis else (self.pad_top, self.pad_bottom)
        stride, reach = self.strides[axis], (kernel - 1) * self.dilations[axis]
        total = reach if stride == 1 else reach - (size + stride - 1) % stride
        if reach < stride - 1:
            total = (total + abs(total)) // 2  # max(total, 0), without a branch on the size
        return total // 2, total - total // 2


def _integer(argument: str, value: Any, expected: str) -> int:
    if not isinstance(value, int) and (not isinstance(value, Real) or not hasattr(value, "__index__")):
        raise type_error(OP, argument, expected, value)
    number = operator.index(value)
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"lightop.{OP}: {argument} must fit in 64 bits, got {number}")
    return number


def _integers(argument: str, value: Any, expected: str, lengths: tuple[int, ...] = (2,)) -> list[int]:
    if type(value) is int and 0 <= value < 1 << 63:  # the usual case, kept cheap
        return [operator.index(value)] * 2
    if not isinstance(value, (tuple, list)):
        return [_integer(argument, value, expected)] * 2
    if len(value) not in lengths:
        raise ValueError(f"lightop.{OP}: {argument} must be {expected}, got {len(value)} values")
    return [_integer(argument, item, expected) for item in value]


def _pads(padding: Any) -> tuple[int, int, int, int]:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"lightop.{OP}: padding must be {_PADDING}, got '{padding}'")
        return _NO_PADS
    pads = _integers("padding", padding, _PADDING, (2, 4))
    return (pads[0], pads[0], pads[1], pads[1]) if len(pads) == 2 else (pads[0], pads[1], pads[2], pads[3])


def conv_attributes(
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    act: str,
    act_param: float | None,
    data_format: str,
    channels_last: bool,
) -> ConvAttributes:
    """Checks the options' types and forms. The core checks their values."""
    stride_h, stride_w = _integers("stride", stride, _PAIR)
    dilation_h, dilation_w = _integers("dilation", dilation, _PAIR)
    code, parameter = activation_arguments(OP, act, act_param)
    if not isinstance(parameter, (float, Real)):
        raise type_error(OP, "act_param", "a number", parameter)
    axis = channel_axis(OP, data_format)
    return ConvAttributes(
        stride_h,
        stride_w,
        *_pads(padding),
        isinstance(padding, str) and padding == "same",
        dilation_h,
        dilation_w,
        _integer("groups", groups, "an integer"),
        code,
        float(parameter),
        axis,
        channels_last and axis == 1,
    )
