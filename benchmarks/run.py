"""Times tables of shapes and of models, lightop beside its peers. docs/performance.md has the method."""

import argparse
import fnmatch
import importlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lightop._tools import spelling
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import ROUNDS, Host, make_host


class Table(NamedTuple):
    """The function of the table's name in `module` yields its contests, given a host."""

    module: str
    device: str | None = None  # None for the GPU where there is one
    frameworks: tuple[str, ...] = ("torch",)
    threads: int | None = 2
    unit: str = "us"


TABLES = {
    "lightop_table": Table("shapes"),
    "row_norm_widths": Table("shapes"),
    "model_shapes": Table("shapes"),
    "elementwise": Table("shapes"),
    "untuned_shapes": Table("shapes"),
    "convolutions": Table("convolutions"),
    "losses": Table("losses"),
    "rotary_and_lora": Table("rotary_and_lora"),
    "language_losses": Table("language_losses"),
    "quantised": Table("quantised"),
    "quantised_linear": Table("quantised_linear"),
    "fused_quantise": Table("fused_quantise"),
    "mlps": Table("mlps"),
    "experts": Table("mlps"),
    "permute": Table("products"),
    "einsum": Table("products"),
    "einsum_backward": Table("products"),
    "attention": Table("attention"),
    "attention_biases": Table("attention_biases"),
    "passes": Table("passes", unit="ms"),
    "einsum_cpu": Table("products", "cpu", ("torch", "paddle", "oneflow")),
    "losses_cpu": Table("losses", "cpu", ("torch", "paddle")),
    "quantised_cpu": Table("quantised", "cpu"),
    "mlps_cpu": Table("mlps", "cpu"),
    "blocks": Table("blocks", "cpu", ("paddle", "oneflow"), threads=None),
    "paddle_deployments": Table("paddle_deployments", "cpu", ("paddle",), unit="ms"),
}
GPU_TABLES = [name for name, table in TABLES.items() if table.device is None]


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "tables",
        nargs="+",
        type=lambda text: text.lower().replace("-", "_"),
        choices=[*TABLES, "gpu"],
        metavar="table",
        help=f"{', '.join(TABLES)}; or gpu, the first {len(GPU_TABLES)}",
    )
    add("--only", nargs="+", metavar="PATTERN", help="rows whose op, or op and shape, match one, such as 'ResNet*'")
    add("--first", type=positive, metavar="N", help="only the first N rows of each table")
    add("--compile", action="store_true", help="add torch.compile as a peer, which takes minutes")
    add("--csv", metavar="FILE", help="also write the rows there; {} stands for the table's name")
    spelling.add_choice(parser, "--device", help="default: cuda if there is one and the table is not the CPU's")
    spelling.add_choice(parser, "--framework", help="default: the first that the table has")
    add("--threads", type=positive, help="CPU threads; default: 2, but the framework's for blocks and on OneFlow")
    add("--rounds", type=positive, default=ROUNDS, help="how many wall times each median is taken over")
    add("--kernels", type=positive, default=0, metavar="N", help="print the N longest kernels of each model")
    add(
        "--model",
        nargs="+",
        action="append",
        default=[],
        metavar=("PATH", "SHAPE"),
        help="an exported model and its inputs' shapes, such as 1x3x640x640, for paddle_deployments to time too",
    )
    return parser


def host_for(name: str, options: argparse.Namespace) -> Host:
    table = TABLES[name]
    framework = options.framework or table.frameworks[0]
    if framework not in table.frameworks or (table.device and options.device not in (None, table.device)):
        raise ValueError(f"{name} is for {' or '.join(table.frameworks)}{' on the CPU' * (table.device == 'cpu')}")
    threads = options.threads or (None if framework == "oneflow" else table.threads)
    host = make_host(framework, options.device or table.device, threads)
    host.compiles, host.models = options.compile, options.model
    return host


def contests_of(name: str, host: Host) -> Iterator[runner.Contest]:
    yield from getattr(importlib.import_module(TABLES[name].module), name)(host)


def matches(contest: runner.Contest, pattern: str) -> bool:
    names = contest.op, f"{contest.op} {contest.shape}"
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower()) for name in names)


def mean_speed_ups(groups: report.Groups) -> str:
    ratios: dict[str, list[float]] = {}
    for ours, peers in report.comparisons(groups):
        for peer in peers:
            ratios.setdefault(peer.contender, []).append(report.speed_up(ours, peer))
    means = (f"{statistics.geometric_mean(own):.2f} over {peer}" for peer, own in ratios.items())
    return f"Geometric mean of the speed-ups: {'; '.join(means)}\n" if ratios else ""


def run(options: argparse.Namespace) -> None:
    names = [name for given in options.tables for name in (GPU_TABLES if given == "gpu" else [given])]
    if options.csv and len(names) > 1 and "{}" not in options.csv:
        raise ValueError("with several tables, --csv needs {} where each one's name goes")
    paths = {name: Path(options.csv.replace("{}", name)) for name in names} if options.csv else {}
    for path in paths.values():
        report.require_folder(path)
    hosts = {name: host_for(name, options) for name in names}
    for pattern in options.only or ():
        if not any(matches(contest, pattern) for name in names for contest in contests_of(name, hosts[name])):
            raise ValueError(f"no row of {', '.join(names)} matches {pattern!r}")

    for name in names:
        # A host sets the process's threads, so each table gets a fresh one.
        host, groups = host_for(name, options), []
        wanted = (each for each in contests_of(name, host) if any(matches(each, p) for p in options.only or ["*"]))
        for group in runner.measure_all(host, itertools.islice(wanted, options.first), options.rounds, options.kernels):
            groups.append(group)
            if paths:  # at once, so that a run that is stopped keeps what it has timed
                report.write_csv(groups, paths[name])
        wanted.close()
        if groups:
            print(report.table(groups, name, TABLES[name].unit), mean_speed_ups(groups), sep="\n", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parser().parse_args(arguments)
    try:
        run(options)
    except (ImportError, ValueError) as error:
        raise SystemExit(f"run.py: {error}") from None


if __name__ == "__main__":
    main()
