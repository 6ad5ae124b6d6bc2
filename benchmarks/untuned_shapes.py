"""Every family at odd widths, at batch 1 and at ten times its usual size, against eager PyTorch.

Usage: python benchmarks/untuned_shapes.py [CSV_FILE]
"""

import sys
from pathlib import Path

from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.runner import Problem

ROWS = ((8191, 771), (4099, 5003), (400000, 33), (200, 100003), (1, 1, 4096), (10, 4096, 4096))
IMAGES = ((16, 96, 57, 57), (32, 34, 35, 35), (1, 320, 64, 64), (160, 320, 64, 64))
SHAPES = {
    **dict.fromkeys(("layernorm", "rn_add_dropout", "bias_dropout_add", "bias_gelu", "swiglu", "softmax"), ROWS),
    "bias_swiglu": ((8191, 1542), (4099, 10006), (1, 1, 22016), (10, 2048, 11008)),
    "droppath": ((127, 197, 771), (1, 3136, 96), (1280, 3136, 96)),
    "scale_mask_softmax_dropout": ((512, 6, 49, 49), (16, 8, 4096, 77), (1, 32, 1, 1031), (20, 8, 1024, 1024)),
    **dict.fromkeys(("gn_silu", "bn_relu"), IMAGES),
    "conv2d_bias_act": ((16, 57, 57, 72), (1, 56, 56, 64), (1, 7, 7, 512), (320, 56, 56, 64)),
    "loss_ctc": ((333, 17, 1001), (500, 1, 29), (120, 600, 240)),
    "loss_rnnt": ((7, 211, 43, 501), (1, 250, 61, 1024), (100, 30, 21, 4000)),
    "gemm_w8a8": ((777, 1000, 3000), (17, 4096, 4096), (20480, 4096, 4096)),
}
ALSO_CHANNELS_LAST = ("gn_silu", "bn_relu")


def main() -> None:
    problems = [
        Problem(op, shape, channels_last)
        for op, shapes in SHAPES.items()
        for shape in shapes
        for channels_last in (False, True)[: 1 + (op in ALSO_CHANNELS_LAST)]
    ]
    host = runner.make_host("torch")
    groups = [
        runner.measure(host, problem, "float32" if "loss" in problem.op else "bfloat16", ["eager"])
        for problem in problems
    ]
    lines = [["op", "shape", "us", "/ floor", "vs eager", "error"]]
    for ours, eager in groups:
        ratios = ours.time_us / max(ours.floor_us, 0.01), eager.time_us / ours.time_us
        lines.append(
            [ours.op, ours.shape, f"{ours.time_us:.1f}", *(f"{r:.2f}" for r in ratios), f"{ours.max_error:.0e}"]
        )
    print(f"On {groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
