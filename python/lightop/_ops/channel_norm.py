"""Group norm and batch norm, with an activation before or after: seven ops on one kernel."""

from dataclasses import replace

from .activation import ACT, ACT_CHECKS, ACT_PARAM, ACTIVATIONS
from .common import EPS, EPS_IS_USABLE, OUT_DTYPE
from .declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output

CHANNEL_AXIS = Attr("channel_axis", "int", 1)
CHANNELS_LAST = Attr("channels_last", "bool", False)
NUM_GROUPS = Attr("num_groups", "int")
ALPHA = Attr("alpha", "float", 1.0)
MOMENTUM = Attr("momentum", "float", 0.1)
UNBIASED = Attr("unbiased_running_var", "bool", True)

SAMPLES = Axes("samples")
X = Input("x", (SAMPLES, Axes("features", variadic=True)), differentiable=True)
CHANNELS = Axes("channels", derived=X.extent(CHANNEL_AXIS))
GROUPS = Axes("groups", derived=NUM_GROUPS)

RESIDUAL = Input("residual", X.shape, optional=True, differentiable=True)
WEIGHT = Input("weight", (CHANNELS,), optional=True, differentiable=True)
BIAS = Input("bias", (CHANNELS,), optional=True, differentiable=True)
RUNNING_MEAN, RUNNING_VAR = Input("running_mean", (CHANNELS,)), Input("running_var", (CHANNELS,))

Y = Output("y", X.shape, (OUT_DTYPE, X), differentiable=True, channels_last=CHANNELS_LAST)
# The mean, and the reciprocal of the deviation. A batch norm always makes them, because torch.compile cannot
# take an optional output from an op that updates an input.
GROUP_STATS = Output("stats", (SAMPLES, GROUPS, 2), ("float32",), produced_if=FOR_BACKWARD)
BATCH_STATS = Output("stats", (CHANNELS, 2), ("float32",))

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
GROUP_CHECKS = (
    Check(NUM_GROUPS >= 1, "num_groups", "be at least 1", NUM_GROUPS),
    Check(
        (CHANNELS.extent % NUM_GROUPS).equals(0),
        "num_groups",
        ("divide the ", CHANNELS.extent, " channels"),
        NUM_GROUPS,
    ),
)
ALPHA_IS_USABLE = Check(ALPHA.is_finite() & ALPHA.differs_from(0), "alpha", "be finite and not zero", ALPHA)
TRAINING_CHECKS = (
    Check((MOMENTUM >= 0) & (MOMENTUM <= 1), "momentum", "be between 0 and 1", MOMENTUM),
    Check(
        X.elements.differs_from(CHANNELS.extent)
        | X.elements.equals(0)
        | UNBIASED.equals(False)
        | RUNNING_VAR.is_absent,
        "x",
        "have more than 1 value in each channel to give an unbiased variance",
        1,
    ),
)


def _group_norm(name: str, *, act: str = "identity", celu: bool = False) -> Op:
    attrs = (NUM_GROUPS, *((ALPHA,) if celu else ()), *LAYOUT)
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, WEIGHT, BIAS),
        outputs=(Y, GROUP_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, FOR_BACKWARD),
        checks=(*COMMON_CHECKS, *GROUP_CHECKS, *((ALPHA_IS_USABLE,) if celu else ())),
        switches={"act": ACTIVATIONS.index(act), "celu": celu},
        shardable=(SAMPLES,),
        backward=Backward(saves=(X, GROUP_STATS, WEIGHT, BIAS), attrs=attrs),
    )


def _batch_norm(name: str, *, training: bool, act: str | None) -> Op:
    attrs = (*(() if act else (ACT, ACT_PARAM)), *LAYOUT)
    running = [replace(tensor, optional=training, mutable=training) for tensor in (RUNNING_MEAN, RUNNING_VAR)]
    return Op(
        name=name,
        kernel="channel_norm",
        inputs=(X, *running, WEIGHT, BIAS, RESIDUAL),
        outputs=(replace(Y, dtype=(OUT_DTYPE, RESIDUAL, X)), BATCH_STATS),
        attrs=(*attrs, EPS, OUT_DTYPE, *((MOMENTUM, UNBIASED) if training else ())),
        checks=(*COMMON_CHECKS, *(() if act else ACT_CHECKS), *(TRAINING_CHECKS if training else ())),
        switches={"across_batch": True, "frozen": not training} | ({"act": ACTIVATIONS.index(act)} if act else {}),
        backward=Backward(saves=(X, BATCH_STATS, WEIGHT, BIAS, RESIDUAL), attrs=attrs),
    )


def _batch_norms(name: str, act: str | None = None) -> tuple[Op, Op]:
    """Evaluation is an op of its own, so that frameworks can see that it updates nothing."""
    evaluation = _batch_norm(f"{name}_eval", training=False, act=act)
    return replace(_batch_norm(name, training=True, act=act), evaluation=evaluation), evaluation


OPS = (
    _group_norm("groupnorm"),
    _group_norm("gn_silu", act="silu"),
    _group_norm("celu_gn", celu=True),
    *_batch_norms("bn_act"),
    *_batch_norms("bn_relu", "relu"),
)
