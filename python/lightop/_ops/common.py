"""The axes and options that several families share."""

from typing import Any

from lightop._core.arguments import choose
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
