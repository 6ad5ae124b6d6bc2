"""All of `generate` that only a CUDA device runs."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# PyTorch allows one capture at a time. During it no thread may use the device's generator, as draws and replays do.
CAPTURE_LOCK = threading.Lock()
# cuBLAS keeps a workspace for each stream that it has seen. So streams are used again, by one graph at a time.
_idle_streams: dict[torch.device, list[Any]] = collections.defaultdict(list)


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


class Graph:
    """Each `replay` repeats the kernels of `step`, and so writes `outputs` again."""

    def __init__(self, step: Callable[[], Any], device: torch.device) -> None:
        with CAPTURE_LOCK, torch.cuda.device(device):
            idle = _idle_streams[device]
            stream, graph = idle.pop() if idle else torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    step()  # libraries set themselves up on a stream's first use
                    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                        self.outputs = step()
            finally:
                torch.cuda.current_stream().wait_stream(stream)
        self._device, self._stream, self._graph = device, stream, graph

    def replay(self) -> None:
        with CAPTURE_LOCK:
            self._graph.replay()

    def close(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()  # a step that ran ahead may still be running
        with CAPTURE_LOCK:
            del self.outputs, self._graph
            _idle_streams[self._device].append(self._stream)


def start_fetching(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """The result gives them on the host. It does not wait for any work that is queued after this call."""
    if not tensors[0].is_cuda:
        return lambda: tensors
    copies = [each.to("cpu", non_blocking=True) for each in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def fetch() -> list[Tensor]:
        copied.synchronize()
        return copies

    return fetch
