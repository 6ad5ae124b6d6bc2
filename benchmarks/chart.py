"""Draws the README's chart, docs/speed.svg, from the rows that models.py recorded."""

import csv
from collections.abc import Iterator
from html import escape
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = ROOT / "benchmarks" / "results" / "models" / "h200.csv"
CHART = ROOT / "docs" / "speed.svg"

# The background is the page's, so every colour is a mid tone that shows on white and on black.
INK = "#737d88"
SERIES = {
    "liger": ("Liger", "#9a9fa8"),
    "compile": ("torch.compile", "#d9822b"),
    "lightop": ("optimize", "#3584e4"),
    "lightop+compile": ("optimize + torch.compile", "#2ea07a"),
}
WIDTH, LEFT, TOP, LONGEST_BAR, BAR, GAP = 680, 140, 78, 480, 11, 8


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def speed_ups(rows: list[dict[str, str]]) -> dict[str, dict[str, float]]:
    """By job, and then by contender."""
    times = {(row["job"], row["contender"]): float(row["wall_ms"]) for row in rows}
    return {
        job: {each: times[job, "stock"] / times[job, each] for each in SERIES if (job, each) in times}
        for job, _ in times
    }


def svg_lines(rows: list[dict[str, str]]) -> Iterator[str]:
    jobs = speed_ups(rows)
    pitch = max(map(len, jobs.values())) * BAR + GAP
    unit, bottom = LONGEST_BAR / max(max(each.values()) for each in jobs.values()), TOP + len(jobs) * pitch
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="{INK}">'
    yield text(8, 20, "Speed-up over the stock model, in the wall time of a training step", size=16)
    yield text(8, 40, f"The diffusion models are inference. {rows[0]['device']}; {rows[0]['versions']}", size=12)
    for index, (name, colour) in enumerate(SERIES.values()):
        yield box(LEFT + 115 * index, TOP - 25, BAR, BAR, colour)
        yield text(LEFT + 115 * index + BAR + 6, TOP - 15, name)
    for place, (job, ratios) in enumerate(jobs.items()):
        yield text(LEFT - 8, TOP + place * pitch + len(ratios) * BAR / 2 + 4, job, "end")
        for index, (contender, ratio) in enumerate(ratios.items()):
            y = TOP + place * pitch + index * BAR
            yield box(LEFT, y, ratio * unit, BAR - 1, SERIES[contender][1])
            yield text(LEFT + max(ratio, 1) * unit + 6, y + BAR - 2, f"{ratio:.2f}", size=10)
    yield box(LEFT + unit, TOP - 4, 1, bottom - TOP + 4, INK)
    yield text(LEFT + unit, bottom + 16, "stock = 1", "middle", 12)
    yield "</svg>"


def contents() -> str:
    with ROWS.open() as file:
        return "\n".join(svg_lines(list(csv.DictReader(file)))) + "\n"


if __name__ == "__main__":
    CHART.write_text(contents())
