"""einsum's forward pass against a framework's own, in float32 on two CPU threads.

Usage: python benchmarks/einsum_cpu.py torch|paddle|oneflow [CSV_FILE]
"""

import functools
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

THREADS = 2  # OneFlow sizes its pool itself
# AlphaFold at 96 residues, with 32 sequences. Attention as in mT5-base, at 256 tokens. The last three time the host.
PROBLEMS: tuple[tuple[Any, ...], ...] = (
    ("bikc,bjkc->bijc", (1, 96, 96, 128), (1, 96, 96, 128)),
    ("bkjc,bkic->bijc", (1, 96, 96, 128), (1, 96, 96, 128)),
    ("acb,ade->dceb", (32, 32, 64), (32, 64, 32)),
    ("dceb,cef->dbf", (64, 32, 32, 64), (32, 32, 128)),
    ("qkc,ch->hqk", (96, 96, 128), (128, 8)),
    ("bqa,ahc->bqhc", (32, 96, 256), (256, 8, 32)),
    ("bqhc,bkhc->bhqk", (32, 96, 8, 32), (32, 96, 8, 32)),
    ("bhqk,bkhc->bqhc", (32, 8, 96, 96), (32, 96, 8, 32)),
    ("bqhc,hco->bqo", (32, 96, 8, 32), (8, 32, 256)),
    ("bqhd,bkhd->bhqk", (2, 256, 12, 64), (2, 256, 12, 64)),
    ("bhqk,bkhd->bqhd", (2, 12, 256, 256), (2, 256, 12, 64)),
    ("bhid,bhjd->bhij", (2, 12, 256, 64), (2, 12, 256, 64)),
    ("bhqd,hdm->bqm", (2, 12, 256, 64), (12, 64, 768)),
    ("ij->ji", (1024, 1024)),
    ("ij,jk->ik", (8, 8), (8, 8)),
    ("bqhd,bkhd->bhqk", (2, 8, 4, 8), (2, 8, 4, 8)),
    ("bhqk,bkhd->bqhd", (2, 4, 8, 8), (2, 8, 4, 8)),
)


def compare(host: Host, equation: str, *shapes: tuple[int, ...]) -> list[runner.Row]:
    """The error is against NumPy in float64. Where only the framework's result is a view, a third row copies it."""
    operands = [host.random(shape, "float32") for shape in shapes]
    exact = np.einsum(equation, *(x.numpy().astype(np.float64) for x in operands), optimize=True)
    einsums = {"lightop": host.api.einsum, "eager": host.library.einsum}
    if [einsum(equation, *operands).is_contiguous() for einsum in einsums.values()] == [True, False]:
        einsums["eager, made dense"] = lambda *arguments: host.library.einsum(*arguments).contiguous()
    steps = [functools.partial(einsum, equation, *operands) for einsum in einsums.values()]
    errors = [np.abs(step().numpy() - exact).max() / np.abs(exact).max() for step in steps]
    floor = 4 * (sum(map(math.prod, shapes)) + exact.size) / host.bytes_per_second
    shape = " ".join("x".join(map(str, shape)) for shape in shapes)
    return [
        runner.make_row(host, f"einsum {equation}", shape, "float32", name, None, wall, floor, error)
        for name, wall, error in zip(einsums, host.wall_seconds(steps), errors, strict=True)
    ]


def main() -> None:
    host = runner.make_host(sys.argv[1], "cpu", None if sys.argv[1] == "oneflow" else THREADS)
    groups = [compare(host, *problem) for problem in PROBLEMS]
    gains = [stock.time_us / ours.time_us for ours, stock, *_ in groups]
    lines = [["equation", "operands", "lightop us", f"{host.framework} us", "speed-up", "over dense", "lightop error"]]
    for problem, (ours, stock, *dense), gain in zip(PROBLEMS, groups, gains, strict=True):
        times = f"{ours.time_us:.1f}", f"{stock.time_us:.1f}", f"{gain:.2f}"
        over_dense = f"{dense[0].time_us / ours.time_us:.2f}" if dense else ""
        lines.append([problem[0], ours.shape, *times, over_dense, f"{ours.max_error:.0e}"])
    print(f"{groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}")
    for path in sys.argv[2:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
