"""permute against PyTorch's permute and contiguous, and against the floor: GPU time, or wall time on two CPU threads.

Usage: python benchmarks/permute.py cuda|cpu [CSV_FILE]
"""

import sys
from pathlib import Path

import torch

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

THREADS = 2
# The first axis is cut to an eighth on the CPU.
CASES = (
    ((32, 320, 64, 64), (0, 2, 3, 1), "bfloat16"),
    ((32, 64, 64, 320), (0, 3, 1, 2), "bfloat16"),
    ((8192, 8192), (1, 0), "float32"),
    ((8192, 8192), (1, 0), "uint8"),
    ((8191, 8193), (1, 0), "bfloat16"),
    ((4096, 4100), (1, 0), "float64"),
    ((512, 512, 128), (2, 0, 1), "bfloat16"),
    ((512, 512, 128), (1, 0, 2), "bfloat16"),
    ((32, 1024, 16, 64), (0, 2, 1, 3), "bfloat16"),
    ((256, 197, 768), (0, 2, 1), "bfloat16"),
    ((8, 14, 320, 36, 64), (0, 3, 4, 1, 2), "float16"),
    ((128, 3, 224, 224), (0, 2, 3, 1), "float32"),
    ((512, 224, 224, 3), (0, 3, 1, 2), "uint8"),
    ((64, 64, 2, 2, 56, 56), (0, 1, 4, 2, 5, 3), "bfloat16"),
    ((16, *(4,) * 10), (7, 2, 10, 0, 5, 9, 3, 8, 1, 6, 4), "float32"),
)


def compare(host: Host, shape: tuple[int, ...], dims: tuple[int, ...], dtype: str) -> list[runner.Row]:
    if host.device == "cpu":
        shape = (shape[0] // 8, *shape[1:])
    x = torch.randint(100, shape, dtype=getattr(torch, dtype), device=host.device)
    steps = {"lightop": lambda: lightop.torch.permute(x, dims), "eager": lambda: x.permute(dims).contiguous()}
    label = f"{'x'.join(map(str, shape))} to {' '.join(map(str, dims))}"
    floor, rows = 2 * x.nbytes / host.bytes_per_second, []
    for (name, step), wall in zip(steps.items(), host.wall_seconds(list(steps.values())), strict=True):
        error = float(not torch.equal(step(), x.permute(dims)))
        rows.append(runner.make_row(host, "permute", label, dtype, name, host.gpu_seconds(step), wall, floor, error))
    return rows


def main() -> None:
    host = runner.make_host("torch", sys.argv[1], THREADS)
    groups = [compare(host, *case) for case in CASES]
    lines = [["shape and order", "dtype", "lightop us", "PyTorch us", "speed-up", "over floor"]]
    for ours, stock in groups:
        ratios = stock.time_us / ours.time_us, ours.time_us / ours.floor_us
        lines.append(
            [ours.shape, ours.dtype, *(f"{r.time_us:.0f}" for r in (ours, stock)), *(f"{r:.2f}" for r in ratios)]
        )
    print(f"{groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    for path in sys.argv[2:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
