"""Runs a list of measurements under a progress bar, and presents the rows."""

import csv
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from lightop._core.table import aligned

from .host import Host
from .runner import Problem, Row, measure


def measure_all(
    host: Host, problems: Sequence[Problem], dtype: str | None = None, peers: Sequence[str] | None = None
) -> list[list[Row]]:
    dtype = dtype or ("bfloat16" if host.device == "cuda" else "float32")
    peers = host.default_peers() if peers is None else peers
    if peers and host.device == "cpu" and dtype not in host.cpu_dtypes:
        raise ValueError(f"{host.framework}'s own CPU operators do not take {dtype}; pass --peers none")
    groups = []
    with tqdm(problems, unit="op", leave=False, disable=None) as progress:
        for problem in progress:
            progress.set_description(f"{problem.op} {problem.shape_text}")
            groups.append(measure(host, problem, dtype, peers))
    return groups


def table(groups: Sequence[Sequence[Row]]) -> str:
    first = groups[0][0]
    on_gpu = any(group[0].gpu_us is not None for group in groups)
    lines = [
        ["op", "shape", "", *(["GPU us"] if on_gpu else []), "wall us", "floor us", "/ floor", "/ lightop", "max error"]
    ]
    for group in groups:
        for row in group:
            ours = row is group[0]
            lines.append(
                [
                    *([row.op, row.shape] if ours else ["", ""]),
                    row.contender,
                    *(["" if row.gpu_us is None else f"{row.gpu_us:.1f}"] if on_gpu else []),
                    f"{row.wall_us:.1f}",
                    f"{row.floor_us:.1f}" if ours else "",
                    f"{row.time_us / row.floor_us:.2f}" if row.floor_us else "",
                    "" if ours else f"{row.time_us / group[0].time_us:.2f}",
                    f"{row.max_error:.1e}",
                ]
            )
    title = f"Forward, plus backward where there is one, in {first.dtype} on {first.device} ({first.versions})"
    return f"{title}\n{aligned(lines, 3)}"


def write_csv(groups: Iterable[Sequence[Row]], path: Path) -> None:
    with path.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(field.name for field in dataclasses.fields(Row))
        writer.writerows(dataclasses.astuple(row) for group in groups for row in group)
