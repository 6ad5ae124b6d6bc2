"""einsum's forward pass against torch.einsum, on AlphaFold's and attention's equations at real sizes.

Usage: python benchmarks/einsum.py [--device cuda|cpu] [--backward] [CSV_FILE]
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

CPU_THREADS = 2
# AlphaFold at its fine-tuning crop of 384 residues, with 128 sequences. Attention as in mT5-base, at 512 tokens.
PROBLEMS = {
    "triangle update, outgoing": ("bikc,bjkc->bijc", (1, 384, 384, 128), (1, 384, 384, 128)),
    "triangle update, incoming": ("bkjc,bkic->bijc", (1, 384, 384, 128), (1, 384, 384, 128)),
    "outer product mean": ("acb,ade->dceb", (128, 32, 384), (128, 384, 32)),
    "outer product projection": ("dceb,cef->dbf", (384, 32, 32, 384), (32, 32, 128)),
    "pair bias": ("qkc,ch->hqk", (384, 384, 128), (128, 8)),
    "MSA projection": ("bqa,ahc->bqhc", (128, 384, 256), (256, 8, 32)),
    "MSA row scores": ("bqhc,bkhc->bhqk", (128, 384, 8, 32), (128, 384, 8, 32)),
    "MSA row values": ("bhqk,bkhc->bqhc", (128, 8, 384, 384), (128, 384, 8, 32)),
    "MSA output": ("bqhc,hco->bqo", (128, 384, 8, 32), (8, 32, 256)),
    "attention scores": ("bqhd,bkhd->bhqk", (8, 512, 12, 64), (8, 512, 12, 64)),
    "attention values": ("bhqk,bkhd->bqhd", (8, 12, 512, 512), (8, 512, 12, 64)),
    "attention scores, heads first": ("bhid,bhjd->bhij", (8, 12, 512, 64), (8, 12, 512, 64)),
    "attention output, heads first": ("bhqd,hdm->bqm", (8, 12, 512, 64), (12, 64, 768)),
}
CONTENDERS: dict[str, Callable[..., Tensor]] = {"lightop": lightop.torch.einsum, "eager": torch.einsum}


def compare(host: Host, backward: bool, equation: str, *shapes: tuple[int, ...]) -> list[runner.Row]:
    """The error is the result's, against torch.einsum in the next wider dtype."""
    dtype, wider = ("bfloat16", torch.float32) if host.device == "cuda" else ("float32", torch.float64)
    operands = [host.random(shape, dtype) for shape in shapes]
    exact = torch.einsum(equation, *(x.to(wider) for x in operands))
    errors = [(einsum(equation, *operands) - exact).abs().max() / exact.abs().max() for einsum in CONTENDERS.values()]
    incoming = host.random(tuple(exact.shape), dtype)
    leaves = [x.requires_grad_(backward) for x in operands]

    def step(einsum: Callable[..., Tensor]) -> object:
        result = einsum(equation, *leaves)
        return host.gradients(result, leaves, incoming) if backward else result

    steps = [functools.partial(step, einsum) for einsum in CONTENDERS.values()]
    floor = (3 if backward else 1) * sum(x.nbytes for x in operands) + (1 + backward) * incoming.nbytes
    op, shape = f"einsum {equation}", " ".join("x".join(map(str, shape)) for shape in shapes)
    return [
        runner.make_row(
            host, op, shape, dtype, name, host.gpu_seconds(each), wall, floor / host.bytes_per_second, error.item()
        )
        for name, each, wall, error in zip(CONTENDERS, steps, host.wall_seconds(steps), errors, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--backward", action="store_true", help="time forward plus backward")
    parser.add_argument("csv", nargs="?", type=Path, metavar="CSV_FILE")
    arguments = parser.parse_args()

    host = runner.make_host("torch", arguments.device, CPU_THREADS)
    groups = [compare(host, arguments.backward, *problem) for problem in PROBLEMS.values()]
    gains = [stock.time_us / ours.time_us for ours, stock in groups]
    lines = [["", "equation", "lightop us", "torch us", "speed-up", "wall speed-up", "lightop error", "torch error"]]
    for name, (ours, stock), gain in zip(PROBLEMS, groups, gains, strict=True):
        times = f"{ours.time_us:.0f}", f"{stock.time_us:.0f}", f"{gain:.2f}", f"{stock.wall_us / ours.wall_us:.2f}"
        lines.append([name, PROBLEMS[name][0], *times, f"{ours.max_error:.0e}", f"{stock.max_error:.0e}"])
    print(f"In {groups[0][0].dtype} on {groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    print(f"Geometric mean {statistics.geometric_mean(gains):.2f}, least {min(gains):.2f}")
    if arguments.csv:
        report.write_csv(groups, arguments.csv)


if __name__ == "__main__":
    main()
