"""Writes in place in a static program, whose passes take a value to be the same wherever it is read."""

from collections.abc import Iterable
from typing import Any

import paddle
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.pir import Value


def record(old: Any, new: Value) -> None:
    """Makes later code read `new`, as `to_static` does after an assignment to a slice.

    Otherwise Paddle would merge reads from either side of the write, and save a program without it.
    """
    new.stop_gradient = True
    _global_inplace_map.add(paddle.static.default_main_program(), old, new)


def latest(tensor: Any) -> Any:
    new = _global_inplace_map.get(paddle.static.default_main_program(), tensor) if isinstance(tensor, Value) else None
    return tensor if new is None else new


def kept_from_folding(written: Any, operands: Iterable[Any]) -> Any:
    """The predictor works out only once any op that reads nothing but parameters, even if one is a buffer that changes.

    Where that would catch an earlier read or the write itself, they get the buffer through an op that it cannot fold.
    """
    if not _is_parameter(written) or (written.use_empty() and not all(map(_is_parameter, operands))):
        return written
    resume = paddle.pir.get_current_insertion_point()
    paddle.pir.set_insertion_point_after(written.get_defining_op())
    (variable,) = paddle._C_ops._run_custom_op("lightop_variable", written, paddle.randint(0, 1, [0]))
    paddle.pir.set_insertion_point(resume)
    written.replace_all_uses_with(variable)
    variable.get_defining_op().operand(0).set_source(written)
    record(written, variable)
    return variable


def _is_parameter(tensor: Any) -> bool:
    return (
        isinstance(tensor, Value) and (op := tensor.get_defining_op()) is not None and op.name() == "builtin.parameter"
    )
