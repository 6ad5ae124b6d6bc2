"""The `lightop` command."""

import argparse
import importlib.util
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from lightop import __version__
from lightop._builder.adapter import FRAMEWORKS
from lightop._core.formula import Extents
from lightop._core.signature import listing
from lightop._ops import FORMULAS, OPS

from . import info, spelling
from .explain_einsum import explain_einsum
from .explain_model import explain_model
from .tune import command as tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(1, f"lightop {arguments.command}: {error}\n")
    except KeyboardInterrupt:
        return 130
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lightop", description="Fused operators for PyTorch, Paddle and OneFlow.")
    parser.add_argument("--version", action="version", version=f"lightop {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    show = commands.add_parser("info", help="show the back ends and frameworks, and how to mend what is wrong")
    show.set_defaults(run=lambda _: info.report())

    build = commands.add_parser("build", help="compile the adapters now instead of on first import")
    build.add_argument(
        "frameworks", nargs="*", type=spelling.name, metavar="framework", help="by default, all that are installed"
    )
    build.add_argument("--force", action="store_true", help="compile even if the cache has the adapter")
    build.set_defaults(run=_build)

    check = commands.add_parser("check", help="compare every op, forward and backward, with float64 on this machine")
    spelling.add_choice(check, "--framework", help="default: the first that is installed")
    spelling.add_choice(check, "--device", help="default: cuda if there is one")
    spelling.add_choice(check, "--dtype", help="default: all that the device has")
    check.set_defaults(run=_check)

    bench = commands.add_parser("bench", help="time ops, forward plus backward, beside their peers and the floor")
    bench.add_argument(
        "ops",
        nargs="*",
        type=spelling.name,
        metavar="op",
        help=f"by default, all that suit the shape: {', '.join(FORMULAS)}",
    )
    bench.add_argument("--shape", nargs="+", action="extend", help="one or more, such as 2048x3072 or 8,512,768")
    spelling.add_choice(bench, "--dtype", help="default: bfloat16 on a GPU, else float32")
    bench.add_argument("--channels-last", action="store_true", help="store 4-D and 5-D tensors so; PyTorch only")
    spelling.add_choice(bench, "--framework", help="default: the first that is installed")
    spelling.add_choice(bench, "--device", help="default: cuda if there is one")
    bench.add_argument("--peers", help="of eager, composed, compile and liger, with commas; or none")
    bench.add_argument("--threads", type=int, help="CPU threads; default: the framework's")
    bench.add_argument("--csv", type=Path, metavar="FILE", help="also write the rows there")
    bench.set_defaults(run=_bench)

    tune.add_arguments(commands.add_parser("tune", help="find and store the fastest way to run each convolution"))

    explain = commands.add_parser("explain", help="show an einsum's plan, or what is fused in a Paddle Inference model")
    explain.add_argument(
        "subject",
        metavar="MODEL|EQUATION",
        help="a .json or .pdmodel file, that path less its suffix, or its folder; or an einsum equation",
    )
    explain.add_argument("shapes", nargs="*", metavar="SHAPE", help="of each operand, such as 384x128, or scalar")
    explain.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="SHAPE",
        help="of each of a model's inputs in turn, for the timed runs; by default free extents are guessed",
    )
    spelling.add_choice(explain, "--framework", default="torch", help="for an equation; default: torch")
    spelling.add_choice(explain, "--device", default="cpu", help="for a model")
    spelling.add_choice(explain, "--dtype", default="float32", help="for a model")
    explain.set_defaults(run=_explain)

    ops = commands.add_parser("ops", help="list the ops' arguments, and the numbers that stand for enums and dtypes")
    ops.set_defaults(run=_list_ops)
    return parser


def _installed_frameworks() -> list[str]:
    installed = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
    if not installed:
        raise ValueError('no framework is installed. In a clone, run: pip install ".[torch]"')
    return installed


def _require_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} {name!r}; choose from {', '.join(known)}")


def _build(arguments: argparse.Namespace) -> int:
    _require_known("framework", arguments.frameworks, FRAMEWORKS)
    # A process for each, since not all frameworks can share one.
    command = [sys.executable, "-m", "lightop._builder.adapter", "force" if arguments.force else "ensure"]
    frameworks = arguments.frameworks or _installed_frameworks()
    return int(any([subprocess.run([*command, name], check=False).returncode for name in frameworks]))


def _check(arguments: argparse.Namespace) -> int:
    from .bench.host import make_host
    from .check import report

    return report(make_host(arguments.framework or _installed_frameworks()[0], arguments.device), arguments.dtype)


def _list_ops(_: argparse.Namespace) -> int:
    print(*listing(OPS.values()), sep="\n")
    return 0


def _explain(arguments: argparse.Namespace) -> int:
    subject = arguments.subject
    if arguments.shapes:
        print(explain_einsum(subject, arguments.shapes, arguments.framework))
    elif re.fullmatch(r"[A-Za-z., ]*->[A-Za-z. ]*", subject):
        raise ValueError('an equation needs its operands\' shapes, as in: lightop explain "ik,kj->ij" 8x64 64x32')
    else:
        shapes = [shape for text in arguments.input for shape in parse_shapes([text])]
        print(explain_model(Path(subject), arguments.device, arguments.dtype, shapes))
    return 0


def parse_shapes(words: Sequence[str]) -> list[Extents]:
    """Reads ["8x512", "4,96"] as two shapes, and ["8", "512"] as one."""
    shapes = []
    for text in ["x".join(words)] if all(word.isdigit() for word in words) else spelling.shape_texts(words):
        shape = spelling.extents(text)
        if not shape or 0 in shape:
            raise ValueError(f"a shape must be positive extents, such as 2048x3072; got {text!r}")
        shapes.append(shape)
    return shapes


def _bench(arguments: argparse.Namespace) -> int:
    from .bench import contests, host, report, runner

    _require_known("op", arguments.ops, list(FORMULAS))
    if arguments.threads is not None and arguments.threads < 1:
        raise ValueError(f"--threads must be at least 1, got {arguments.threads}")
    if arguments.csv:
        report.require_folder(arguments.csv)
    shapes = parse_shapes(arguments.shape) if arguments.shape else None
    examples = {op: FORMULAS[op].timed_example for op in arguments.ops or FORMULAS}
    named_peers = (arguments.peers or "").lower().replace(",", " ").split()
    peers = None if arguments.peers is None else [name for name in named_peers if name != "none"]

    where = host.make_host(arguments.framework or _installed_frameworks()[0], arguments.device, arguments.threads)
    chosen = [
        contests.op_contest(where, op, shape, arguments.dtype, peers, arguments.channels_last)
        for op, example in examples.items()
        for shape in shapes or [example.timed or example.checked]
        if arguments.ops or not contests.objection(where, example, shape, arguments.dtype)
    ]
    groups = list(runner.measure_all(where, chosen))
    print(report.table(groups, "Forward, plus backward where there is one,"))
    if arguments.csv:
        report.write_csv(groups, arguments.csv)
    return 0
