"""The losses on two CPU threads, forward plus backward from raw logits: CTC against PyTorch's, RNN-T against Paddle's.

Usage: python benchmarks/losses_cpu.py [CSV_FILE]
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import torch

import lightop.paddle
import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

Loss = Callable[[Any], Any]

THREADS = 2
# Frames, samples, classes and labels.
CTC = ((120, 60, 240, 30), (400, 16, 29, 100), (200, 8, 5000, 40), (2000, 4, 29, 400), (32, 64, 37, 5))
# Samples, frames, positions and classes.
RNNT = ((10, 30, 21, 4000), (4, 100, 31, 128), (8, 200, 51, 29))


def compare(host: Host, op: str, shape: tuple[int, ...], ours: Loss, stock: Loss) -> list[runner.Row]:
    """The error is the gradient's, against the stock loss in float64."""
    values = host.random(shape, "float32")

    def step(loss: Loss, dtype: str) -> Callable[[], Any]:
        logits = host.leaf(values, dtype)
        return lambda: host.gradients(loss(logits), [logits], None)[0]

    exact = step(stock, "float64")().numpy()
    steps = {"lightop": step(ours, "float32"), "eager": step(stock, "float32")}
    floor, rows = 3 * 4 * exact.size / host.bytes_per_second, []
    for (name, each), wall in zip(steps.items(), host.wall_seconds(list(steps.values())), strict=True):
        error = np.abs(each().numpy() - exact).max() / np.abs(exact).max()
        rows.append(runner.make_row(host, op, "x".join(map(str, shape)), "float32", name, None, wall, floor, error))
    return rows


def ctc(host: Host, frames: int, samples: int, classes: int, labels: int) -> list[runner.Row]:
    targets = torch.randint(1, classes, (samples, labels))
    integers = targets, torch.full((samples,), frames), torch.full((samples,), labels)
    return compare(
        host,
        "loss_ctc",
        (frames, samples, classes),
        lambda x: lightop.torch.loss_ctc(x, *integers, reduction="sum"),
        lambda x: torch.nn.functional.ctc_loss(x.log_softmax(-1), *integers, reduction="sum"),
    )


def rnnt(host: Host, samples: int, frames: int, positions: int, classes: int) -> list[runner.Row]:
    """Paddle's log_softmax has a backward pass that is far slower on wide rows, so its loss gets log(softmax)."""
    targets = paddle.randint(1, classes, [samples, positions - 1], "int32")
    integers = targets, paddle.full([samples], frames, "int32"), paddle.full([samples], positions - 1, "int32")
    functional = paddle.nn.functional
    return compare(
        host,
        "loss_rnnt",
        (samples, frames, positions, classes),
        lambda x: lightop.paddle.loss_rnnt(x, *integers, blank=0, reduction="sum"),
        lambda x: functional.rnnt_loss(functional.softmax(x).log(), *integers, fastemit_lambda=0.0, reduction="sum"),
    )


def main() -> None:
    host = runner.make_host("torch", "cpu", THREADS)
    groups = [ctc(host, *shape) for shape in CTC]
    host = runner.make_host("paddle", "cpu", THREADS)
    groups += [rnnt(host, *shape) for shape in RNNT]
    lines = [["op", "shape", "lightop ms", "stock ms", "speed-up", "lightop error", "stock error"]]
    for rows in groups:
        ours, stock = rows
        times, errors = (f"{row.time_us / 1000:.3g}" for row in rows), (f"{row.max_error:.1e}" for row in rows)
        lines.append([ours.op, ours.shape, *times, f"{stock.time_us / ours.time_us:.2f}", *errors])
    print(f"{groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
