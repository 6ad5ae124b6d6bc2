"""The row norms against the memory floor across widths, at the smallest size that the target covers.

Usage: python benchmarks/row_norm_widths.py [CSV_FILE]
"""

import math
import sys
from pathlib import Path

from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.workloads import ROW_NORMS, WORKLOADS

BYTES_MOVED = 256 << 20
MODEL_WIDTHS = (96, 192, 384, 768, 1024, 1280, 2048, 2560, 3072, 4096, 5120, 7168, 8192, 10240, 12288, 16384)
AWKWARD_WIDTHS = (100, 520, 1000, 4097, 9000)
SAMPLES = 16


def shape_for(op: str, width: int) -> tuple[int, ...]:
    return SAMPLES, math.ceil(BYTES_MOVED / (2 * WORKLOADS[op].floor_tensors * SAMPLES * width)), width


def main() -> None:
    widths = MODEL_WIDTHS + AWKWARD_WIDTHS
    problems = [runner.Problem(op, shape_for(op, width)) for width in widths for op in ROW_NORMS]
    groups = report.measure_all(runner.make_host("torch"), problems, "bfloat16", peers=[])
    ratios = (f"{ours.time_us / ours.floor_us:.2f}" for (ours,) in groups)
    print(f"Time over the floor on {groups[0][0].device}")
    print(aligned([["width", *ROW_NORMS], *([str(w), *(next(ratios) for _ in ROW_NORMS)] for w in widths)], 0))
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
