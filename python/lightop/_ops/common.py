"""The axes and options that several families share."""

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
