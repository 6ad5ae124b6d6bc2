"""Finds the problems to tune, and each one's best tactic."""

import functools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from . import choices
from .choices import logger
from .convolution import Convolution, Problem, on_trial
from .devices import DEVICES, Cpu

_BASELINE = "baseline"
_NEVER_TUNED = "quant_gemm"  # its tiles follow from rules
_ROUNDS = 11
# A smaller gain over the rule's choice could be noise.
_CLEAR_GAIN = 1.03


def problems_of_command(command: Sequence[str]) -> list[Problem]:
    """Runs it, and returns the convolutions that it gave lightop's kernels."""
    with tempfile.NamedTemporaryFile("r") as listing:
        status = subprocess.run(command, env=os.environ | {"LIGHTOP_LIST_PROBLEMS": listing.name}, check=False)
        if status.returncode != 0:
            raise ValueError(f"{command[0]} failed with status {status.returncode}, so nothing was tuned")
        keys = dict.fromkeys(listing.read().splitlines())
    return [Problem.from_key(key) for key in keys if not key.startswith(_NEVER_TUNED)]


def sound_tactics(convolution: Convolution) -> list[str]:
    """Those that run and agree with the baseline, the rule's choice first."""
    with on_trial(_BASELINE):
        expected = convolution.fresh_result()
    limit = convolution.tolerance * np.abs(expected).max()
    sound = []
    for tactic in convolution.tactics[:-1]:
        try:
            with on_trial(tactic):
                error = np.abs(convolution.fresh_result() - expected).max()
        except RuntimeError as refusal:
            logger.info("  %s is skipped: %s", tactic, refusal)
            continue
        if error <= limit:  # which a NaN is not
            sound.append(tactic)
        else:
            logger.warning("  %s is rejected: it differs from the baseline by %g", tactic, error)
    return sound


def best_tactic(convolution: Convolution) -> str:
    def seconds(tactic: str) -> float:
        with on_trial(tactic):
            return convolution.device.seconds(convolution.run)

    tactics = sound_tactics(convolution)
    if len(tactics) < 2:
        return tactics[0] if tactics else _BASELINE
    # They take turns, so that a noisy spell costs them all alike.
    rounds = [list(map(seconds, tactics)) for _ in range(_ROUNDS)]
    times = dict(zip(tactics, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    logger.info("  %s", ", ".join(f"{tactic} {time * 1e6:.1f} us" for tactic, time in times.items()))
    fastest = min(times, key=times.__getitem__)
    return fastest if times[fastest] * _CLEAR_GAIN < times[tactics[0]] else tactics[0]


def tune(problems: Iterable[Problem], path: Path) -> None:
    """Stores each choice as it is made, so that an interruption loses one at most."""

    @functools.cache
    def device_of(kind: str) -> Cpu:
        return DEVICES[kind]()

    for problem in problems:
        logger.info("%s", problem)
        device = device_of(problem.device)
        try:
            convolution = Convolution(problem, device)
            tactic = best_tactic(convolution)
        finally:
            device.release()
        logger.info("  chose %s", tactic)
        choices.store(path, {convolution.key: tactic})
