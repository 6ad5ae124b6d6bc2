"""What this release saves, a later one whose ops have grown must open. Each framework's tests are in `on_*.py`."""

import importlib
import os
import subprocess

import pytest

from lightop._builder.adapter import find_compiler
from lightop._core.abi import LIBRARY_FOLDER

from .later_release import ROOT, LaterRelease


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    return LaterRelease(tmp_path_factory.mktemp("later"))


@pytest.mark.cpu
def test_a_later_release(eager_framework, later):
    tests = importlib.import_module(f"{__package__}.on_{eager_framework.framework}")
    if hasattr(tests, "save_programs"):
        tests.save_programs(later.folder)
    later.check(tests)


@pytest.mark.cpu
def test_a_c_program_needs_no_recompiling(device_kernels, later, tmp_path):
    program, source = tmp_path / "layernorm", ROOT / "examples" / "layernorm.c"
    subprocess.run(
        [*find_compiler(), "-xc", source, f"-I{LIBRARY_FOLDER}", f"-L{LIBRARY_FOLDER}", "-llightop", "-o", program],
        check=True,
    )
    for folder in (LIBRARY_FOLDER, later.library_folder):
        variables = os.environ | {"LD_LIBRARY_PATH": str(folder), "LIGHTOP_CPU_ISA": ""}
        assert subprocess.check_output([program], env=variables, text=True) == "-1.2247 0.0000 1.2247\n"
