"""Draws the README's chart, docs/speed.svg, from the rows of the table of passes."""

import csv
from collections.abc import Iterator
from html import escape
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROWS = ROOT / "benchmarks" / "results" / "h100_passes.csv"
CHART = ROOT / "docs" / "speed.svg"

# The background is the page's, so every colour is a mid tone that shows on white and on black.
INK = "#737d88"
SERIES = {"gpu_us": ("GPU time", "#3584e4"), "wall_us": ("Wall time", "#d9822b")}
WIDTH, LEFT, TOP, LONGEST_BAR, BAR, GAP = 680, 140, 78, 480, 13, 10


def text(x: float, y: float, words: str, anchor: str = "start", size: int = 13) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" font-size="{size}">{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def speed_ups(rows: list[dict[str, str]]) -> dict[str, list[float]]:
    stock = {row["op"]: row for row in rows if row["contender"] == "eager"}
    return {
        row["op"]: [float(stock[row["op"]][column]) / float(row[column]) for column in SERIES]
        for row in rows
        if row["contender"] == "lightop"
    }


def svg_lines(rows: list[dict[str, str]]) -> Iterator[str]:
    models, pitch = speed_ups(rows), len(SERIES) * BAR + GAP
    unit, bottom = LONGEST_BAR / max(map(max, models.values())), TOP + len(models) * pitch
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" fill="{INK}">'
    yield text(8, 20, "Speed-up from optimize(model), over the stock model in eager mode", size=16)
    yield text(8, 40, f"{rows[0]['device']}; {rows[0]['versions']}", size=12)
    for index, (name, colour) in enumerate(SERIES.values()):
        yield box(LEFT + 110 * index, TOP - 25, BAR, BAR, colour)
        yield text(LEFT + 110 * index + BAR + 6, TOP - 14, name)
    for place, (model, ratios) in enumerate(models.items()):
        yield text(LEFT - 8, TOP + place * pitch + BAR + 4, model, "end")
        for index, (ratio, (_, colour)) in enumerate(zip(ratios, SERIES.values(), strict=True)):
            y = TOP + place * pitch + index * BAR
            yield box(LEFT, y, ratio * unit, BAR - 1, colour)
            yield text(LEFT + max(ratio, 1) * unit + 6, y + BAR - 3, f"{ratio:.2f}", size=12)
    yield box(LEFT + unit, TOP - 4, 1, bottom - TOP + 4, INK)
    yield text(LEFT + unit, bottom + 16, "stock = 1", "middle", 12)
    yield "</svg>"


def contents() -> str:
    with ROWS.open() as file:
        return "\n".join(svg_lines(list(csv.DictReader(file)))) + "\n"


if __name__ == "__main__":
    CHART.write_text(contents())
