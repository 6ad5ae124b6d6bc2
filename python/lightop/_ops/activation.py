"""The activations that an op can be asked to apply. common_kernels/runtime/activation.h computes them."""

from lightop._core.arguments import choose
from lightop._core.declaration import Attr, Check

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


_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def activation_arguments(op: str, act: str, act_param: float | None) -> tuple[int, float]:
    code = choose(op, "act", act, _ACTIVATION_CODES)
    if act not in PARAMETER_DEFAULTS and act_param is not None:
        raise ValueError(f"lightop.{op}: act_param must be None for {act}, which has no parameter, got {act_param}")
    parameter = PARAMETER_DEFAULTS.get(act, 0.0) if act_param is None else act_param
    if parameter is None:
        raise ValueError(f"lightop.{op}: act_param must be a number for {act}, got None")
    return code, parameter
