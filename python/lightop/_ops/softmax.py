"""Softmax on any axis, and over attention scores with a scale, a mask, a bias and dropout."""

from .common import ALL, OUT_DTYPE, ROWS, WIDTH
from .declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output
from .dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P

DIM = Attr("dim", "int", -1)
SCALE = Attr("scale", "float", 1.0)
CAUSAL = Attr("causal", "bool", False)

SCORES = Input("x", (ROWS, WIDTH), differentiable=True)
MASKED_OUT = Input("masked_out", (Axes("mask_axes", True),), ("bool",), optional=True, broadcasts_to=SCORES.shape)
BIAS = Input("bias", (Axes("bias_axes", True),), optional=True, differentiable=True, broadcasts_to=SCORES.shape)
PROBABILITIES = Output("y", SCORES.shape, (OUT_DTYPE, SCORES), differentiable=True)
# Each row's largest logit, and the reciprocal of the sum of its exponentials about that.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

SCALE_IS_FINITE = Check(SCALE.is_finite(), "scale", "be finite", SCALE)
CAUSAL_HAS_QUERIES = Check(
    CAUSAL.equals(False) | (SCORES.rank >= 2), "x", "have at least 2 axes, queries and keys, when causal", SCORES.rank
)


def _plain(name: str, *, logarithm: bool) -> Op:
    x = Input("x", (ALL,), differentiable=True)
    y = Output("y", x.shape, (OUT_DTYPE, x), differentiable=True)
    # As in the frameworks, a scalar counts as having one axis.
    in_range = ((ALL.count * -1 <= DIM) & (ALL.count > DIM)) | ((DIM >= -1) & (DIM <= 0))
    return Op(
        name=name,
        kernel="softmax",
        inputs=(x,),
        outputs=(y,),
        attrs=(DIM, OUT_DTYPE),
        checks=(Check(in_range, "dim", ("name one of the ", ALL.count, " axes of x"), DIM),),
        switches={"logarithm": logarithm},
        shardable=(ALL,),
        whole_axis=DIM,
        backward=Backward(saves=(y,), attrs=(DIM,)),
    )


def _attention(name: str, *, dropout: bool) -> Op:
    """Dropout destroys the probabilities, so backward works them out again from x. Without it, y is enough."""
    seed, mask_attrs = ((SEED,), (P, FIXED_SEED)) if dropout else ((), ())
    return Op(
        name=name,
        kernel="softmax",
        inputs=(SCORES, MASKED_OUT, BIAS, *seed),
        outputs=(PROBABILITIES, STATS) if dropout else (PROBABILITIES,),
        attrs=(*mask_attrs, SCALE, CAUSAL, OUT_DTYPE, *((FOR_BACKWARD,) if dropout else ())),
        checks=(SCALE_IS_FINITE, CAUSAL_HAS_QUERIES, *((P_IS_A_PROBABILITY,) if dropout else ())),
        switches={"attention": True},
        shardable=(ROWS,),
        backward=Backward(saves=(SCORES, STATS, MASKED_OUT, BIAS, SEED), attrs=(*mask_attrs, SCALE, CAUSAL))
        if dropout
        else Backward(saves=(PROBABILITIES, BIAS), attrs=(SCALE,)),
    )


OPS = (
    _plain("softmax", logarithm=False),
    _plain("log_softmax", logarithm=True),
    _attention("scale_mask_softmax_dropout", dropout=True),
    _attention("scale_mask_softmax_dropout_eval", dropout=False),
)
