"""Edits an nn.Graph's job, between OneFlow's passes and its plan. OneFlow takes no passes from outside."""

from collections.abc import Callable, Iterator
from typing import Any

import oneflow as flow

KNOWN_VERSION = "0.9.0"
# It makes the plan from `_full_graph_proto`.
PRIVATE_METHOD = "finish_complie_and_init_runtime"  # sic


def is_known_version() -> bool:
    return bool(flow.__version__.split("+")[0] == KNOWN_VERSION)


def producer(blob: str) -> str:
    return blob.split("/")[0]


def replace_inputs(op: Any, replacement: Callable[[str], str]) -> None:
    """Those of a user op or of a graph's output. Other ops keep theirs."""
    for blobs in op.user_conf.input.values():
        blobs.s[:] = [replacement(blob) for blob in blobs.s]
    if op.HasField("output_conf"):
        setattr(op.output_conf, "in", replacement(getattr(op.output_conf, "in")))


def drop_unread(job: Any, op_type: str) -> None:
    while True:
        needed = {producer(text) for message in (job.job_conf, *job.net.op) for text in references(message)}
        unread = {op.name for op in job.net.op if op.user_conf.op_type_name == op_type and op.name not in needed}
        if not unread:
            return
        for index in reversed([index for index, op in enumerate(job.net.op) if op.name in unread]):
            del job.net.op[index]
        for group in job.placement.placement_group:
            group.op_set.op_name[:] = [name for name in group.op_set.op_name if name not in unread]


def references(message: Any) -> Iterator[str]:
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
                yield from references(item)
