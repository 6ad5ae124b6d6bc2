"""The axes and options that several families share."""

from collections.abc import Sequence
from typing import Any

from lightop._core.arguments import choose
from lightop._core.backend import backend_of
from lightop._core.declaration import Attr, Axes, Check

ALL = Axes("all", variadic=True)
ROWS = Axes("rows", variadic=True)
WIDTH = Axes("width")

OUT_DTYPE = Attr("out_dtype", "dtype")
EPS = Attr("eps", "float", 1e-5)
EPS_IS_USABLE = Check((EPS >= 0) & EPS.is_finite(), "eps", "be finite and not negative", EPS)


_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}


def channel_axis(op: str, data_format: str) -> int:
    return choose(op, "data_format", data_format, _CHANNEL_AXES)


def scaled_and_shifted(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


# The shapes of a transformer's and of Swin's activations, which several families are timed at.
TOKEN_ROWS, WINDOW_ROWS = (1, 2048, 3072), (128, 3136, 96)


def has_shape(tensor: Any, wanted: Sequence[int]) -> bool:
    """A Paddle program has -1 for an extent that it does not know, and a trace has tensors for all."""
    shape, holds = tensor.shape, backend_of(tensor).tracing.constant
    return len(shape) == len(wanted) and all(
        [holds(a == b) or holds(a < 0) or holds(b < 0) for a, b in zip(shape, wanted, strict=True)]
    )
