"""The quantised products on two CPU threads, against PyTorch's float32 linear, at Llama, Mixtral and Qwen-MoE shapes.

Each contender goes round enough copies of its weights that they come from memory, as a model's do.

Usage: python benchmarks/quantised_cpu.py [CSV_FILE]
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

import lightop.torch as ops
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

THREADS = 2
SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (1536, 2048))  # N, K
ROWS = (1, 2, 4, 16, 64, 512)
GROUP = 128
ROTATED_BYTES = 128 << 20


class Rows(NamedTuple):
    """The same values in both forms."""

    floats: torch.Tensor
    quantized: torch.Tensor
    scale: torch.Tensor


class Contender(NamedTuple):
    weight_bytes: float
    multiply: Callable[[Rows], torch.Tensor]


def contenders(values: torch.Tensor, scale: torch.Tensor) -> dict[str, Contender]:
    """All multiply by `values * scale`, whose integers fit in 4 bits. No kernel's speed depends on them."""
    channels, depth = values.shape

    def copies(bits: int) -> int:
        return math.ceil(ROTATED_BYTES * 8 / bits / values.numel())

    def rotation(weight: torch.Tensor) -> Iterator[torch.Tensor]:
        return itertools.cycle([weight.clone() for _ in range(copies(8 * weight.itemsize))])

    floats, integers, ids = rotation(values * scale), rotation(values), itertools.cycle(torch.arange(copies(4)))
    scales = scale.half().expand(copies(4), channels, depth // GROUP)
    zeros = torch.ones(scales.shape, dtype=torch.int8)
    experts = ops.pack_experts((values + 1).expand(copies(4), -1, -1), scales, bits=4, zero_point=zeros)
    packed_bytes, dtype = values.numel() * (1 / 2 + 3 / GROUP), torch.float32

    def routing(rows: Rows) -> torch.Tensor:
        return next(ids).expand(len(rows.floats), 1)

    return {
        "linear": Contender(4 * values.numel(), lambda rows: functional.linear(rows.floats, next(floats))),
        "gemm_w8a8": Contender(
            values.numel(),
            lambda rows: ops.gemm_w8a8(rows.quantized, next(integers).T, rows.scale, scale.T, out_dtype=dtype),
        ),
        "moe_gemm_w4a8": Contender(
            packed_bytes,
            lambda rows: ops.moe_gemm_w4a8(rows.quantized, rows.scale, experts, routing(rows), out_dtype=dtype),
        ),
        "moe_gemm_w4a16": Contender(packed_bytes, lambda rows: ops.moe_gemm_w4a16(rows.floats, experts, routing(rows))),
    }


def measure(host: Host, channels: int, depth: int) -> Iterator[list[runner.Row]]:
    values = torch.randint(-8, 7, (channels, depth), dtype=torch.int8)
    scale = (torch.rand(channels, 1) + 1).half().float() / 256
    functions = contenders(values, scale)
    for count in ROWS:
        quantized, row_scale = ops.quantize_per_token(torch.randn(count, depth))
        rows, shape = Rows(quantized * row_scale, quantized, row_scale), f"{count}x{channels}x{depth}"
        exact = rows.floats.double() @ (values * scale).double().T
        steps = [functools.partial(each.multiply, rows) for each in functions.values()]
        errors = [((step().view_as(exact) - exact).abs().max() / exact.abs().max()).item() for step in steps]
        group = []
        for (op, each), seconds, error in zip(functions.items(), host.wall_seconds(steps), errors, strict=True):
            name, floor = "eager" if op == "linear" else "lightop", each.weight_bytes / host.bytes_per_second
            group.append(runner.make_row(host, op, shape, "float32", name, None, seconds, floor, error))
        yield group


def main() -> None:
    host = runner.make_host("torch", "cpu", THREADS)
    groups = [group for shape in SHAPES for group in measure(host, *shape)]
    lines = [["M x N x K", "linear ms", *(row.op for row in groups[0][1:])]]
    for linear, *ours in groups:
        ratios = (f"{linear.time_us / row.time_us:.2f}" for row in ours)
        lines.append([linear.shape, f"{linear.time_us / 1000:.3g}", *ratios])
    print(f"Speed-ups on {groups[0][0].device}\n{aligned(lines, text_columns=1)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
