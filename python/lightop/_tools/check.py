"""`lightop check`: holds each op's examples to its formula in float64, on the user's own device and framework."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from lightop._core import abi
from lightop._core.formula import Example, Formula
from lightop._core.table import aligned
from lightop._ops import FORMULAS, HOME_OF
from lightop._version import __version__

from .bench.contests import ours
from .bench.host import Host
from .bench.trial import DROP_PROBABILITY, Trial, largest_error

SEED = 1
# Four roundings of a 16-bit result, since some ops round what backward reads. Sums are kept in float32.
LIMITS = {"float32": 1e-5, "float16": 4 * 2.0**-11, "bfloat16": 4 * 2.0**-8}


class Outcome(NamedTuple):
    cell: str
    failure: str | None = None


def report(host: Host, dtype: str | None = None) -> int:
    """Prints the table, and returns 1 if any check failed."""
    offered = host.cpu_dtypes if host.device == "cpu" else tuple(LIMITS)
    if dtype and dtype not in offered:
        raise ValueError(f"{host.framework} has no {dtype} operators on the CPU to prepare a check with")
    dtypes = [dtype] if dtype else offered
    print(f"lightop {__version__} with {host.framework} {host.library.__version__} on {host.device_name()}")
    print("The largest error against float64, forward / backward, relative to each tensor's largest value:", flush=True)

    started, lines, failures, checks = time.monotonic(), [["family", "op", *dtypes, "verdict"]], [], 0
    for formula, example in [(each, example) for each in FORMULAS.values() for example in each.examples]:
        family, name = HOME_OF[formula.name].split(".")[-2], f"{formula.name} {example.variant}".strip()
        outcomes = {each: _run(host, formula, example, each) for each in _dtypes_of(example, host, dtypes)}
        own = [f"{name} in {each}: {outcome.failure}" for each, outcome in outcomes.items() if outcome.failure]
        cells = [outcomes[each].cell if each in outcomes else "-" for each in dtypes]
        lines.append([family.replace("_", " "), name, *cells, "FAILED" if own else "ok" if outcomes else "no kernel"])
        failures += own
        checks += len(outcomes)
    print(f"\n{aligned(lines, text_columns=len(lines[0]))}\n")
    print(
        *failures,
        f"{checks - len(failures)} of {checks} checks passed, in {time.monotonic() - started:.1f} s.",
        sep="\n",
    )
    return int(bool(failures))


def _dtypes_of(example: Example, host: Host, dtypes: Sequence[str]) -> list[str]:
    if example.needs_tensor_cores and host.device == "cuda" and abi.is_hip():
        return []
    return [name for name in dtypes if name in example.dtypes.get(host.device, dtypes)]


def _run(host: Host, formula: Formula, example: Example, dtype: str) -> Outcome:
    try:
        errors = _errors(host, formula, example, dtype)
    except Exception as error:  # frameworks raise many kinds, and the other ops still deserve a verdict
        return Outcome("error", f"{type(error).__name__}: {str(error).strip()}")
    limit = example.tolerance or LIMITS[dtype]
    wrong = [f"{step} is off by {error:.2g}" for step, error in errors.items() if not error <= limit]
    cell = " / ".join(f"{error:.1e}" for error in errors.values())
    return Outcome(cell, f"{' and '.join(wrong)}, and the limit is {limit:.2g}" if wrong else None)


def _errors(host: Host, formula: Formula, example: Example, dtype: str) -> dict[str, float]:
    host.seed(SEED)
    trial = Trial(host, formula, example, example.checked, dtype)
    arguments = trial.arguments(p=DROP_PROBABILITY, seed=SEED)
    got = trial.results(ours(trial, arguments), arguments)
    steps = zip(("forward", "backward"), got, trial.exact_results(p=DROP_PROBABILITY, seed=SEED), strict=True)
    return {step: largest_error(host, own, wanted) for step, own, wanted in steps if own}
