"""A dense copy with the axes in another order."""

from .common import ALL
from .declaration import DTYPES, Attr, Axes, Backward, Input, Op, Output, Reordering

PERMUTED = Axes("permuted", variadic=True)
ORDER = Attr("order", "int")
X = Input("x", (ALL,), DTYPES[1:-1], differentiable=True)
Y = Output("y", (PERMUTED,), (X,), differentiable=True)

OPS = (
    Op(
        name="permute",
        kernel="permute",
        inputs=(X,),
        outputs=(Y,),
        attrs=(ORDER,),
        reordering=Reordering(ORDER, ALL, PERMUTED),
        backward=Backward(saves=(), attrs=(ORDER,)),
    ),
)
