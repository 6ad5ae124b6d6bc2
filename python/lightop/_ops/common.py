"""The axes and options that several families share."""

from .declaration import Attr, Axes, Check

ALL = Axes("all", variadic=True)
ROWS = Axes("rows", variadic=True)
WIDTH = Axes("width")

OUT_DTYPE = Attr("out_dtype", "dtype")
EPS = Attr("eps", "float", 1e-5)
EPS_IS_USABLE = Check((EPS >= 0) & EPS.is_finite(), "eps", "be finite and not negative", EPS)
