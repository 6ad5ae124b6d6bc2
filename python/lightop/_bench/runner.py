"""Measures one op at one shape: lightop and each peer, checked against float64 before they are timed."""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._version import __version__
from .host import Composed, Contender, Host
from .workloads import DROP_PROBABILITY, Shape, Tensors, Workload

DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class Row:
    op: str
    shape: str
    dtype: str
    contender: str
    gpu_us: float | None
    wall_us: float
    floor_us: float
    # The largest error in the result or any gradient, relative to that tensor's largest value.
    max_error: float
    device: str
    versions: str

    @property
    def time_us(self) -> float:
        return self.wall_us if self.gpu_us is None else self.gpu_us


def make_host(framework: str, device: str | None = None, threads: int | None = None) -> Host:
    host: Host = importlib.import_module(f"{__package__}.{framework}_host").HOST(device, threads)
    return host


def measure(host: Host, workload: Workload, shape: Shape, dtype: str, peers: Sequence[str]) -> list[Row]:
    """One row for lightop, then one for each peer that offers the op."""
    tensors = {name: host.leaf(host.random(s, dtype), dtype) for name, s in workload.tensor_shapes(shape).items()}
    incoming = host.random(shape, dtype)
    offered = {name: host.contender(name, workload) for name in ("lightop", *peers)}
    contenders = {name: contender for name, contender in offered.items() if contender}
    errors = _errors(host, workload, contenders, tensors, incoming)

    inputs, p = list(tensors.values()), DROP_PROBABILITY if workload.random else 0.0

    def step(contender: Contender) -> object:
        return host.gradients(contender(tensors, p), inputs, incoming)

    steps = [functools.partial(step, contender) for contender in contenders.values()]
    walls = host.wall_seconds(steps)
    gpus = [host.gpu_seconds(step) for step in steps]
    floor = workload.floor_tensors * math.prod(shape) * DTYPE_BYTES[dtype] / host.bytes_per_second
    return [
        Row(
            op=workload.op,
            shape="x".join(map(str, shape)),
            dtype=dtype,
            contender=name,
            gpu_us=gpu and round(gpu * 1e6, 1),
            wall_us=round(wall * 1e6, 1),
            floor_us=round(floor * 1e6, 2),
            max_error=float(f"{errors[name]:.2g}"),
            device=host.device_name(),
            versions=f"lightop {__version__}, {host.framework} {host.library.__version__}",
        )
        for name, gpu, wall in zip(contenders, gpus, walls, strict=True)
    ]


def _errors(
    host: Host, workload: Workload, contenders: dict[str, Contender], tensors: Tensors, incoming: Any
) -> dict[str, float]:
    """With nothing dropped, since no two contenders draw the same mask."""

    def results(contender: Contender, tensors: Tensors, incoming: Any) -> list[Any]:
        output = contender(tensors, 0.0)
        return [output.detach(), *host.gradients(output, list(tensors.values()), incoming)]

    def exact(tensor: Any) -> Any:
        return host.leaf(tensor, "float64").detach()

    def error(got: Any, want: Any) -> float:
        return float((exact(got) - want).abs().max().item() / (want.abs().max().item() or 1))

    exact_tensors = {name: host.leaf(tensor, "float64") for name, tensor in tensors.items()}
    reference = results(functools.partial(workload.formula, Composed(host)), exact_tensors, exact(incoming))
    # max() would pass over a NaN that is not first.
    return {
        name: max(map(error, results(contender, tensors, incoming), reference), key=lambda e: (math.isnan(e), e))
        for name, contender in contenders.items()
    }
