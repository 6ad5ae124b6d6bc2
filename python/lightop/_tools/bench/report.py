"""Presents the rows of contests, as a table and as CSV."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from lightop._core.table import aligned

from .runner import Row

Groups = Sequence[Sequence[Row]]  # the rows of each contest


def comparisons(groups: Groups) -> Iterator[tuple[Row, list[Row]]]:
    """Each row of lightop's, with those of its peers."""
    for group in groups:
        peers = [row for row in group if row.contender != "lightop"]
        yield from ((row, peers) for row in group if row.contender == "lightop")


def speed_up(ours: Row, peer: Row) -> float:
    """In GPU time if both have one, else in wall time."""
    return peer.gpu_us / ours.gpu_us if ours.gpu_us and peer.gpu_us else peer.wall_us / ours.wall_us


def table(groups: Groups, subject: str, unit: str = "us") -> str:
    """It has no column that would be empty. `unit` is "us" or "ms"."""

    def duration(microseconds: float | None) -> str:
        return "" if microseconds is None else f"{microseconds / (1e3 if unit == 'ms' else 1):.1f}"

    def cells(row: Row, ours: Row) -> dict[str, str]:
        is_ours = row is ours
        return {
            "op": row.op if is_ours else "",
            "shape": row.shape + ("" if row.dtype == first.dtype else f" {row.dtype}") if is_ours else "",
            "": row.contender,
            f"GPU {unit}": duration(row.gpu_us),
            f"wall {unit}": duration(row.wall_us),
            f"floor {unit}": duration(row.floor_us) if is_ours else "",
            "/ floor": f"{(row.gpu_us or row.wall_us) / row.floor_us:.2f}" if row.floor_us else "",
            "/ lightop": "" if is_ours else f"{speed_up(ours, row):.2f}",
            "wall / lightop": "" if is_ours or not row.gpu_us else f"{row.wall_us / ours.wall_us:.2f}",
            "max error": "" if row.max_error is None else f"{row.max_error:.1e}",
            "peak MB": "" if row.peak_mb is None else str(row.peak_mb),
        }

    first = groups[0][0]
    lines = [cells(row, ours) for ours, peers in comparisons(groups) for row in (ours, *peers)]
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    text = aligned([columns, *([line[column] for column in columns] for line in lines)], text_columns=3)
    return f"{subject} in {first.dtype} on {first.device} ({first.versions})\n{text}"


def require_folder(path: Path) -> None:
    if not path.absolute().parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")


def write_csv(groups: Groups, path: Path) -> None:
    """The last column, peak memory, is there only if a row has it."""
    rows = [row for group in groups for row in group]
    end = None if any(row.peak_mb for row in rows) else -1
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(line[:end] for line in (Row._fields, *rows))
