"""A setting that cannot work stops the build at once, with one message."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def fake_tool(tmp_path, monkeypatch):
    def make(name, output):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("CUDACXX", "LIGHTOP_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    make("nvcc", "Cuda compilation tools, release 12.6, V12.6.85\nsm_75\nsm_80\nsm_86\nsm_89\nsm_90")
    make("nvidia-smi", "")
    return make


@pytest.fixture
def chosen_archs(fake_tool, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", lambda **arguments: None)
    return lambda: runpy.run_path("setup.py")["cuda_archs"]()


@pytest.mark.parametrize(
    ("value", "archs"), [("80,86,89,90", [80, 86, 89, 90]), ("9.0; 8.6", [86, 90]), ("sm_90,90", [90]), ("", [])]
)
def test_architectures(value, archs, chosen_archs, monkeypatch):
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", value)
    assert chosen_archs() == archs


@pytest.mark.parametrize(("cards", "archs"), [("7.5", []), ("7.5\n8.9\n8.9", [89]), ("12.0", [90])])
def test_the_default_follows_the_cards_as_far_as_nvcc_can(cards, archs, chosen_archs, fake_tool):
    fake_tool("nvidia-smi", cards)
    assert chosen_archs() == archs


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((value, "must list architectures, such as 80,90") for value in ("hopper", "90a", "8.0+PTX", "8_0", "-90")),
        ("75,80", "must name sm_80 or newer"),
        ("80,120", "names sm_120, which .*nvcc cannot compile for. It offers 80,86,89,90"),
    ],
)
def test_bad_architectures(value, message, chosen_archs, monkeypatch):
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", value)
    with pytest.raises(SystemExit, match=f"LIGHTOP_CUDA_ARCHS {message}"):
        chosen_archs()


def test_an_old_or_missing_toolkit(chosen_archs, fake_tool, monkeypatch):
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", "80")
    fake_tool("nvcc", "Cuda compilation tools, release 11.8, V11.8.89\nsm_80")
    with pytest.raises(SystemExit, match=r"needs CUDA 12 or newer, and .*nvcc is of CUDA 11\.8"):
        chosen_archs()
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    with pytest.raises(SystemExit, match="cannot run /no/such/nvcc"):
        chosen_archs()


def test_a_missing_compiler(tmp_path):
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path]
    environment = os.environ | {"CXX": "no-such-compiler", "LIGHTOP_CUDA_ARCHS": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert result.stderr.endswith("no-such-compiler was not found. Install g++, or set CXX.\n")


@pytest.mark.parametrize("value", ["75", "80;90", "sm_90"])
def test_plain_cmake_refuses_bad_architectures(value, tmp_path):
    command = ["cmake", "-S", ROOT / "common_kernels", "-B", tmp_path, f"-DLIGHTOP_CUDA_ARCHS={value}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "LIGHTOP_CUDA_ARCHS must list architectures from 80 up" in result.stderr
