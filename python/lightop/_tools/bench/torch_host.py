"""PyTorch, which alone has GPU times, and whose peers include torch.compile and Liger-Kernel."""

import functools
import importlib.util
import statistics
import time
from typing import Any

import torch

from lightop._core.formula import Arguments, Extents

from .contests import Peer, eager
from .host import Host, Step
from .trial import Trial

_REPLAYS = 25
_PROFILED_STEPS = 2
_SETTLE_SECONDS_A_BYTE, _MOST_SETTLE_SECONDS = 0.01 / 2**30, 0.1
_FLUSH_BYTES = 512 << 20
_LIGER_MAX_KEYS = 65536


class TorchHost(Host):
    framework = "torch"

    def __init__(self, device: str | None, threads: int | None) -> None:
        super().__init__(device, threads)
        if self.device == "cuda":
            self.copy_bytes = 1 << 30

    def prepare_to_time(self) -> None:
        if self.device == "cuda" and torch.cuda.current_stream() == torch.cuda.default_stream():
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured

    @functools.cached_property
    def flush(self) -> torch.Tensor:
        return torch.zeros(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def has_gpu(self) -> bool:
        return torch.cuda.is_available()

    def use_threads(self, threads: int | None) -> int:
        if threads:
            torch.set_num_threads(threads)
        return torch.get_num_threads()

    def gpu_name(self) -> str:
        return torch.cuda.get_device_name()

    def random(self, shape: Extents, dtype: Any) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def channels_last(self, tensor: Any) -> Any:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor

    def default_peers(self) -> list[str]:
        if self.device == "cpu":
            return ["eager"]
        return ["eager", "composed", "compile", *(["liger"] if importlib.util.find_spec("liger_kernel") else [])]

    def own_peers(self) -> dict[str, Peer]:
        return {"compile": compiled(eager), "liger": _liger}

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def replay_seconds(self, step: Step) -> float | None:
        if self.device != "cuda":
            return None
        graph, cached = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        # Capturing empties PyTorch's cache, and each freed GB takes bandwidth from other work for about 2 ms.
        time.sleep(min(cached * _SETTLE_SECONDS_A_BYTE, _MOST_SETTLE_SECONDS))
        milliseconds = []
        for _ in range(_REPLAYS):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            # Reading leaves the cache nothing to write back. It also gives the host time to get ahead.
            self.flush.max()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds.append(start.elapsed_time(end))
        return statistics.median(milliseconds) / 1e3

    def kernel_seconds(self, step: Step) -> dict[str, float] | None:
        if self.device != "cuda":
            return None
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(_PROFILED_STEPS):
                step()
            torch.cuda.synchronize()
        return {event.key: event.self_device_time_total / _PROFILED_STEPS / 1e6 for event in profile.key_averages()}

    def added_bytes(self, step: Step) -> int | None:
        if self.device != "cuda":
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before


def compile_step(step: Step) -> Step:
    torch.compiler.reset()  # or the steps would use up one function's limit of recompilations
    return torch.compile(step, dynamic=False, fullgraph=True)


def compiled(peer: Peer) -> Peer:
    def bind(trial: Trial, arguments: Arguments) -> Step | None:
        can_compile = trial.host.compiles and not trial.example.peers_synchronize
        return compile_step(step) if can_compile and (step := peer(trial, arguments)) else None

    return bind


def _liger(trial: Trial, arguments: Arguments) -> Step | None:
    from liger_kernel import ops

    x, weight, bias, eps = arguments.get("x"), arguments.get("weight"), arguments.get("bias"), 1e-5
    channels, groups = trial.shape[1:2], arguments.get("num_groups")
    steps: dict[str, Step] = {
        "layernorm": lambda: ops.LigerLayerNormFunction.apply(x, weight, bias, eps),
        "rmsnorm": lambda: ops.LigerRMSNormFunction.apply(x, weight, eps, 0.0, "llama", False),
        "swiglu": lambda: ops.LigerSiLUMulFunction.apply(arguments["gate"], arguments["up"]),
        "softmax": lambda: ops.LigerSoftmaxFunction.apply(x),
        "groupnorm": lambda: ops.LigerGroupNormFunction.apply(x, weight, bias, *channels, groups, eps),
    }
    op = trial.formula.name
    return None if op == "softmax" and trial.shape[-1] > _LIGER_MAX_KEYS else steps.get(op)


HOST = TorchHost
