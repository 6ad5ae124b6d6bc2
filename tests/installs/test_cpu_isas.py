"""LIGHTOP_CPU_ISAS chooses the instruction sets that are compiled, and tells the dispatcher which they are."""

import subprocess
import sys

from tests import ROOT


def configure(folder, isas):
    options = [f"-DLIGHTOP_CPU_ISAS={isas}", f"-DPython_EXECUTABLE={sys.executable}"]
    command = ["cmake", "-S", ROOT / "common_kernels", "-B", folder, "-G", "Ninja", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_only_the_chosen_are_compiled(tmp_path):
    assert configure(tmp_path, " Baseline, ").returncode == 0
    rules = (tmp_path / "build.ninja").read_text()
    assert "-DLIGHTOP_ISA=baseline" in rules
    assert "-DLIGHTOP_ISA=avx" not in rules
    assert "true, false, false" in (tmp_path / "generated/isas.h").read_text()


def test_an_unknown_one_is_refused_with_the_choices(tmp_path):
    result = configure(tmp_path, "baseline,sse2")
    assert result.returncode != 0
    assert "LIGHTOP_CPU_ISAS must list some of baseline" in result.stderr
