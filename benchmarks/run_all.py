"""Runs every GPU benchmark in one go, and writes each one's rows to a CSV file."""

import argparse
import runpy
import sys
from pathlib import Path

# Each result's name, and the script and options that make it. The file goes where the braces are.
BENCHMARKS = {
    "lightop_table": "lightop_table.py {}",
    "row_norm_widths": "row_norm_widths.py {}",
    "model_shapes": "model_shapes.py {}",
    "untuned_shapes": "untuned_shapes.py {}",
    "convolutions": "convolutions.py {}",
    "losses": "losses.py {}",
    "quantised": "quantised.py {}",
    "permute": "permute.py cuda {}",
    "einsum": "einsum.py {}",
    "einsum_backward": "einsum.py {} --backward",
    "attention": "attention.py {} --compile",
    "models": "models.py {} --compile",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", help="of the files, such as benchmarks/results/h100_")
    parser.add_argument("--only", nargs="+", choices=list(BENCHMARKS), default=list(BENCHMARKS))
    options = parser.parse_args()
    for name in options.only:
        print(f"\n{name}", flush=True)
        sys.argv = [word.format(f"{options.prefix}{name}.csv") for word in BENCHMARKS[name].split()]
        runpy.run_path(str(Path(__file__).with_name(sys.argv[0])), run_name="__main__")


if __name__ == "__main__":
    main()
