"""The activations that an op can be asked to apply. common_kernels/runtime/activation.h computes them."""

from .declaration import Attr, Check

# In the order of lightop.h, so that a name's index is its value there.
ACTIVATIONS = (
    *("identity", "relu", "relu6", "clipped_relu", "leaky_relu", "softrelu", "abs", "power"),
    *("sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hardswish", "hardsigmoid"),
)
# Those that take `act_param`, with its default if it has one.
PARAMETER_DEFAULTS: dict[str, float | None] = {
    "clipped_relu": None,
    "leaky_relu": 0.01,
    "power": None,
    "hardsigmoid": 1 / 6,
}

ACT = Attr("act", "int")
ACT_PARAM = Attr("act_param", "float")
ACT_CHECKS = (
    Check((ACT >= 0) & (len(ACTIVATIONS) > ACT), "act", "be one of the LIGHTOP_ACT constants", ACT),
    Check(ACT_PARAM.is_finite(), "act_param", "be finite", ACT_PARAM),
    Check(
        ACT.differs_from(ACTIVATIONS.index("clipped_relu")) | (ACT_PARAM >= 0),
        "act_param",
        "be at least 0 for clipped_relu",
        ACT_PARAM,
    ),
)
