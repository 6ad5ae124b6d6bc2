"""Chooses the custom op for a call, as csrc/forms.h describes, and converts its attributes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import paddle

from lightop._core.abi import dtype_name
from lightop._core.declaration import DTYPES, FOR_BACKWARD, Op

_DTYPE_CODES = {dtype: code for code, name in enumerate(DTYPES) for dtype in (name, getattr(paddle, name, name))} | {
    None: 0
}


def custom_op_name(op: Op, form: int) -> str:
    return f"lightop_{op.name}" + f"_v{form}" * (form > 1)


def in_earliest_form(
    op: Op, tensors: Sequence[Any], values: Sequence[Any], *, for_backward: bool
) -> tuple[str, int, list[Any]]:
    """The custom op that a call takes, how many inputs that has, and its declared attributes."""
    attributes = [
        for_backward if attr is FOR_BACKWARD else _CONVERTERS[attr.kind](value)
        for attr, value in zip(op.attrs, values, strict=True)
    ]
    if len(op.forms) == 1:
        return f"lightop_{op.name}", len(tensors), attributes
    form = max(
        *(spec.since for spec, tensor in zip(op.inputs, tensors, strict=True) if tensor is not None),
        *(attr.since for attr, value in zip(op.attrs, attributes, strict=True) if value != (attr.default or 0)),
        1,
    )
    inputs, attrs = (sum(each.since <= form for each in group) for group in (op.inputs, op.attrs))
    return custom_op_name(op, form), inputs, attributes[:attrs]


def dtype_code(dtype: Any) -> int:
    code = _DTYPE_CODES.get(dtype)
    return DTYPES.index(dtype_name(dtype)) if code is None else code


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "int": operator.index,
    "float": lambda value: float(+value),  # the sign refuses a string, which float() would parse
    "dtype": dtype_code,
}
