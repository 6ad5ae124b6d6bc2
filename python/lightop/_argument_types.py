"""Names the argument of a wrong Python type. Frameworks refuse such calls too, but do not say it so."""

from collections.abc import Sequence
from numbers import Integral, Real

from ._ops import OPS

_SCALARS: dict[str, tuple[type, str]] = {
    "bool": (bool, "a bool"),
    "int": (Integral, "an integer"),
    "float": (Real, "a number"),
}


def type_error(op_name: str, argument: str, expected: str, value: object) -> TypeError:
    return TypeError(f"lightop.{op_name}: {argument} must be {expected}, got {type(value).__name__}")


def check_argument_types(
    op_name: str,
    arguments: Sequence[object],
    tensor_types: type | tuple[type, ...],
    dtype_types: type | tuple[type, ...],
) -> None:
    """Eager calls run this only once they have failed, so that good ones pay nothing."""
    op = OPS[op_name]
    for tensor, value in zip(op.inputs, arguments, strict=False):
        if not isinstance(value, tensor_types) and not (tensor.optional and value is None):
            raise type_error(op_name, tensor.name, "a tensor", value) from None
    for attr, value in zip(op.attrs, arguments[len(op.inputs) :], strict=False):
        accepted, expected = _SCALARS.get(attr.kind) or (dtype_types, "a dtype or None")
        if not isinstance(value, accepted) and not (attr.kind == "dtype" and value is None):
            raise type_error(op_name, attr.name, expected, value) from None


def positive_integer(caller: str, argument: str, value: object) -> int:
    if not isinstance(value, Integral):
        raise type_error(caller, argument, "an integer", value)
    if int(value) < 1:
        raise ValueError(f"lightop.{caller}: {argument} must be at least 1, got {value}")
    return int(value)
