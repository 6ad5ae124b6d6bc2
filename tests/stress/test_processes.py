"""Threads, forks, long runs and a lack of memory. Each could hang or spoil its process, so it gets one of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu
FOLDER = Path(__file__).parent


def run_trial(driver, *arguments, threads=2):
    """With PYTHONMALLOC, malloc's count includes Python's objects."""
    settings = {"PYTHONMALLOC": "malloc", "OMP_NUM_THREADS": str(threads)}
    settings["OMP_WAIT_POLICY"] = "passive"
    command = [sys.executable, FOLDER / "trials.py", driver.framework, driver.mode, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)


def assert_passes(driver, trial, **options):
    finished = run_trial(driver, trial, **options)
    assert finished.returncode == 0, finished.stderr


def test_many_threads_get_the_results_of_one(eager):
    assert_passes(eager, "threads")


def test_both_sides_of_a_fork_carry_on(eager):
    assert_passes(eager, "fork")


def test_memory_is_flat_over_100_000_calls(eager):
    assert_passes(eager, "flat_memory", threads=1)


def test_running_out_of_memory_is_as_in_the_frameworks_own_ops(eager_framework):
    if eager_framework.framework != "oneflow":
        return assert_passes(eager_framework, "out_of_memory")
    for allocation in ("stock", "result", "gradient", "workspace"):  # OneFlow raises nothing, and ends the process
        finished = run_trial(eager_framework, "fatal_allocation", allocation)
        assert "so far so good" in finished.stdout, finished.stderr
        assert finished.returncode == -signal.SIGABRT, allocation
        assert "allocate failed" in finished.stderr, allocation
