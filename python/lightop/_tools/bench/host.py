"""What the benchmark needs from a framework, and the clocks that are the same for all."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from lightop import teller

from .losses import composed_rnnt_loss
from .workloads import EPS, Shape, Tensors, Workload

Contender = Callable[[Tensors, float], Any]
Step = Callable[[], object]

_ROUNDS = 9
_ROUND_SECONDS = 0.02


def _bound_once(bind: Callable[[Tensors], Step]) -> Contender:
    """Binds anew only when it gets other tensors, so that timed calls do not pay for it."""
    last: Any = None, None

    def contender(tensors: Tensors, p: float) -> Any:
        nonlocal last
        if last[0] is not tensors:
            last = tensors, bind(tensors)
        return last[1]()

    return contender


class Composed:
    """The norms written out in elementary operators. In float64 this is the reference."""

    def __init__(self, host: "Host") -> None:
        self.functional, self.dropout, self.droppath = host.functional, host.dropout, host.droppath
        self.conv3x3, self.linear, self.library = host.conv3x3, host.linear, host.library
        self.ctc_loss, self.rnnt_loss = host.ctc_loss, functools.partial(composed_rnnt_loss, host)

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.rms_norm(x - x.mean(-1, keepdim=True), weight) + bias

    def rms_norm(self, x: Any, weight: Any) -> Any:
        return x * ((x * x).mean(-1, keepdim=True) + EPS).rsqrt() * weight

    def group_norm(self, x: Any, groups: int, weight: Any, bias: Any) -> Any:
        return self._affine(self.layer_norm(x.reshape([x.shape[0], groups, -1]), 1, 0).reshape(x.shape), weight, bias)

    def batch_norm(self, x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any:
        axes = [0, *range(2, x.ndim)]
        deviation = x - x.mean(axes, keepdim=True)
        return self._affine(deviation * ((deviation * deviation).mean(axes, keepdim=True) + EPS).rsqrt(), weight, bias)

    def _affine(self, x: Any, weight: Any, bias: Any) -> Any:
        shape = [-1] + [1] * (x.ndim - 2)
        return x * weight.reshape(shape) + bias.reshape(shape)


class Host:
    """One framework on one device. Its own operators are the "eager" peer."""

    framework: str
    copy_bytes = 1 << 27
    cpu_dtypes: Sequence[str] = ("float32", "float16", "bfloat16")  # that its own operators take

    def __init__(self, device: str | None, threads: int | None) -> None:
        self.library: Any = importlib.import_module(self.framework)
        self.functional: Any = self.library.nn.functional
        self.api: Any = importlib.import_module(f"lightop.{self.framework}")
        on_gpu = teller.layernorm([None], dtype="float32", device="cuda")
        self.device = device or ("cuda" if on_gpu.supported and self.has_gpu() else "cpu")
        if self.device == "cuda" and not (on_gpu.supported and self.has_gpu()):
            raise ValueError(f"{self.framework} finds no CUDA device" if on_gpu.supported else on_gpu.reason)
        self.threads = self.use_threads(threads)

    def has_gpu(self) -> bool:
        raise NotImplementedError

    def use_threads(self, threads: int | None) -> int:
        """Returns the number now in use."""
        raise NotImplementedError

    def gpu_name(self) -> str:
        raise NotImplementedError

    def device_name(self) -> str:
        if self.device == "cuda":
            return self.gpu_name()
        with open("/proc/cpuinfo") as lines:
            name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")
        return f"{name}, {self.threads} thread{'s' * (self.threads > 1)}"

    def seed(self, seed: int) -> None:
        self.library.manual_seed(seed)

    def random(self, shape: Shape, dtype: str) -> Any:
        raise NotImplementedError

    def integers(self, array: Any) -> Any:
        return self.library.tensor(array, device=self.device)

    def channels_last(self, tensor: Any) -> Any:
        raise ValueError(f"{self.framework} has no channels_last memory format")

    def leaf(self, tensor: Any, dtype: str) -> Any:
        """A tensor of that dtype which requires a gradient."""
        raise NotImplementedError

    def gradients(self, output: Any, inputs: list[Any], incoming: Any) -> Sequence[Any]:
        raise NotImplementedError

    def synchronize(self) -> None:
        raise NotImplementedError

    def gpu_seconds(self, step: Step) -> float | None:
        return None

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any:
        return self.functional.layer_norm(x, tuple(weight.shape), weight, bias, EPS)

    def rms_norm(self, x: Any, weight: Any) -> Any:
        return Composed(self).rms_norm(x, weight)

    def group_norm(self, x: Any, groups: int, weight: Any, bias: Any) -> Any:
        return self.functional.group_norm(x, groups, weight=weight, bias=bias)

    def batch_norm(self, x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any:
        return self.functional.batch_norm(x, running_mean, running_var, weight, bias, training=True)

    def conv3x3(self, x: Any, weight: Any, bias: Any) -> Any:
        """On NHWC tensors."""
        groups = x.shape[-1] // weight.shape[1]
        return self.functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, padding=1, groups=groups).permute(0, 2, 3, 1)

    def linear(self, x: Any, weight: Any) -> Any:
        """With an [out, in] weight."""
        return self.functional.linear(x, weight)

    def ctc_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
        """Of each sample, like the next."""
        log_probs = self.functional.log_softmax(self.widened(logits), -1)
        return self.library.nn.CTCLoss(reduction="none")(log_probs, targets, logit_lengths, target_lengths)

    def rnnt_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
        return composed_rnnt_loss(self, logits, targets, logit_lengths, target_lengths)

    def widened(self, x: Any) -> Any:
        return x if x.dtype == self.library.float64 else x.to(self.library.float32)

    def dropout(self, x: Any, p: float) -> Any:
        return self.functional.dropout(x, p)

    def droppath(self, x: Any, p: float) -> Any:
        return x * self.dropout(self.library.ones_like(x[(slice(None), *[slice(1)] * (x.ndim - 1))].detach()), p)

    def default_peers(self) -> list[str]:
        return ["eager"]

    def contender(self, name: str, workload: Workload, shape: Shape) -> Contender | None:
        """None where that peer does not offer the op."""
        if name == "lightop" and workload.bind:
            return _bound_once(functools.partial(workload.bind, self))
        if name == "lightop":
            op = functools.partial(getattr(self.api, workload.op), **workload.options(shape))
            return (lambda tensors, p: op(**tensors, p=p)) if workload.random else lambda tensors, p: op(**tensors)
        if name == "eager":
            return functools.partial(workload.formula, self)
        if name == "composed":
            is_rms_norm = workload.op.startswith(("rmsnorm", "rn_"))
            return functools.partial(workload.formula, Composed(self)) if is_rms_norm else None
        raise ValueError(f"there is no peer {name!r} on {self.framework}")

    def mean_seconds(self, step: Step, repeats: int) -> float:
        """By the wall clock, over calls back to back."""
        self.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            step()
        self.synchronize()
        return (time.perf_counter() - started) / repeats

    def wall_seconds(self, steps: Sequence[Step]) -> list[float]:
        """Each step's median. The steps take turns, so that a noisy spell costs them all alike."""
        repeats = [max(2, round(_ROUND_SECONDS / min(self.mean_seconds(step, 1) for _ in range(3)))) for step in steps]
        rounds = [list(map(self.mean_seconds, steps, repeats)) for _ in range(_ROUNDS)]
        return [statistics.median(column) for column in zip(*rounds, strict=True)]

    def copier(self, source: Any) -> Step:
        return functools.partial(source.clone().copy_, source)

    @functools.cached_property
    def bytes_per_second(self) -> float:
        """Of a large copy, counting what it reads and what it writes."""
        copy = self.copier(self.random((self.copy_bytes // 4,), "float32"))
        return 2 * self.copy_bytes / self.wall_seconds([copy])[0]
