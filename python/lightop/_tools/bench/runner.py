"""Measures one op at one shape: lightop and each peer, checked against float64 before they are timed."""

import functools
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightop._version import __version__

from .accuracy import Trial, worst
from .host import Composed, Contender, Host
from .workloads import DROP_PROBABILITY, WORKLOADS, Shape, Tensors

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


class Problem(NamedTuple):
    op: str
    shape: Shape
    channels_last: bool = False

    @property
    def shape_text(self) -> str:
        return "x".join(map(str, self.shape)) + " NHWC" * self.channels_last


def measure(host: Host, problem: Problem, dtype: str, peers: Sequence[str]) -> list[Row]:
    """One row for lightop, then one for each peer that offers the op."""
    workload, shape = WORKLOADS[problem.op], problem.shape
    if not workload.takes(shape):
        least, most = workload.min_rank, workload.max_rank
        bound = (
            f"exactly {least}" if least == most else f"at least {least}" if len(shape) < least else f"at most {most}"
        )
        raise ValueError(f"{problem.op} needs a shape of {bound} axes, got {problem.shape_text}")

    trial = Trial(host, workload, shape, dtype, problem.channels_last)
    offered = {name: host.contender(name, workload, shape) for name in ("lightop", *peers)}
    contenders = {name: contender for name, contender in offered.items() if contender}
    incoming = trial.incoming_gradient(contenders["lightop"])
    # With nothing dropped, since no two contenders draw the same mask.
    errors = trial.errors(contenders, Composed(host), incoming)

    def step(contender: Contender, tensors: Tensors, leaves: list[Any]) -> object:
        output = contender(tensors, DROP_PROBABILITY if workload.random else 0.0)
        return host.gradients(output, leaves, incoming) if leaves else output

    steps = []
    for contender in contenders.values():
        tensors = trial.inputs()
        steps.append(functools.partial(step, contender, tensors, trial.leaves(tensors)))
    walls = host.wall_seconds(steps)
    gpus = [None if workload.peers_synchronize else host.gpu_seconds(step) for step in steps]
    floor = workload.bytes_moved(shape, DTYPE_BYTES[dtype]) / host.bytes_per_second
    return [
        make_row(host, workload.op, problem.shape_text, dtype, name, gpu, wall, floor, worst(errors[name]))
        for name, gpu, wall in zip(contenders, gpus, walls, strict=True)
    ]


def make_row(
    host: Host, op: str, shape: str, dtype: str, name: str, gpu: float | None, wall: float, floor: float, error: float
) -> Row:
    """Times are in seconds."""
    return Row(
        op=op,
        shape=shape,
        dtype=dtype,
        contender=name,
        gpu_us=gpu and round(gpu * 1e6, 1),
        wall_us=round(wall * 1e6, 1),
        floor_us=round(floor * 1e6, 2),
        max_error=float(f"{error:.2g}"),
        device=host.device_name(),
        versions=f"lightop {__version__}, {host.framework} {host.library.__version__}",
    )
