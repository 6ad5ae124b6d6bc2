"""Turns options that users give by name into the numbers that the ops take."""

from collections.abc import Mapping
from typing import TypeVar

from ._ops.activation import ACTIVATIONS, PARAMETER_DEFAULTS

Value = TypeVar("Value")

_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_CHANNEL_AXES = {"NCHW": 1, "NHWC": -1}
_USES_TANH = {"none": False, "tanh": True}
_REDUCTIONS = {"none": (0, False), "sum": (1, False), "mean": (1, True)}


def choose(op: str, argument: str, name: object, choices: Mapping[str, Value]) -> Value:
    if isinstance(name, str) and name in choices:
        return choices[name]
    error = ValueError if isinstance(name, str) else TypeError
    given = f"'{name}'" if isinstance(name, str) else type(name).__name__
    raise error(f"lightop.{op}: {argument} must be one of {', '.join(choices)}, got {given}")


def channel_axis(op: str, data_format: str) -> int:
    return choose(op, "data_format", data_format, _CHANNEL_AXES)


def uses_tanh(op: str, approximate: str) -> bool:
    return choose(op, "approximate", approximate, _USES_TANH)


def reduction_arguments(op: str, reduction: str) -> tuple[int, bool]:
    """Which of a loss op's results to return, and its `mean`."""
    return choose(op, "reduction", reduction, _REDUCTIONS)


def activation_arguments(op: str, act: str, act_param: float | None) -> tuple[int, float]:
    code = choose(op, "act", act, _ACTIVATION_CODES)
    if act not in PARAMETER_DEFAULTS and act_param is not None:
        raise ValueError(f"lightop.{op}: act_param must be None for {act}, which has no parameter, got {act_param}")
    parameter = PARAMETER_DEFAULTS.get(act, 0.0) if act_param is None else act_param
    if parameter is None:
        raise ValueError(f"lightop.{op}: act_param must be a number for {act}, got None")
    return code, parameter
