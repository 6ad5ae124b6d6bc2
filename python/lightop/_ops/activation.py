"""The activations that an op can be asked to apply. common_kernels/runtime/activation.h computes them."""

from enum import IntEnum

from lightop._core.arguments import choose
from lightop._core.declaration import Attr, Check


class Act(IntEnum):
    """With the values that lightop.h gives them."""

    identity = 0
    relu = 1
    relu6 = 2
    clipped_relu = 3
    leaky_relu = 4
    softrelu = 5
    abs = 6
    power = 7
    sigmoid = 8
    tanh = 9
    silu = 10
    gelu = 11
    gelu_tanh = 12
    hardswish = 13
    hardsigmoid = 14


# Those that take `act_param`, with its default if it has one.
PARAMETER_DEFAULTS: dict[str, float | None] = {
    "clipped_relu": None,
    "leaky_relu": 0.01,
    "power": None,
    "hardsigmoid": 1 / 6,
    "elu": 1.0,
    "softcap": None,
}

ACT = Attr("act", "int", choices=Act, spelling=lambda op: named(Act(op["act"]).name, op["act_param"]))
ACT_PARAM = Attr("act_param", "float")
ACT_CHECKS = (
    Check(ACT_PARAM.is_finite(), "act_param", "be finite", ACT_PARAM),
    Check(
        ACT.differs_from(Act.clipped_relu) | (ACT_PARAM >= 0),
        "act_param",
        "be at least 0 for clipped_relu",
        ACT_PARAM,
    ),
)


_ACTIVATION_CODES = {act.name: act.value for act in Act}


def named(act: str, act_param: float) -> dict[str, object]:
    return {"act": act, "act_param": act_param if act in PARAMETER_DEFAULTS else None}


def activation_arguments(
    op: str, act: str, act_param: float | None, codes: dict[str, int] = _ACTIVATION_CODES
) -> tuple[int, float]:
    code = choose(op, "act", act, codes)
    if act not in PARAMETER_DEFAULTS and act_param is not None:
        raise ValueError(f"lightop.{op}: act_param must be None for {act}, which has no parameter, got {act_param}")
    parameter = PARAMETER_DEFAULTS.get(act, 0.0) if act_param is None else act_param
    if parameter is None:
        raise ValueError(f"lightop.{op}: act_param must be a number for {act}, got None")
    return code, parameter
