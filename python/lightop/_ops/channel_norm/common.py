"""What group norm and batch norm share. They are ops on one kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Check, Input, Output
from lightop._core.formula import Example
from lightop._core.stock import Stock
from lightop._ops.common import EPS_IS_USABLE, OUT_DTYPE, channel_axis

CHANNEL_AXIS = Attr(
    "channel_axis", "int", 1, spelling=lambda op: {"data_format": "NCHW" if op["channel_axis"] == 1 else "NHWC"}
)
CHANNELS_LAST = Attr("channels_last", "bool", False)

SAMPLES = Axes("samples")
FEATURES = Axes("features", variadic=True)
X = Input("x", (SAMPLES, FEATURES), differentiable=True)
CHANNELS = Axes("channels", derived=X.extent(CHANNEL_AXIS))
WEIGHT = Input("weight", (CHANNELS,), optional=True, differentiable=True)
BIAS = Input("bias", (CHANNELS,), optional=True, differentiable=True)

Y = Output("y", X.shape, (OUT_DTYPE, X), differentiable=True, channels_last=CHANNELS_LAST)

LAYOUT = (CHANNEL_AXIS, CHANNELS_LAST)
LAYOUT_CHECKS = (
    Check(CHANNEL_AXIS.equals(1) | CHANNEL_AXIS.equals(-1), "channel_axis", "be 1 or -1", CHANNEL_AXIS),
    Check(CHANNEL_AXIS.equals(1) | CHANNELS_LAST.equals(False), "channel_axis", "be 1 for channels_last", CHANNEL_AXIS),
)
COMMON_CHECKS = (
    Check(X.rank >= 2, "x", "have at least 2 axes, for samples and channels", X.rank),
    *LAYOUT_CHECKS,
    EPS_IS_USABLE,
)


def layout_arguments(op: str, x: Tensor, data_format: str) -> tuple[int, bool]:
    axis = channel_axis(op, data_format)
    return axis, axis == 1 and backend_of(x).is_channels_last(x)


def require_frozen(op: str, x: Tensor, **tensors: Tensor | None) -> None:
    backend = backend_of(x)
    for name, tensor in tensors.items():
        if backend.wants_gradient(tensor):
            raise ValueError(f"lightop.{op}: {name} must not require a gradient, since it gets none")


def with_channels_first(stock: Stock, norm: Callable[[Any], Any], x: Any, data_format: str) -> Any:
    if data_format == "NCHW":
        return norm(x)
    spatial = range(1, x.ndim - 1)
    y = norm(stock.permuted(stock.viewable(x), [0, x.ndim - 1, *spatial]))
    return stock.permuted(y, [0, *(axis + 1 for axis in spatial), 1]).contiguous()


def per_channel(vector: Any, x: Any) -> Any:
    return None if vector is None else vector.reshape([-1, *[1] * (x.ndim - 2)])


example = functools.partial(Example, checked=(3, 64, 9, 8), ranks=(2, math.inf))
