"""Keeps lightop's ops in 16 bits in a graph that has `enable_amp`.

OneFlow's pass knows ops by fixed lists, so it widens what ours read and narrows what they write. Joining its lists
would have it narrow float32 statistics too. But our kernels convert for themselves, so the casts can be removed.
"""

import functools
from collections import defaultdict
from typing import Any

import oneflow as flow
from oneflow.core.common import data_type_pb2

from lightop._core.abi import TensorType, dtype_name, output_dtypes
from lightop._core.declaration import DTYPES, Attr, Op
from lightop._ops import OPS

from ._jobs import PRIVATE_METHOD, drop_unread, is_known_version, producer, references, replace_inputs

_NARROW = {data_type_pb2.kFloat16: "float16", data_type_pb2.kBFloat16: "bfloat16"}
_ATTR_FIELDS = {"bool": "at_bool", "int": "at_int64", "float": "at_float", "dtype": "at_int64"}


def install() -> None:
    if not is_known_version():
        return
    finish = getattr(flow.nn.Graph, PRIVATE_METHOD)

    @functools.wraps(finish)
    def absorb_casts_and_finish(graph: Any) -> None:
        if graph.config.proto.enable_auto_mixed_precision:
            job = graph._full_graph_proto
            _Absorption(job).run()
            graph._full_graph_proto = job
        finish(graph)

    setattr(flow.nn.Graph, PRIVATE_METHOD, absorb_casts_and_finish)


class _Absorption:
    def __init__(self, job: Any) -> None:
        self.job = job
        self.descriptions = job.helper.lbn2logical_blob_desc
        self.ops = {op.name: op for op in job.net.op}
        self.groups = {name: group for group in job.placement.placement_group for name in group.op_set.op_name}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for op in job.net.op:
            for text in references(op):
                self.readers[text].append(op)

    def run(self) -> None:
        # They are in the order of their calls, so each meets the results of those before it as they will be.
        ours = [op for op in self.job.net.op if op.user_conf.op_type_name.startswith("lightop_")]
        for op in ours:
            self._absorb(op, OPS[op.user_conf.op_type_name.removeprefix("lightop_")])
        if ours:
            drop_unread(self.job, "cast")

    def _absorb(self, op: Any, declared: Op) -> None:
        """Leaves the op alone if it does not take the narrower call."""
        call = op.user_conf
        inputs = {name: self._before_widening(blobs.s[0]) for name, blobs in call.input.items()}
        outputs = {t: call.output[t.name].s[0] for t in declared.outputs if t.name in call.output}
        attrs = {attr.name: getattr(call.attr[attr.name], _ATTR_FIELDS[attr.kind]) for attr in declared.attrs}
        attrs |= {
            attr.name: DTYPES[attrs[attr.name]] if attrs[attr.name] else None
            for attr in declared.attrs
            if attr.kind == "dtype"
        }
        asked = {
            output.dtype[0].name: dtype
            for output, blob in outputs.items()
            if isinstance(output.dtype[0], Attr) and (dtype := self._dtype_that_all_readers_want(blob))
        }
        types = [self._type_of(inputs[t.name]) if t.name in inputs else None for t in declared.inputs]
        try:
            dtypes = dict(zip(declared.outputs, output_dtypes(declared, types, attrs | asked), strict=True))
        except TypeError:
            return
        narrowed = {blob: dtypes[t] for t, blob in outputs.items() if dtypes[t] != self._type_of(blob).dtype}
        if not all(self._can_narrow(blob) for blob in narrowed):
            return

        for name, blob in inputs.items():
            call.input[name].s[0] = blob
        for name, dtype in asked.items():
            call.attr[name].at_int64 = DTYPES.index(dtype)
        for blob, narrow in narrowed.items():
            self._narrow(blob, next(code for code, name in _NARROW.items() if name == narrow))

    def _type_of(self, blob: str) -> TensorType:
        description = self.descriptions[blob]
        dtype = flow.framework.dtype.convert_proto_dtype_to_oneflow_dtype(description.data_type)
        return TensorType(list(description.shape.dim), dtype_name(dtype))

    def _before_widening(self, blob: str) -> str:
        op = self.ops[producer(blob)]
        if _cast_to(op) != data_type_pb2.kFloat:
            return blob
        source: str = op.user_conf.input["in"].s[0]
        return source if self.descriptions[source].data_type in _NARROW else blob

    def _dtype_that_all_readers_want(self, blob: str) -> str | None:
        wanted = {_cast_to(reader) for reader in self.readers[blob]}
        return _NARROW.get(wanted.pop()) if len(wanted) == 1 and self._can_narrow(blob) else None

    def _can_narrow(self, blob: str) -> bool:
        can_be_rewired = all(op.HasField("user_conf") or op.HasField("output_conf") for op in self.readers[blob])
        return can_be_rewired and self.descriptions[blob].data_type == data_type_pb2.kFloat

    def _narrow(self, blob: str, data_type: int) -> None:
        """Its readers get it widened again, but for those that would only narrow it."""
        widened = self._add_widening(blob)
        self.descriptions[blob].data_type = data_type
        for reader in self.readers[blob]:
            replace_inputs(reader, lambda read: widened if read == blob else read)
            if _cast_to(reader) == data_type:
                (narrowed,) = reader.user_conf.output["out"].s
                for op in self.readers[narrowed]:
                    replace_inputs(op, lambda read: blob if read == narrowed else read)  # noqa: B023

    def _add_widening(self, blob: str) -> str:
        source = self.ops[producer(blob)]
        name = f"{blob.replace('/', '-')}-widened"
        cast = self.ops[name] = self.job.net.op.add(
            name=name, device_tag=source.device_tag, scope_symbol_id=source.scope_symbol_id
        )
        cast.user_conf.op_type_name = "cast"
        cast.user_conf.input["in"].s.append(blob)
        cast.user_conf.output["out"].s.append(f"{name}/out_0")
        cast.user_conf.attr["dtype"].at_data_type = data_type_pb2.kFloat
        cast.user_conf.attr["pin_memory"].at_bool = False
        self.groups[source.name].op_set.op_name.append(name)
        self.descriptions[f"{name}/out_0"].CopyFrom(self.descriptions[blob])
        return f"{name}/out_0"


def _cast_to(op: Any) -> int | None:
    return op.user_conf.attr["dtype"].at_data_type if op.user_conf.op_type_name == "cast" else None
