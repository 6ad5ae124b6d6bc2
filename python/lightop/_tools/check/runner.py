"""Runs the cases, and reports them as a table."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from lightop._core import abi
from lightop._core.table import aligned
from lightop._tools.bench.accuracy import Trial, worst
from lightop._tools.bench.host import Composed, Host
from lightop._tools.bench.workloads import DROP_PROBABILITY
from lightop._version import __version__

from .cases import CASES, LIMITS, SEED, Case

_MASK_DEVIATIONS = 5


class Outcome(NamedTuple):
    cell: str
    failure: str | None = None


class Reference(Composed):
    """Drops what lightop's ops drop. They share one mask for a seed, so the plainest of them shows it."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.host, self.dropout, self.droppath = host, self._dropout, self._droppath

    def _dropout(self, x: Any, p: float) -> Any:
        ones = self._ones(x)
        kept = self.host.api.add_dropout(ones, ones * 0, p=p, seed=SEED) != 0
        share = 1 - kept.to(x.dtype).mean().item()
        if abs(share - p) > _MASK_DEVIATIONS * math.sqrt(p * (1 - p) / math.prod(x.shape)):
            raise ValueError(f"dropout with p={p} dropped {share:.1%} of the elements")
        return x * kept.to(x.dtype) / (1 - p)

    def _droppath(self, x: Any, p: float) -> Any:
        return x * (self.host.api.droppath(self._ones(x), p=p, seed=SEED) != 0).to(x.dtype) / (1 - p)

    def _ones(self, x: Any) -> Any:
        return self.library.ones_like(self.host.leaf(x, "float32").detach())


def report(host: Host, dtype: str | None = None) -> int:
    """Prints the table, and returns 1 if any check failed."""
    offered = host.cpu_dtypes if host.device == "cpu" else tuple(LIMITS)
    if dtype and dtype not in offered:
        raise ValueError(f"{host.framework} has no {dtype} operators on the CPU to prepare a check with")
    dtypes = [dtype] if dtype else offered
    print(f"lightop {__version__} with {host.framework} {host.library.__version__} on {host.device_name()}")
    print("The largest error against float64, forward / backward, relative to each tensor's largest value:", flush=True)

    started = time.monotonic()
    rows = [(case, {name: _run(host, case, name) for name in _dtypes_of(case, host, dtypes)}) for case in CASES]
    lines = [["family", "op", *dtypes, "verdict"]]
    for case, outcomes in rows:
        cells = [outcomes[name].cell if name in outcomes else "-" for name in dtypes]
        failed = any(outcome.failure for outcome in outcomes.values())
        lines.append([case.family, case.name, *cells, "FAILED" if failed else "ok" if outcomes else "no kernel"])
    print(f"\n{aligned(lines, text_columns=len(lines[0]))}\n")

    checks = [(f"{case.name} in {name}", each.failure) for case, outcomes in rows for name, each in outcomes.items()]
    failures = [f"{subject}: {failure}" for subject, failure in checks if failure]
    summary = f"{len(checks) - len(failures)} of {len(checks)} checks passed, in {time.monotonic() - started:.1f} s."
    print(*failures, summary, sep="\n")
    return int(bool(failures))


def _dtypes_of(case: Case, host: Host, dtypes: Sequence[str]) -> list[str]:
    if case.needs_tensor_cores and host.device == "cuda" and abi.is_hip():
        return []
    return [name for name in dtypes if name in case.dtypes.get(host.device, dtypes)]


def _run(host: Host, case: Case, dtype: str) -> Outcome:
    try:
        forward, *gradients = _errors(host, case, dtype)
    except Exception as error:  # frameworks raise many kinds, and the other ops still deserve a verdict
        return Outcome("error", f"{type(error).__name__}: {str(error).strip()}")
    errors = {"forward": forward} | ({"backward": worst(gradients)} if gradients else {})
    limit = case.limit(dtype)
    wrong = [f"{step} is off by {error:.2g}" for step, error in errors.items() if not error <= limit]
    cell = " / ".join(f"{error:.1e}" for error in errors.values())
    return Outcome(cell, f"{' and '.join(wrong)}, and the limit is {limit:.2g}" if wrong else None)


def _errors(host: Host, case: Case, dtype: str) -> list[float]:
    host.seed(SEED)
    trial = Trial(host, case.workload, case.shape, dtype)
    ours = host.contender("lightop", case.workload, case.shape)
    assert ours
    p = DROP_PROBABILITY if case.workload.random else 0.0
    return trial.errors({"lightop": ours}, Reference(host), trial.incoming_gradient(ours), p)["lightop"]
