"""Cancels inverse transposes in an nn.Graph, by editing its job between OneFlow's passes and its plan."""

import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import oneflow as flow

Graph = TypeVar("Graph")

_KNOWN_VERSION = "0.9.0"
_PRIVATE_METHOD = "finish_complie_and_init_runtime"  # sic


def cancel_transposes(graph: Graph) -> Graph:
    """Makes an `nn.Graph` drop the transposes that undo each other, backward's included, and returns it.

    Call it before the graph's first call. On any OneFlow but 0.9.0 it warns and leaves the graph as it is.
    """
    own: Any = graph
    if not isinstance(own, flow.nn.Graph):
        raise TypeError(f"lightop.cancel_transposes: graph must be a oneflow.nn.Graph, got {type(graph).__name__}")
    if flow.__version__.split("+")[0] != _KNOWN_VERSION:
        reason = f"it needs a private method of OneFlow {_KNOWN_VERSION}, and this is {flow.__version__}"
        warnings.warn(f"lightop.cancel_transposes left the graph as it is: {reason}", stacklevel=2)
        return graph
    if own.is_compiled:
        raise RuntimeError("lightop.cancel_transposes: the graph is already compiled; call this before its first call")

    def finish() -> None:
        delattr(own, _PRIVATE_METHOD)  # ends the reference cycle
        job = own._full_graph_proto
        _bypass_inverses(job)
        _drop_unread_transposes(job)
        own._full_graph_proto = job
        getattr(own, _PRIVATE_METHOD)()

    setattr(own, _PRIVATE_METHOD, finish)
    return graph


def _bypass_inverses(job: Any) -> None:
    ops = {op.name: op for op in job.net.op}
    places = {name: group.parallel_conf for group in job.placement.placement_group for name in group.op_set.op_name}

    def earliest_equal(blob: str) -> str:
        """Goes up a chain of transposes, to the last blob whose axes are in the same order."""
        op, order, equal = ops[_producer(blob)], None, blob
        while _is_transpose(op):
            perm = op.user_conf.attr["perm"].at_list_int32.val
            order = list(perm) if order is None else [perm[axis] for axis in order]
            (source,) = op.user_conf.input["input"].s
            op = ops[_producer(source)]
            # A variable is updated in place during the step, so its readers need their copy.
            if op.HasField("variable_conf") or places[op.name] != places[_producer(blob)]:
                break
            if order == sorted(order):
                equal = source
        return equal

    for op in job.net.op:
        for blobs in op.user_conf.input.values():
            blobs.s[:] = [earliest_equal(blob) for blob in blobs.s]
        if op.HasField("output_conf"):
            setattr(op.output_conf, "in", earliest_equal(getattr(op.output_conf, "in")))


def _drop_unread_transposes(job: Any) -> None:
    while True:
        needed = {_producer(text) for message in (job.job_conf, *job.net.op) for text in _references(message)}
        unread = {op.name for op in job.net.op if _is_transpose(op) and op.name not in needed}
        if not unread:
            return
        for index in reversed([index for index, op in enumerate(job.net.op) if op.name in unread]):
            del job.net.op[index]
        for group in job.placement.placement_group:
            group.op_set.op_name[:] = [name for name in group.op_set.op_name if name not in unread]


def _references(message: Any) -> Iterator[str]:
    """Every string that could name another op or its blob. Each kind of system op has fields of its own for that."""
    for field, value in message.ListFields():
        if field.name in ("name", "output", "attr") or field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        items = (
            value.values() if hasattr(value, "values") else value if field.label == field.LABEL_REPEATED else [value]
        )
        for item in items:
            if isinstance(item, str):
                yield item
            elif hasattr(item, "ListFields"):
                yield from _references(item)


def _is_transpose(op: Any) -> bool:
    return bool(op.user_conf.op_type_name == "transpose")


def _producer(blob: str) -> str:
    return blob.split("/")[0]
