"""`lightop info`: what is installed, what is wrong, and how to mend it."""

import ctypes
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from lightop import __version__
from lightop._builder.adapter import FRAMEWORKS, READY, cache_folder, find_compiler, find_ninja
from lightop._core import abi
from lightop._core.table import aligned

_SUPPORTED = {"torch": "2.11 or newer", "paddle": "3.3", "oneflow": "0.9.0, on Python 3.10 and x86-64"}


class Finding(NamedTuple):
    subject: str
    text: str
    is_problem: bool = False


def report() -> int:
    """Prints the findings, and returns 1 if any of them is a problem."""
    frameworks = list(map(_framework, FRAMEWORKS))
    installed = [finding for finding in frameworks if importlib.util.find_spec(finding.subject)]
    must_build = not installed or not all(READY in finding.text for finding in installed)
    findings = [
        Finding("lightop", f"{__version__}, on Python {platform.python_version()} and {platform.machine()}"),
        *_back_ends(),
        _tool("compiler", lambda: " ".join(find_compiler()), must_build),
        _tool("ninja", find_ninja, must_build),
        Finding("cache", str(cache_folder())),
        *frameworks,
    ]
    print(aligned([[f.subject, f"PROBLEM: {f.text}" if f.is_problem else f.text] for f in findings], text_columns=2))
    return int(any(finding.is_problem for finding in findings))


def _back_ends() -> Iterator[Finding]:
    try:
        core = abi.library()
    except (ImportError, OSError) as error:
        yield Finding("kernels", str(error), is_problem=True)
        return
    yield Finding("CPU", f"{abi.CPU_ISAS[core.lightop_cpu_isa()]} kernels")
    archs = core.lightop_cuda_archs().decode()
    if abi.is_hip():
        is_ready = core.lightop_check_cuda_device(0) == 0
        state = "device 0 is ready" if is_ready else core.lightop_last_error().decode().removeprefix("lightop: ")
        # Without a GPU there is nothing to mend.
        yield Finding("HIP", f"built for {archs}; {state}", is_problem=not is_ready and os.path.exists("/dev/kfd"))
        return
    built = f"built for sm_{archs.replace(',', ', sm_')}; " if archs else ""
    if core.lightop_check_cuda_device(0) == 0:
        yield Finding("CUDA", f"{built}device 0 is ready")
    else:
        reason = core.lightop_last_error().decode().removeprefix("lightop: ")
        # Without a GPU there is nothing to mend.
        yield Finding("CUDA", built + reason, is_problem=_has_nvidia_driver())


def _has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return shutil.which("nvidia-smi") is not None
    return True


def _tool(name: str, find: Callable[[], str], is_needed: bool) -> Finding:
    try:
        return Finding(name, find())
    except ImportError as error:
        text = str(error) if is_needed else "not found, and not needed: the adapters are built"
        return Finding(name, text, is_problem=is_needed)


def _framework(name: str) -> Finding:
    advice = f'lightop supports {_SUPPORTED[name]}; in a clone, run: pip install ".[{name}]"'
    if not importlib.util.find_spec(name):
        return Finding(name, f"not installed. {advice}")
    # In a process of its own, since a broken framework may crash on import.
    command = [sys.executable, "-m", "lightop._builder.adapter", "inspect", name]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return Finding(name, result.stdout.splitlines()[-1])
    last_line = (result.stderr.strip().splitlines() or [f"its import ended with status {result.returncode}"])[-1]
    return Finding(name, f"{last_line.rstrip('.')}. {advice}", is_problem=True)
