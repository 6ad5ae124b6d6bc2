"""Layer norm and RMS norm over the last axis, with their fused forms: nine ops on one kernel."""

from .common import EPS, EPS_IS_USABLE, OUT_DTYPE, ROWS, WIDTH
from .declaration import FOR_BACKWARD, Attr, Backward, Check, Input, Op, Output
from .dropout import FIXED_SEED, P_IS_A_PROBABILITY, SCALE_BY_KEEP, SEED, P

X = Input("x", (ROWS, WIDTH), differentiable=True)
RESIDUAL = Input("residual", (ROWS, WIDTH), differentiable=True)
INPUT_BIAS = Input("input_bias", (WIDTH,), differentiable=True)
WEIGHT = Input("weight", (WIDTH,), optional=True, differentiable=True)
BIAS = Input("bias", (WIDTH,), optional=True, differentiable=True)

RETURN_SUM = Attr("return_sum", "bool", False)

Y = Output("y", (ROWS, WIDTH), (OUT_DTYPE, X), differentiable=True)
SUM = Output("sum", (ROWS, WIDTH), (RESIDUAL,), produced_if=RETURN_SUM | FOR_BACKWARD, differentiable=RETURN_SUM)
# Each row's mean, zero for RMS norms, and the reciprocal of its deviation.
STATS = Output("stats", (ROWS, 2), ("float32",), produced_if=FOR_BACKWARD)

X_HAS_SAMPLES = Check(X.rank >= 2, "x", "have at least 2 axes, the first for samples", X.rank)


def _row_norm(
    name: str, *, centered: bool, dropout: bool = False, droppath: bool = False, adds: tuple[Input, ...] = ()
) -> Op:
    random = dropout or droppath
    seed = (SEED,) if random else ()
    mask_attrs = ((P, FIXED_SEED) if random else ()) + ((SCALE_BY_KEEP,) if droppath else ())
    return Op(
        name=name,
        kernel="row_norm",
        inputs=(X, *adds, WEIGHT, *((BIAS,) if centered else ()), *seed),
        outputs=(Y, SUM, STATS) if adds else (Y, STATS),
        attrs=(*mask_attrs, EPS, OUT_DTYPE, *((RETURN_SUM,) if adds else ()), FOR_BACKWARD),
        checks=(
            EPS_IS_USABLE,
            *((P_IS_A_PROBABILITY,) if random else ()),
            *((X_HAS_SAMPLES,) if droppath else ()),
        ),
        switches={"centered": centered, "droppath": droppath},
        shardable=(ROWS,),
        # One activation is kept: the sum, or else x, from which backward makes dropout(x) again.
        backward=Backward(saves=(SUM if adds else X, STATS, WEIGHT, *seed), attrs=mask_attrs),
    )


OPS = (
    _row_norm("layernorm", centered=True),
    _row_norm("ln_dropout", centered=True, dropout=True),
    _row_norm("ln_add_dropout", centered=True, dropout=True, adds=(RESIDUAL,)),
    _row_norm("ln_add_dropout_bias", centered=True, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
    _row_norm("ln_droppath", centered=True, droppath=True),
    _row_norm("rmsnorm", centered=False),
    _row_norm("rn_dropout", centered=False, dropout=True),
    _row_norm("rn_add_dropout", centered=False, dropout=True, adds=(RESIDUAL,)),
    _row_norm("rn_add_dropout_bias", centered=False, dropout=True, adds=(RESIDUAL, INPUT_BIAS)),
)
