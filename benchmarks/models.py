"""Times whole training steps, the optimiser's included, with `optimize` beside torch.compile and Liger-Kernel.

Each contender has a process of its own, since Liger patches transformers. docs/performance.md has the method.
"""

import argparse
import csv
import fnmatch
import importlib.util
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jobs import JOBS, Job
from run import positive

from lightop import __version__
from lightop._core.table import aligned
from lightop._tools.bench.contests import shape_text
from lightop._tools.bench.host import Host, make_host
from lightop._tools.bench.report import require_folder

CONTENDERS = ("stock", "lightop", "lightop-no-logits", "liger", "compile", "lightop+compile")
_WARM_UP_STEPS = 2


class Row(NamedTuple):
    job: str
    batch: str
    contender: str
    wall_ms: float
    gpu_ms: float | None
    peak_gib: float | None
    first_step_s: float  # with whatever the contender does beforehand
    first_loss: float
    device: str
    versions: str


def takes_part(contender: str, job: Job, device: str) -> bool:
    if contender == "liger":
        return job.is_language_model and device == "cuda" and bool(importlib.util.find_spec("liger_kernel"))
    return contender != "lightop-no-logits" or job.is_language_model


def _apply(contender: str, job: Job, model: Any, host: Host) -> None:
    base = model.get_base_model() if job.has_lora else model
    if contender.startswith("lightop"):
        host.api.optimize(model, keep_logits=contender != "lightop-no-logits")
    if contender == "liger":
        importlib.import_module("liger_kernel.transformers")._apply_liger_kernel_to_instance(base)
    if contender.endswith("compile") and job.is_language_model:  # each block and the loss, as training frameworks do
        for layer in base.model.layers:
            layer.compile(dynamic=False)
        if contender == "compile":
            base.loss_function = torch.compile(base.loss_function, dynamic=False)
    elif contender.endswith("compile"):
        model.compile(dynamic=False, mode="reduce-overhead" if job.trains and host.device == "cuda" else None)


class Entry:
    """One job in one contender's hands, ready for its first step."""

    def __init__(self, name: str, contender: str, host: Host) -> None:
        self.name, self.contender, self.host, self.job = name, contender, host, JOBS[name]
        job, on_gpu = self.job, host.device == "cuda"
        host.seed(0)
        with torch.device(host.device):
            model = job.make().train(job.trains)
            model = model.bfloat16() if on_gpu and job.has_narrow_weights else model
            self._result_of = job.bind(model, job.batches[host.device])
        if job.has_lora:
            peft = importlib.import_module("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        self._model, self._autocasts = model, on_gpu and (job.has_lora or not job.has_narrow_weights)
        self._optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5, fused=True)
        started = time.perf_counter()
        _apply(contender, job, model, host)
        self._first_step_s, self._first_loss = time.perf_counter() - started, 0.0

    def step(self) -> Any:
        torch.compiler.cudagraph_mark_step_begin()  # type: ignore[no-untyped-call]
        with torch.autocast(self.host.device, torch.bfloat16, self._autocasts), torch.set_grad_enabled(self.job.trains):
            result = self._result_of(self._model)
        if self.job.trains:
            result.backward()  # type: ignore[no-untyped-call]
            self._optimiser.step()
            self._optimiser.zero_grad()
        return result.detach()

    def start(self) -> None:
        started = time.perf_counter()
        self._first_loss = self.step().float().abs().mean().item()
        self._first_step_s += time.perf_counter() - started
        for _ in range(_WARM_UP_STEPS if "compile" in self.contender else 0):  # in which CUDA graphs are recorded
            self.step()

    def measure(self, rounds: int, kernels: int = 0) -> Row:
        host, on_gpu = self.host, self.host.device == "cuda"
        self.step()
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        # On a GPU, several steps at a time let the host run ahead as it does in training.
        wall = statistics.median(host.mean_seconds(self.step, 3 if on_gpu else 1) for _ in range(rounds))
        peak = round(torch.cuda.max_memory_allocated() / 2**30, 1) if on_gpu else None
        times = host.kernel_seconds(self.step) or {}
        for kernel in sorted(times, key=times.__getitem__, reverse=True)[:kernels]:
            print(f"{self.name}, {self.contender}: {times[kernel] * 1e3:.2f} ms in {kernel[:120]}", flush=True)
        gpu = round(sum(times.values()) * 1e3, 1) if times else None
        figures = round(wall * 1e3, 1), gpu, peak, round(self._first_step_s, 1), round(self._first_loss, 3)
        where = host.device_name(), f"lightop {__version__}, torch {torch.__version__}"
        return Row(self.name, shape_text(self.job.batches[host.device]), self.contender, *figures, *where)


