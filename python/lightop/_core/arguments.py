"""Checks users' arguments in Python, and names the one that is wrong."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TypeVar

from .declaration import Op

Value = TypeVar("Value")

_SCALARS: dict[str, tuple[type, str]] = {
    "bool": (bool, "a bool"),
    "int": (Integral, "an integer"),
    "float": (Real, "a number"),
}


def type_error(op_name: str, argument: str, expected: str, value: object) -> TypeError:
    return TypeError(f"lightop.{op_name}: {argument} must be {expected}, got {type(value).__name__}")


def check_argument_types(
    op: Op,
    arguments: Sequence[object],
    tensor_types: type | tuple[type, ...],
    dtype_types: type | tuple[type, ...],
) -> None:
    """Eager calls run this only once they have failed, so that good ones pay nothing."""
    tensors, values = op.split(arguments)
    for tensor, value in zip(op.inputs, tensors, strict=True):
        if not isinstance(value, tensor_types) and not (tensor.optional and value is None):
            raise type_error(op.name, tensor.name, "a tensor", value) from None
    for attr, value in zip(op.attrs, values, strict=True):
        accepted, expected = _SCALARS.get(attr.kind) or (dtype_types, "a dtype or None")
        if not isinstance(value, accepted) and not (attr.kind == "dtype" and value is None):
            raise type_error(op.name, attr.name, expected, value) from None


def positive_integer(caller: str, argument: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise type_error(caller, argument, "an integer", value)
    if int(value) < 1:
        raise ValueError(f"lightop.{caller}: {argument} must be at least 1, got {value}")
    return int(value)


def choose(op: str, argument: str, name: object, choices: Mapping[str, Value]) -> Value:
    if isinstance(name, str) and name in choices:
        return choices[name]
    error = ValueError if isinstance(name, str) else TypeError
    given = f"'{name}'" if isinstance(name, str) else type(name).__name__
    raise error(f"lightop.{op}: {argument} must be one of {', '.join(choices)}, got {given}")
