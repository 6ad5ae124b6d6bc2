"""PyTorch's CUDA graphs and streams, for tensors on the CPU.

A capture records the dispatcher's calls and refuses what CUDA's would. A replay repeats them on the same tensors and
runs no Python of the model's, so a value that was frozen into the graph gives wrong tokens here too.
"""

import contextlib
import inspect
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "bincount", "equal", "_grouped_mm"}


def refuse(what):
    raise RuntimeError(f"{what} is not permitted when the stream is capturing")


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class NoHost(TorchFunctionMode):
    """On the CPU these calls never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        uploads = name == "new_tensor" or (name in ("tensor", "as_tensor") and kwargs.get("device") is not None)
        if name in READS or (uploads and not isinstance(args[-1], torch.Tensor)):
            refuse(name)
        return func(*args, **kwargs)


class Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        has_mask = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in WAITING or (has_mask and any(each.dtype == torch.bool for each in tensors_in(args[1]))):
            refuse(name)
        results = func(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tensors_in((args, kwargs))}
        made = [None if each.untyped_storage().data_ptr() in given else each for each in tensors_in(results)]
        changes_shape = torch.Tag.inplace_view in func.tags
        if not changes_shape and (func._schema.is_mutable or any(each is not None for each in made)):
            # A graph holds addresses and shapes, and not the tensors, whose own may change.
            frozen = tree_map_only(torch.Tensor, torch.detach, (args, kwargs or {}, made))
            self.calls.append((func, *frozen))
        return results


class Graph:
    def __init__(self, cuda):
        self.calls, self.cuda = [], cuda

    def replay(self):
        self.cuda.replays += 1
        for func, args, kwargs, made in self.calls:
            for old, new in zip(made, tensors_in(func(*args, **kwargs)), strict=True):
                if old is not None:
                    assert old.shape == new.shape
                    old.copy_(new)


class StandIn:
    """`launches` names the operators of the last capture, views and allocations aside."""

    def __init__(self, monkeypatch):
        self.replays, self.captures, self.streams, self.launches, self.is_capturing = 0, 0, 0, [], False
        stream_type, current = torch.cuda.Stream, mock.NonCallableMock(spec=torch.cuda.Stream)

        def new_stream():
            self.streams += 1
            return mock.NonCallableMock(spec=stream_type)

        self._signature = inspect.signature(torch.cuda.graph)
        stand_ins = {
            "graph": self.capture,
            "CUDAGraph": lambda: Graph(self),
            "Stream": new_stream,
            "stream": contextlib.nullcontext,
            "device": contextlib.nullcontext,
            "current_stream": lambda device=None: current,
            "is_current_stream_capturing": lambda: self.is_capturing,
            "mem_get_info": lambda device: (1 << 30, 1 << 30),
            "memory_reserved": lambda device: 0,
            "memory_allocated": lambda device: 0,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        # An op checks a tensor's values only if it is on the CPU.
        monkeypatch.setattr("lightop.torch._backend.tensors.values_at_hand", lambda tensor: None)
        monkeypatch.setattr("lightop.torch.generation.cuda.has_graphs", lambda device: True)
        monkeypatch.setattr("lightop.torch.generation.cuda._idle_streams", {torch.device("cpu"): []})

    @contextlib.contextmanager
    def capture(self, graph, **options):
        self._signature.bind(graph, **options)
        assert not self.is_capturing
        self.captures, self.is_capturing = self.captures + 1, True
        try:
            with NoHost(), Recorder(graph.calls):
                yield
        finally:
            self.is_capturing = False
        self.launches = [func.overloadpacket.__name__ for func, *_ in graph.calls if "empty" not in func.__name__]
        for each in tensors_in([made for *_, made in graph.calls]):  # a real capture computes nothing
            each.fill_(torch.nan if each.is_floating_point() else 0)
