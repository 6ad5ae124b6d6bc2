"""Measures one op at one shape: lightop and each peer, checked against float64 before they are timed."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._version import __version__
from .host import Composed, Contender, Host
from .workloads import DROP_PROBABILITY, WORKLOADS, Shape, Tensors, Workload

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

    def random(shape: Shape, dtype: str) -> Any:
        return host.channels_last(host.random(shape, dtype)) if problem.channels_last else host.random(shape, dtype)

    dtypes = {name: "float32" if name in workload.float32_tensors else dtype for name in workload.tensor_shapes(shape)}
    values = {name: random(own_shape, dtypes[name]) for name, own_shape in workload.tensor_shapes(shape).items()}
    integers = {name: host.integers(array) for name, array in workload.integers(shape).items()}

    def inputs(dtype: str | None = None) -> Tensors:
        """Each contender gets its own, since some write to them."""
        return {
            name: workload.constants[name](host.leaf(value.clone(), dtype).detach() if dtype else value.clone())
            if name in workload.constants
            else host.leaf(value.clone(), dtype or dtypes[name])
            for name, value in values.items()
        } | integers

    offered = {name: host.contender(name, workload, shape) for name in ("lightop", *peers)}
    contenders = {name: contender for name, contender in offered.items() if contender}
    incoming = random(tuple(contenders["lightop"](inputs(), 0.0).shape), workload.result_dtype or dtype)
    errors = _errors(host, workload, contenders, inputs, incoming)

    def step(contender: Contender, tensors: Tensors, leaves: list[Any]) -> object:
        output = contender(tensors, DROP_PROBABILITY if workload.random else 0.0)
        return host.gradients(output, leaves, incoming) if leaves else output

    steps = []
    for contender in contenders.values():
        tensors = inputs()
        steps.append(functools.partial(step, contender, tensors, _leaves(workload, tensors)))
    walls = host.wall_seconds(steps)
    gpus = [None if workload.peers_synchronize else host.gpu_seconds(step) for step in steps]
    floor = workload.bytes_moved(shape, DTYPE_BYTES[dtype]) / host.bytes_per_second
    return [
        make_row(host, workload.op, problem.shape_text, dtype, name, gpu, wall, floor, errors[name])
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


def _leaves(workload: Workload, tensors: Tensors) -> list[Any]:
    return [tensor for name, tensor in tensors.items() if name not in workload.constants and tensor.is_floating_point()]


def _errors(
    host: Host, workload: Workload, contenders: dict[str, Contender], inputs: Callable[..., Tensors], incoming: Any
) -> dict[str, float]:
    """With nothing dropped, since no two contenders draw the same mask."""

    def results(contender: Contender, tensors: Tensors, incoming: Any) -> list[Any]:
        output, leaves = contender(tensors, 0.0), _leaves(workload, tensors)
        return [output.detach(), *(host.gradients(output, leaves, incoming) if leaves else ())]

    def exact(tensor: Any) -> Any:
        return host.leaf(tensor, "float64").detach()

    def error(got: Any, want: Any) -> float:
        return float((exact(got) - want).abs().max().item() / (want.abs().max().item() or 1))

    reference = results(functools.partial(workload.formula, Composed(host)), inputs("float64"), exact(incoming))
    # max() would pass over a NaN that is not first.
    return {
        name: max(map(error, results(contender, inputs(), incoming), reference), key=lambda e: (math.isnan(e), e))
        for name, contender in contenders.items()
    }
