"""The elementwise ops, softmaxes and channel norms at the sizes of real models, against the floor and the peers.

Usage: python benchmarks/model_shapes.py [CSV_FILE]
"""

import math
import sys
from pathlib import Path

from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.runner import Problem
from lightop._tools.bench.workloads import WORKLOADS

BYTES_MOVED = 256 << 20
ELEMENTWISE = ("droppath", "add_dropout", "bias_dropout_add", "bias_gelu", "bias_swiglu", "swiglu", "geglu")
WIDTHS = (768, 4096, 22016, 1002)
KEYS = (128, 197, 512, 1000, 4096, 32000, 50257, 131072)
ATTENTION_SHAPES = (
    *((128, 16, 128, 128), (16, 12, 384, 384), (8, 16, 1024, 1024), (1, 4, 4096, 4096)),
    *((1, 16, 64, 32768), (1, 16, 16, 131072), (64, 12, 197, 197), (8, 12, 577, 577)),
)
DIFFUSION_SHAPES = ((16, 320, 64, 64), (16, 640, 32, 32), (16, 1280, 16, 16), (4, 256, 256, 256), (1, 128, 1024, 1024))
RESNET_SHAPES = ((128, 64, 112, 112), (128, 256, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14), (128, 2048, 7, 7))


def rows_of(op: str, width: int) -> Problem:
    return Problem(op, (math.ceil(BYTES_MOVED / (2 * WORKLOADS[op].floor_tensors * width)), width))


def main() -> None:
    against_floor = [rows_of(op, width) for op in ELEMENTWISE for width in WIDTHS]
    against_floor += [rows_of(op, keys) for op in ("softmax", "log_softmax") for keys in KEYS]
    against_floor += [Problem("scale_mask_softmax_dropout", shape) for shape in ATTENTION_SHAPES]
    images = [("gn_silu", shape) for shape in DIFFUSION_SHAPES] + [("bn_relu", shape) for shape in RESNET_SHAPES]
    against_peers = [Problem(op, shape, channels_last) for op, shape in images for channels_last in (False, True)]

    host = runner.make_host("torch")
    groups = report.measure_all(host, against_floor, "bfloat16", []) + report.measure_all(
        host, against_peers, "bfloat16"
    )
    lines = [["op", "shape", "us", "/ floor", "vs best peer"]]
    for ours, *peers in groups:
        speed_up = f"{min(peer.time_us for peer in peers) / ours.time_us:.2f}" if peers else ""
        lines.append([ours.op, ours.shape, f"{ours.time_us:.1f}", f"{ours.time_us / ours.floor_us:.2f}", speed_up])
    print(f"Forward plus backward on {groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
