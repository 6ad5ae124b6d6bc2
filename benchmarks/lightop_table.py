"""The DCU Lightop library's table of speed-ups over unfused PyTorch, with this machine's beside it.

Usage: python benchmarks/lightop_table.py [CSV_FILE]
"""

import sys
from pathlib import Path

from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.workloads import WORKLOADS

# As that library's README reports them: forward plus backward on a Z100 card, host time included.
# Its baseline for RMS norms is the composed formula.
PUBLISHED_SPEED_UPS = {
    "layernorm": 1.81,
    "ln_dropout": 1.86,
    "ln_add_dropout": 2.06,
    "ln_add_dropout_bias": 2.19,
    "ln_droppath": 3.87,
    "rmsnorm": 4.41,
    "rn_dropout": 3.97,
    "rn_add_dropout": 3.73,
    "rn_add_dropout_bias": 3.69,
    "droppath": 1.14,
    "add_dropout": 1.29,
    "bias_dropout_add": 1.60,
    "bias_gelu": 1.41,
    "bias_swiglu": 1.79,
    "softmax": 1.44,
    "scale_mask_softmax_dropout": 1.31,  # its row prints the two times the wrong way round
    "groupnorm": 2.18,
    "celu_gn": 3.20,
    "gn_silu": 5.33,
    "bn_relu": 1.70,
}


def main() -> None:
    problems = [runner.Problem(op, WORKLOADS[op].default_shape) for op in PUBLISHED_SPEED_UPS]
    groups = report.measure_all(runner.make_host("torch"), problems)
    print(report.table(groups), end="\n\n")

    lines = [["op", "vs best peer", "wall vs eager", "wall vs composed", "published"]]
    for ours, *peers in groups:
        walls = {peer.contender: f"{peer.wall_us / ours.wall_us:.2f}" for peer in peers}
        best = min(peer.time_us for peer in peers) / ours.time_us
        lines.append(
            [ours.op, f"{best:.2f}", walls["eager"], walls.get("composed", ""), str(PUBLISHED_SPEED_UPS[ours.op])]
        )
    print(aligned(lines, text_columns=1))
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
