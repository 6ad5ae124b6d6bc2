"""Whole models before and after `optimize`: a training step, or inference for the UNet.

On CUDA they are in bfloat16, and GPU time is the sum of a step's kernels in a profile. On the CPU they are in float32,
with smaller batches. A step is forward, loss and backward, without the optimiser's update.
"""

import argparse
import copy
import csv
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from model_workloads import WORKLOADS, Workload

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import runner

THREADS = 2
ROUNDS = 9
PROFILED_STEPS = 2
Step = Callable[[], None]


class Row(NamedTuple):
    model: str
    batch: str
    contender: str
    gpu_ms: float | None
    wall_ms: float
    peak_mb: int | None
    device: str
    versions: str


def make_step(workload: Workload, model: Any, inputs: Any) -> Step:
    def step() -> None:
        with torch.set_grad_enabled(workload.trains):
            result = workload.run(model, inputs)
        if workload.trains:
            result.backward()
            model.zero_grad()

    return step


def wall_ms(step: Step, device: str) -> float:
    """Of a few steps back to back, so that the host may run ahead as it does in training."""
    repeats = 3 if device == "cuda" else 1
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e3 / repeats


def kernel_ms(step: Step) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    return {event.key: event.self_device_time_total / PROFILED_STEPS / 1e3 for event in profile.key_averages()}


def peak_mb(step: Step, model: torch.nn.Module) -> int:
    """The model's weights and what a step adds, since the other contenders are on the device too."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before + sum(p.nbytes for p in model.parameters())) >> 20


def prepare(name: str, device: str, contenders: list[str]) -> dict[str, tuple[Step, Any]]:
    """Each contender's step, warmed up, and its model."""
    workload, dtype = WORKLOADS[name], torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    with torch.device(device):
        stock = workload.make().to(dtype).train(workload.trains)
        inputs = workload.inputs(workload.batches[device], dtype)
    prepared = {}
    for contender in contenders:
        model = copy.deepcopy(stock)
        if "lightop" in contender:
            lightop.torch.optimize(model)
        if "compile" in contender:
            model.compile(dynamic=False)
        step = make_step(workload, model, inputs)
        for _ in range(3 if device == "cuda" else 1):
            step()
        prepared[contender] = step, model
    return prepared


def measure(
    name: str, device: str, prepared: dict[str, tuple[Step, Any]], kernels: int, rounds: int = ROUNDS
) -> list[Row]:
    device_name = torch.cuda.get_device_name() if device == "cuda" else runner.make_host("torch", device).device_name()
    versions = f"lightop {lightop.__version__}, torch {torch.__version__}"
    turns = [[wall_ms(step, device) for step, _ in prepared.values()] for _ in range(rounds + 1)][1:]
    rows = []
    for (contender, (step, model)), walls in zip(prepared.items(), zip(*turns, strict=True), strict=True):
        gpu, peak = None, None
        if device == "cuda":
            times = kernel_ms(step)
            gpu, peak = round(sum(times.values()), 2), peak_mb(step, model)
            for kernel in sorted(times, key=times.__getitem__, reverse=True)[:kernels]:
                print(f"{name}, {contender}: {times[kernel]:.2f} ms in {kernel}")
        batch = "x".join(map(str, WORKLOADS[name].batches[device]))
        wall = round(statistics.median(walls), 2)
        rows.append(Row(name, batch, contender, gpu, wall, peak, device_name, versions))
    return rows


def table(rows: list[Row]) -> str:
    stock = {row.model: row for row in rows if row.contender == "eager"}
    lines = [["model", "batch", "contender", "wall ms", "speed-up", "GPU ms", "speed-up", "peak MB"]]
    for row in rows:
        eager = stock[row.model]
        line = [*row[:3], f"{row.wall_ms:.1f}", f"{eager.wall_ms / row.wall_ms:.2f}"]
        if row.gpu_ms and eager.gpu_ms:
            line += [f"{row.gpu_ms:.1f}", f"{eager.gpu_ms / row.gpu_ms:.2f}", str(row.peak_mb)]
        lines.append(line)
    return aligned([line[: len(lines[-1])] for line in lines], text_columns=3)


def main() -> None:
    has_cuda = torch.cuda.is_available() and lightop.teller.layernorm([None], dtype="float32", device="cuda").supported
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a file to write the rows to")
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--device", default="cuda" if has_cuda else "cpu", choices=("cuda", "cpu"))
    parser.add_argument("--compile", action="store_true", help="add torch.compile, with and without lightop")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="print the N longest kernels")
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="how many wall times each median is taken over")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(THREADS)
    contenders = ["eager", "lightop", *(["compile", "lightop+compile"] if options.compile else [])]
    rows = []
    for name in options.models:
        torch.compiler.reset()
        rows += measure(
            name, options.device, prepare(name, options.device, contenders), options.kernels, options.rounds
        )
        # Compiling every model takes minutes, so a run that is stopped keeps those that it has timed.
        if options.csv:
            with options.csv.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])
    print(f"On {rows[0].device}\n{table(rows)}")


if __name__ == "__main__":
    main()
