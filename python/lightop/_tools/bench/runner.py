"""Times contests: those of `lightop bench`, and those of the tables in benchmarks/."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tqdm import tqdm

from lightop._version import __version__

from .host import ROUNDS, TURN_SECONDS, Host, Step


class Entrant(NamedTuple):
    name: str
    step: Step
    error: float | None = None
    floor_bytes: float | None = None
    is_captured: bool = True  # False for a step that waits for the GPU, which then has only a wall time
    # A whole model's. Its GPU time is the sum of its kernels, and its peak memory these and what a step adds.
    weight_bytes: int | None = None
    op: str | None = None  # if not the contest's


class Contest(NamedTuple):
    op: str
    shape: str
    dtype: str
    entrants: Callable[[], Sequence[Entrant]]  # makes them, and only then their tensors
    turn_seconds: float = TURN_SECONDS
    rest_seconds: float = 0.0  # before each GPU time, for steps that make the card throttle
    run_up_seconds: float = 0.0  # before each turn, for entrants whose threads spin on after their own


class Row(NamedTuple):
    op: str
    shape: str
    dtype: str
    contender: str
    gpu_us: float | None
    wall_us: float
    floor_us: float | None
    # The largest error in a result or a gradient, relative to that tensor's largest value.
    max_error: float | None
    device: str
    versions: str
    peak_mb: int | None = None


def measure(host: Host, contest: Contest, rounds: int = ROUNDS, kernels: int = 0) -> list[Row]:
    """A row for each entrant. It prints the `kernels` longest kernels of a whole model."""
    host.prepare_to_time()
    entrants, rows = contest.entrants(), []
    steps = [entrant.step for entrant in entrants]
    walls = host.wall_seconds(steps, rounds, contest.turn_seconds, contest.run_up_seconds)
    where = host.device_name(), f"lightop {__version__}, {host.framework} {host.library.__version__}"
    for entrant, wall in zip(entrants, walls, strict=True):
        gpu, peak = None, None
        if entrant.weight_bytes is None and entrant.is_captured:
            time.sleep(contest.rest_seconds)
            gpu = host.replay_seconds(entrant.step)
        elif entrant.weight_bytes is not None and (times := host.kernel_seconds(entrant.step)):
            gpu, peak = sum(times.values()), (entrant.weight_bytes + (host.added_bytes(entrant.step) or 0)) >> 20
            for kernel in sorted(times, key=times.__getitem__, reverse=True)[:kernels]:
                tqdm.write(f"{contest.op}, {entrant.name}: {times[kernel] * 1e3:.2f} ms in {kernel}")
        floor = entrant.floor_bytes and round(entrant.floor_bytes / host.bytes_per_second * 1e6, 2)
        error = entrant.error and float(f"{entrant.error:.2g}")
        names = entrant.op or contest.op, contest.shape, contest.dtype, entrant.name
        rows.append(Row(*names, gpu and round(gpu * 1e6, 1), round(wall * 1e6, 1), floor, error, *where, peak))
    return rows


def measure_all(host: Host, contests: Iterable[Contest], rounds: int = ROUNDS, kernels: int = 0) -> Iterator[list[Row]]:
    """Under a progress bar."""
    with tqdm(contests, unit="contest", leave=False, disable=None) as progress:
        for contest in progress:
            progress.set_description(f"{contest.op} {contest.shape}")
            yield measure(host, contest, rounds, kernels)
