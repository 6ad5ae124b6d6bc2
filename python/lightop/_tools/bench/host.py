"""What the benchmark needs from a framework, and the clocks that are the same for all."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from lightop import teller
from lightop._core.formula import Extents
from lightop._core.stock import Stock

Step = Callable[[], Any]

ROUNDS = 9
TURN_SECONDS = 0.02


class Host:
    """One framework on one device."""

    framework: str
    copy_bytes = 1 << 27
    cpu_dtypes: Sequence[str] = ("float32", "float16", "bfloat16")  # that its own operators take
    compiles = True  # False leaves out every contender that would have to be compiled
    models: Sequence[Sequence[str]] = ()  # the user's own to time: each a path, and then its inputs' shapes

    def __init__(self, device: str | None, threads: int | None) -> None:
        self.api: Any = importlib.import_module(f"lightop.{self.framework}")
        self.stock: Stock = self.api._backend.stock
        self.library = self.stock.library
        on_gpu = teller.layernorm([None], dtype="float32", device="cuda")
        self.device = device or ("cuda" if on_gpu.supported and self.has_gpu() else "cpu")
        if self.device == "cuda" and not (on_gpu.supported and self.has_gpu()):
            raise ValueError(f"{self.framework} finds no CUDA device" if on_gpu.supported else on_gpu.reason)
        self.threads = self.use_threads(threads)
        self.usual_dtype = "bfloat16" if self.device == "cuda" else "float32"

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

    def random(self, shape: Extents, dtype: Any) -> Any:
        raise NotImplementedError

    def from_numpy(self, array: Any) -> Any:
        return self.library.tensor(array, device=self.device)

    def channels_last(self, tensor: Any) -> Any:
        raise ValueError(f"{self.framework} has no channels_last memory format")

    def leaf(self, tensor: Any) -> Any:
        """Makes a tensor without a history want a gradient."""
        return tensor.requires_grad_()

    def default_peers(self) -> list[str]:
        return ["eager"]

    def own_peers(self) -> dict[str, Any]:
        """Those of `contests.Peer` that only this framework has."""
        return {}

    def prepare_to_time(self) -> None:
        """Comes before a contest's tensors are made."""

    def synchronize(self) -> None:
        raise NotImplementedError

    def replay_seconds(self, step: Step) -> float | None:
        """GPU time, of the step as a graph. None where it cannot be measured, as for the next two."""
        return None

    def kernel_seconds(self, step: Step) -> dict[str, float] | None:
        """GPU time, of each kernel in a profile."""
        return None

    def added_bytes(self, step: Step) -> int | None:
        """The most device memory that the step holds at once."""
        return None

    def mean_seconds(self, step: Step, repeats: int) -> float:
        """By the wall clock, over calls back to back."""
        self.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            step()
        self.synchronize()
        return (time.perf_counter() - started) / repeats

    def wall_seconds(
        self, steps: Sequence[Step], rounds: int = ROUNDS, turn: float = TURN_SECONDS, run_up: float = 0.0
    ) -> list[float]:
        """Each step's median. The steps take turns, so that a noisy spell costs them all alike.

        A turn begins with `run_up` seconds of calls that are not timed.
        """

        def calls_per_turn(step: Step) -> int:
            step()  # warms it up, for capture too
            seconds = self.mean_seconds(step, 1)
            if seconds < turn:
                seconds = min(seconds, self.mean_seconds(step, 1), self.mean_seconds(step, 1))
            # On a GPU, several let the host run ahead as it does in training.
            return max(3 if self.device == "cuda" else 1, round(turn / seconds))

        def take_turn(step: Step, calls: int) -> float:
            ready = time.perf_counter() + run_up
            while time.perf_counter() < ready:
                step()
            return self.mean_seconds(step, calls)

        repeats = list(map(calls_per_turn, steps))
        times = [list(map(take_turn, steps, repeats)) for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*times, strict=True)]

    def copier(self, source: Any) -> Step:
        return functools.partial(source.clone().copy_, source)

    @functools.cached_property
    def bytes_per_second(self) -> float:
        """Of a large copy, counting what it reads and what it writes."""
        copy = self.copier(self.random((self.copy_bytes // 4,), self.library.float32))
        return 2 * self.copy_bytes / self.wall_seconds([copy])[0]


def make_host(framework: str, device: str | None = None, threads: int | None = None) -> Host:
    host: Host = importlib.import_module(f"{__package__}.{framework}_host").HOST(device, threads)
    return host
