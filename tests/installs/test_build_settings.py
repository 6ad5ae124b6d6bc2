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

    for name in ("PATH", "CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("CUDACXX", "LIGHTOP_CUDA_ARCHS", "LIGHTOP_ADAPTERS"):
        monkeypatch.delenv(name, raising=False)
    make("nvcc", "Cuda compilation tools, release 12.6, V12.6.85\nsm_75\nsm_80\nsm_86\nsm_89\nsm_90")
    return make


@pytest.fixture
def from_setup(fake_tool, monkeypatch):
    """Calls a function of setup.py."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("setuptools.setup", lambda **arguments: None)
    return lambda name: runpy.run_path("setup.py")[name]()


@pytest.fixture
def chosen_archs(from_setup):
    return lambda: from_setup("cuda_archs")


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


NVCC_PACKAGE = "cuda-toolkit[nvcc,cccl]==13.0.*"


def driver(cuda, card="9.0"):
    """Both of nvidia-smi's answers at once."""
    return f"| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: {cuda} |\n{card}"


@pytest.mark.parametrize("cuda", ["13.0", "13.2", "14.0"])
def test_nvcc_is_fetched_for_a_card_only_if_there_is_none(cuda, from_setup, fake_tool, tmp_path):
    fake_tool("nvidia-smi", driver(cuda))
    assert NVCC_PACKAGE not in from_setup("cuda_requirements")
    (tmp_path / "nvcc").unlink()
    assert NVCC_PACKAGE in from_setup("cuda_requirements")


def test_nvcc_is_fetched_without_a_card_only_for_named_architectures(from_setup, tmp_path, monkeypatch):
    (tmp_path / "nvcc").unlink()
    assert from_setup("cuda_requirements") == []
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", "100,120")
    assert NVCC_PACKAGE in from_setup("cuda_requirements")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (driver("12.4"), "supports only CUDA 12, and no nvcc was found.* cuda-nvcc=12"),
        (driver("11.8", "8.0"), r"supports only CUDA 11, and no nvcc was found.*\nUpdate the driver\.\s"),
        ("Failed to initialize NVML: Driver/library version mismatch", "which cards to build for.* version mismatch"),
    ],
)
def test_a_card_that_cannot_be_served_stops_the_build(answer, message, from_setup, fake_tool, tmp_path, monkeypatch):
    (tmp_path / "nvcc").unlink()
    fake_tool("nvidia-smi", answer)
    with pytest.raises(SystemExit, match=f"(?s){message}.*set LIGHTOP_CUDA_ARCHS to nothing"):
        from_setup("cuda_requirements")
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", "")
    assert from_setup("cuda_requirements") == []


def test_a_toolkit_that_is_newer_than_the_driver_builds_only_for_named_cards(chosen_archs, fake_tool, monkeypatch):
    fake_tool("nvidia-smi", driver("12.8"))
    fake_tool("nvcc", "Cuda compilation tools, release 13.0, V13.0.88\nsm_90")
    with pytest.raises(SystemExit, match=r"supports only CUDA 12, and .*nvcc is of CUDA 13"):
        chosen_archs()
    monkeypatch.setenv("LIGHTOP_CUDA_ARCHS", "90")
    assert chosen_archs() == [90]


@pytest.mark.parametrize(
    "value", ["torch==2.13.0+cpu paddlepaddle==3.3.1", "Torch == 2.13.0+CPU,\r\nPaddlePaddle==3.3.1"]
)
def test_adapters(value, from_setup, monkeypatch):
    monkeypatch.setenv("LIGHTOP_ADAPTERS", value)
    assert from_setup("adapter_releases") == [("torch==2.13.0+cpu", "torch"), ("paddlepaddle==3.3.1", "paddle")]


@pytest.mark.parametrize("value", ["torch", "torch>=2.11", "paddle==3.3.1", "oneflow==0.9.0", "torch==2.13.0 --pre"])
def test_bad_adapters(value, from_setup, monkeypatch):
    monkeypatch.setenv("LIGHTOP_ADAPTERS", value)
    with pytest.raises(SystemExit, match="LIGHTOP_ADAPTERS must list exact releases of torch, paddlepaddle"):
        from_setup("adapter_releases")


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
