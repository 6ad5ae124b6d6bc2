"""Writes in place in a static program, whose passes take a value to be the same wherever it is read."""

import functools
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.pir import Value
from paddle.static import pir_io

from lightop._core.declaration import Op
from lightop._ops import OPS

from .forms import custom_op_name

# Those that still write in a program for inference. Paddle marks an op that works in place with an underscore.
_WRITERS = {
    f"custom_op.{custom_op_name(op, form)}_"
    for op in OPS.values()
    if op.updated and not op.evaluation
    for form in op.forms
}
_prune = pir_io.pir_prune_with_input


@functools.wraps(_prune)
def _prune_all_but_writes(program: Any, feed_vars: Any, target_vars: Any) -> None:
    """Saving keeps only what the outputs depend on, and would drop a write that only the next run reads."""
    written = [op.results()[-1] for op in program.global_block().ops if op.name() in _WRITERS]
    _prune(program, feed_vars, [*target_vars, *written])


pir_io.pir_prune_with_input = _prune_all_but_writes


def require_own_block(op: Op, index: int, written: Any) -> None:
    """Paddle would not order a later read after a branch or a loop that writes to a value from outside it."""
    if not op.evaluation and _is_from_outside(written, paddle.pir.get_current_insertion_point().block()):
        raise ValueError(
            f"lightop.{op.name}: {op.inputs[index].name} is updated in place, so inside a program's branch or loop it "
            "must be made there, or be one of the loop's variables"
        )


def record(old: Any, new: Value) -> None:
    """Makes later code read `new`, as `to_static` does after an assignment to a slice.

    Otherwise Paddle would merge reads from either side of the write. Code after a branch or a loop cannot read a value
    that was made inside it, so there it goes on reading `old`, as it does after Paddle's own batch norm.
    """
    new.stop_gradient = True
    if _is_from_outside(old, new.block):
        return
    if _outlives_the_run(old):
        # Or its last reader could write a result over it. `jit.save` fails on that mark if the op has attributes.
        (new,) = paddle._C_ops._run_custom_op("lightop_variable", new, new)
        new.stop_gradient = new.persistable = True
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
    return latest(written)


def _is_from_outside(tensor: Any, block: Any) -> bool:
    is_nested = block != paddle.static.default_main_program().global_block()
    return is_nested and not (isinstance(tensor, Value) and tensor.block == block)


def _outlives_the_run(tensor: Any) -> bool:
    if not isinstance(tensor, Value):
        return True
    return (op := tensor.get_defining_op()) is not None and (op.name() == "pd_op.data" or bool(tensor.persistable))


def _is_parameter(tensor: Any) -> bool:
    return (
        isinstance(tensor, Value) and (op := tensor.get_defining_op()) is not None and op.name() == "builtin.parameter"
    )
