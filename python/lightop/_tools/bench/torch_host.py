"""PyTorch, whose peers include torch.compile and, where it is installed, Liger-Kernel."""

import functools
import importlib.util
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch

from .host import Contender, Host, Step
from .workloads import EPS, Shape, Workload, groups_for

_REPLAYS = 25
_SETTLE_SECONDS = 0.1
_LIGER_MAX_KEYS = 65536
_FLUSH_BYTES = 512 << 20


class TorchHost(Host):
    framework = "torch"

    def __init__(self, device: str | None, threads: int | None) -> None:
        super().__init__(device, threads)
        if self.device == "cuda":
            self.copy_bytes = 1 << 30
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

    def random(self, shape: Shape, dtype: str) -> torch.Tensor:
        return torch.randn(shape, dtype=getattr(torch, dtype), device=self.device)

    def channels_last(self, tensor: Any) -> Any:
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 3 else tensor

    def leaf(self, tensor: Any, dtype: str) -> Any:
        return tensor.detach().to(getattr(torch, dtype)).requires_grad_()

    def gradients(self, output: Any, inputs: list[Any], incoming: Any) -> Sequence[Any]:
        return torch.autograd.grad(output, inputs, incoming)

    def synchronize(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def rms_norm(self, x: Any, weight: Any) -> Any:
        return torch.nn.functional.rms_norm(x, weight.shape, weight, EPS)

    def rnnt_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
        if not importlib.util.find_spec("torchaudio"):
            return super().rnnt_loss(logits, targets, logit_lengths, target_lengths)
        stock = importlib.import_module("torchaudio.functional").rnnt_loss
        return stock(self.widened(logits), targets, logit_lengths, target_lengths, blank=0, reduction="none")

    def default_peers(self) -> list[str]:
        if self.device == "cpu":
            return ["eager"]
        return ["eager", "composed", "compile", *(["liger"] if importlib.util.find_spec("liger_kernel") else [])]

    def contender(self, name: str, workload: Workload, shape: Shape) -> Contender | None:
        if name == "compile":
            if workload.peers_synchronize:
                return None
            torch.compiler.reset()
            return torch.compile(functools.partial(workload.formula, self), dynamic=False, fullgraph=True)
        if name == "liger":
            return _liger(workload.op, shape)
        return super().contender(name, workload, shape)

    def gpu_seconds(self, step: Step) -> float | None:
        if self.device != "cuda":
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        # Capturing empties PyTorch's cache, and each freed GB takes bandwidth from other work for about 2 ms.
        time.sleep(_SETTLE_SECONDS)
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


def _liger(op: str, shape: Shape) -> Contender | None:
    from liger_kernel import ops

    def group_norm(x: Any, weight: Any, bias: Any) -> Any:
        return ops.LigerGroupNormFunction.apply(x, weight, bias, x.shape[1], groups_for(x.shape), EPS)

    contenders: dict[str, Contender] = {
        "layernorm": lambda t, p: ops.LigerLayerNormFunction.apply(t["x"], t["weight"], t["bias"], EPS),
        "rmsnorm": lambda t, p: ops.LigerRMSNormFunction.apply(t["x"], t["weight"], EPS, 0.0, "llama", False),
        "swiglu": lambda t, p: ops.LigerSiLUMulFunction.apply(t["gate"], t["up"]),
        "softmax": lambda t, p: ops.LigerSoftmaxFunction.apply(t["x"]),
        "groupnorm": lambda t, p: group_norm(**t),
    }
    return None if op == "softmax" and shape[-1] > _LIGER_MAX_KEYS else contenders.get(op)


HOST = TorchHost
