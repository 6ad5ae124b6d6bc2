"""Cancels inverse transposes in an nn.Graph, by editing its job between OneFlow's passes and its plan."""

import warnings
from typing import Any, TypeVar

import oneflow as flow

from ._jobs import KNOWN_VERSION, PRIVATE_METHOD, drop_unread, is_known_version, producer, replace_inputs

Graph = TypeVar("Graph")


def cancel_transposes(graph: Graph) -> Graph:
    """Makes an `nn.Graph` drop the transposes that undo each other, backward's included, and returns it.

    Call it before the graph's first call. On any OneFlow but 0.9.0 it warns and leaves the graph as it is.
    """
    own: Any = graph
    if not isinstance(own, flow.nn.Graph):
        raise TypeError(f"lightop.cancel_transposes: graph must be a oneflow.nn.Graph, got {type(graph).__name__}")
    if not is_known_version():
        reason = f"it needs a private method of OneFlow {KNOWN_VERSION}, and this is {flow.__version__}"
        warnings.warn(f"lightop.cancel_transposes left the graph as it is: {reason}", stacklevel=2)
        return graph
    if own.is_compiled:
        raise RuntimeError("lightop.cancel_transposes: the graph is already compiled; call this before its first call")

    def finish() -> None:
        delattr(own, PRIVATE_METHOD)  # ends the reference cycle
        job = own._full_graph_proto
        _bypass_inverses(job)
        drop_unread(job, "transpose")
        own._full_graph_proto = job
        getattr(own, PRIVATE_METHOD)()

    setattr(own, PRIVATE_METHOD, finish)
    return graph


def _bypass_inverses(job: Any) -> None:
    ops = {op.name: op for op in job.net.op}
    places = {name: group.parallel_conf for group in job.placement.placement_group for name in group.op_set.op_name}

    def earliest_equal(blob: str) -> str:
        """Goes up a chain of transposes, to the last blob whose axes are in the same order."""
        op, order, equal = ops[producer(blob)], None, blob
        while _is_transpose(op):
            perm = op.user_conf.attr["perm"].at_list_int32.val
            order = list(perm) if order is None else [perm[axis] for axis in order]
            (source,) = op.user_conf.input["input"].s
            op = ops[producer(source)]
            # A variable is updated in place during the step, so its readers need their copy.
            if op.HasField("variable_conf") or places[op.name] != places[producer(blob)]:
                break
            if order == sorted(order):
                equal = source
        return equal

    for op in job.net.op:
        replace_inputs(op, earliest_equal)


def _is_transpose(op: Any) -> bool:
    return bool(op.user_conf.op_type_name == "transpose")
