"""Dropout with a bias and a residual, and activations with a bias or a gate: seven ops on two kernels."""

from .common import ALL, OUT_DTYPE, ROWS, WIDTH
from .declaration import Attr, Axes, Backward, Check, Input, Op, Output, Shape
from .dropout import FIXED_SEED, P_IS_A_PROBABILITY, SCALE_BY_KEEP, SEED, P

HALF = Axes("half", derived=WIDTH.extent // 2)
APPROXIMATE = Attr("approximate", "bool", False)  # GELU by tanh


def _operand(name: str, shape: Shape, optional: bool = False) -> Input:
    return Input(name, shape, optional=optional, differentiable=True)


def _droppath() -> Op:
    x, attrs = _operand("x", (ALL,)), (P, FIXED_SEED, SCALE_BY_KEEP)
    return Op(
        name="droppath",
        kernel="dropout_add",
        inputs=(x, SEED),
        outputs=(Output("y", x.shape, (x,), differentiable=True),),
        attrs=attrs,
        checks=(P_IS_A_PROBABILITY, Check(ALL.count >= 1, "x", "have at least 1 axis, for samples", ALL.count)),
        switches={"droppath": True},
        shardable=(ALL,),
        backward=Backward(saves=(SEED,), attrs=attrs),
    )


def _dropout_add(name: str, shape: tuple[Axes, ...], bias: tuple[Input, ...] = ()) -> Op:
    residual = _operand("residual", shape)
    return Op(
        name=name,
        kernel="dropout_add",
        inputs=(_operand("x", shape), *bias, residual, SEED),
        outputs=(Output("y", shape, (residual,), differentiable=True),),
        attrs=(P, FIXED_SEED),
        checks=(P_IS_A_PROBABILITY,),
        shardable=shape,
        backward=Backward(saves=(SEED,), attrs=(P, FIXED_SEED), addend=residual),
    )


def _activation(name: str, inputs: tuple[Input, ...], *, gelu: bool, packed: bool = False) -> Op:
    """With `packed`, x holds the gate and then what it multiplies."""
    shape, attrs = (ROWS, HALF) if packed else inputs[0].shape, (APPROXIMATE,) if gelu else ()
    is_even = Check((WIDTH.extent % 2).equals(0), "the last axis of x", "have an even extent", WIDTH.extent)
    return Op(
        name=name,
        kernel="activation",
        inputs=inputs,
        outputs=(Output("y", shape, (OUT_DTYPE, inputs[0]), differentiable=True),),
        attrs=(*attrs, OUT_DTYPE),
        checks=(is_even,) if packed else (),
        switches={"gelu": gelu, "packed": packed},
        shardable=tuple(axes for axes in shape if isinstance(axes, Axes) and not axes.derived),
        backward=Backward(saves=inputs, attrs=attrs),
    )


_BIASED = (_operand("x", (ROWS, WIDTH)), _operand("bias", (WIDTH,), optional=True))
_GATED = (_operand("gate", (ALL,)), _operand("up", (ALL,)))

OPS = (
    _droppath(),
    _dropout_add("add_dropout", (ALL,)),
    _dropout_add("bias_dropout_add", (ROWS, WIDTH), (_operand("bias", (WIDTH,)),)),
    _activation("bias_gelu", _BIASED, gelu=True),
    _activation("bias_swiglu", _BIASED, gelu=False, packed=True),
    _activation("swiglu", _GATED, gelu=False),
    _activation("geglu", _GATED, gelu=True),
)
