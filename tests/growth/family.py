"""What a later release might declare. `later_release.py` adds it to a copy of the package, as a family."""

from dataclasses import replace
from enum import IntEnum

from lightop._core.declaration import ANY_DTYPE, FLOAT8S, Attr, Axes, Backward, Input, Op, Output
from lightop._ops.common import ALL, WIDTH
from lightop._ops.row_norm import layer_norm


class ShiftSign(IntEnum):
    plus = 0
    minus = 5


def _layernorm():
    """Grows twice: y = norm(x) * (weight + gain) + bias ± shift. What is new is declared first, to no effect."""
    (released,) = (op for op in layer_norm.OPS if op.name == "layernorm")
    layer_norm.OPS = tuple(op for op in layer_norm.OPS if op is not released)
    latest = released.forms[-1]
    shift = Input("shift", (WIDTH,), optional=True, differentiable=True, since=latest + 1)
    gain = Attr("gain", "float", 0.0, since=latest + 1)
    sign = Attr("sign", "int", ShiftSign.plus, choices=ShiftSign, since=latest + 2)
    return replace(
        released,
        kernel="shifted_norm",
        inputs=(shift, *released.inputs),
        attrs=(sign, gain, *released.attrs),
        backward=Backward(saves=(shift, *released.backward.saves), attrs=(sign, gain, *released.backward.attrs)),
    )


def _write_cache():
    """cache[:, position : position + tokens] = rows"""
    batch = Axes("batch")
    cache = Input("cache", (batch, Axes("capacity"), WIDTH), ANY_DTYPE, mutable=True)
    rows = Input("rows", (batch, Axes("tokens"), WIDTH), ANY_DTYPE, dtype_of=cache)
    return Op("write_cache", "write_cache", (cache, rows), (), (Attr("position", "int", 0, varies=True),))


def _crowd():
    """Only the last of each kind of argument matter: y = x * factor, and count += 1."""
    x, factor = Input("x", (ALL,), differentiable=True), Attr("factor", "float")
    return Op(
        name="crowd",
        kernel="crowd",
        inputs=(
            *(Input(f"input_{i}", (ALL,), optional=True) for i in range(34)),
            x,
            Input("count", (1,), mutable=True),
        ),
        outputs=(
            *(Output(f"output_{i}", (0,), (x,)) for i in range(31)),
            Output("y", (ALL,), (x,), differentiable=True),
        ),
        attrs=(*(Attr(f"attr_{i}", "int") for i in range(17)), factor),
        backward=Backward(saves=(), attrs=(factor,)),
    )


def _as_float8():
    dtype = Attr("dtype", "dtype", dtypes=FLOAT8S)
    return Op(
        "as_float8", "as_float8", (Input("bits", (WIDTH,), ("uint8",)),), (Output("y", (WIDTH,), (dtype,)),), (dtype,)
    )


# Returns the index of the device that its workspace was sized for.
_SIZED_FOR = Op("sized_for", "sized_for", (Input("x", (ALL,)),), (Output("y", (1,), ("int64",)),))

OPS = (_layernorm(), _write_cache(), _crowd(), _as_float8(), _SIZED_FOR)