def _work(name: str, contender: str, options: argparse.Namespace, pipe: Any) -> None:
    entry = Entry(name, contender, make_host("torch", options.device, options.threads))
    entry.start()
    torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()
    pipe.send(entry.measure(options.rounds, options.kernels))


def measure_all(entries: Sequence[tuple[str, str]], options: argparse.Namespace) -> Iterator[Row]:
    """`options.workers` of them get ready side by side, and are then timed one at a time."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(entries), options.workers):
        workers = []
        for entry in entries[first : first + options.workers]:
            own, theirs = context.Pipe()
            (process := context.Process(target=_work, args=(*entry, options, theirs))).start()
            theirs.close()
            workers.append((entry, own, process))
        for entry, pipe, process in [each for each in workers if _answer(each[0], each[1].recv) is None]:
            pipe.send(None)
            if isinstance(row := _answer(entry, pipe.recv), Row):
                yield row
            process.join()


def _answer(entry: tuple[str, str], receive: Callable[[], Any]) -> Any:
    try:
        return receive()
    except EOFError as error:  # the worker has printed why
        print(f"{entry[0]} failed as {entry[1]}", flush=True)
        return error


def table(rows: Sequence[Row]) -> str:
    stock = {row.job: row.wall_ms for row in rows if row.contender == "stock"}
    lines = [["job", "", "wall ms", "GPU ms", "speed-up", "peak GiB", "first step s", "first loss"]]
    for row in rows:
        speed_up = f"{stock[row.job] / row.wall_ms:.2f}" if row.job in stock else None
        cells = row.wall_ms, row.gpu_ms, speed_up, row.peak_gib, row.first_step_s, row.first_loss
        lines.append([row.job, row.contender, *("" if cell is None else str(cell) for cell in cells)])
    return f"On {rows[0].device} ({rows[0].versions})\n{aligned(lines, text_columns=2)}"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help=f"jobs that match one, of {', '.join(JOBS)}")
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="default: all; compiling takes minutes")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    add("--threads", type=positive, default=2, help="CPU threads")
    add("--rounds", type=positive, default=5, help="how many wall times each median is taken over")
    add("--workers", type=positive, default=1, help="how many contenders get ready at once, each with its own model")
    add("--kernels", type=positive, default=0, metavar="N", help="print the N longest kernels of each")
    add("--csv", type=Path, metavar="FILE", help="also write the rows there")
    return parser


def run(options: argparse.Namespace) -> None:
    matching = {p: [name for name in JOBS if fnmatch.fnmatchcase(name.lower(), p.lower())] for p in options.only}
    if unmatched := [pattern for pattern, names in matching.items() if not names]:
        raise ValueError(f"no job matches {unmatched[0]!r}")
    if options.csv:
        require_folder(options.csv)
    device, rows = make_host("torch", options.device).device, []
    names = dict.fromkeys(name for names in matching.values() for name in names)
    entries = [(name, each) for name in names for each in options.contenders if takes_part(each, JOBS[name], device)]
    if not entries:
        raise ValueError("none of those contenders takes those jobs here")
    for row in measure_all(entries, options):
        rows.append(row)
        if options.csv:  # at once, so that a run that is stopped keeps what it has timed
            with options.csv.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])
    if rows:
        print(table(rows))
    if len(rows) < len(entries):
        raise ValueError(f"{len(entries) - len(rows)} of the {len(entries)} runs failed")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        run(parser().parse_args(arguments))
    except ValueError as error:
        raise SystemExit(f"models.py: {error}") from None


if __name__ == "__main__":
    main()
