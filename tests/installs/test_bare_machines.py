"""pip builds on a machine with a driver and no toolkit, and builds a wheel for a machine with no compiler."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import ROOT
from tests.package.test_docs import EXAMPLES, needs

pytestmark = pytest.mark.full
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CUDACXX")}


def run(*command, cwd=None, **variables):
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, cwd=cwd, env=environment, check=False, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture
def source(sdist, tmp_path):
    run("tar", "-xf", sdist, "-C", tmp_path)
    return next(tmp_path.glob("lightop-*"))


def build_wheel(source, **variables):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "dist", ".", cwd=source, **variables)
    return next(source.glob("dist/*.whl"))


def keep_a_few_kernels(kernels):
    """A whole build takes 20 minutes. These call the runtime, use CUTLASS and need sm_90a."""
    kept = "gpu/device.cu", "gpu/sm90/support.cu", "conv/sm90/float16.cu", "runtime/api.cpp"
    for path in [*kernels.rglob("*.cu"), *kernels.rglob("*.cpp")]:
        if str(path.relative_to(kernels)) not in kept:
            path.unlink()
    (kernels / "simd/nothing.cpp").touch()
    lists = kernels / "CMakeLists.txt"
    lists.write_text(lists.read_text().replace("LINKER:--no-undefined", ""))


def test_a_driver_is_enough(source, tmp_path):
    keep_a_few_kernels(source / "common_kernels")
    tools = tmp_path / "bin"
    tools.mkdir()
    (tools / "nvidia-smi").write_text("#!/bin/sh\necho 'CUDA Version: 13.0'\necho 9.0\n")
    (tools / "nvidia-smi").chmod(0o755)
    for program in (path for path in Path("/usr/bin").iterdir() if path.name not in ("nvcc", "nvidia-smi")):
        (tools / program.name).symlink_to(program)

    wheel = build_wheel(source, PATH=tools, CUDA_HOME=tmp_path, CMAKE_CUDA_COMPILER_LAUNCHER="")
    rules = "".join(path.read_text() for path in source.glob("build/temp*/**/*.ninja"))
    assert "arch=compute_90a" in rules
    assert re.search(r"pip-build-env\S+/nvidia/cu13/bin/nvcc", rules)
    with zipfile.ZipFile(wheel) as archive:
        library = archive.extract("lightop/lib/liblightop.so", tmp_path)
    assert "libcudart" not in run("objdump", "-p", library)
    assert not re.search(r"\b_*cuda[A-Z]", run("nm", "--undefined-only", library))
    assert " cudaLaunchKernelExC\n" in run("nm", "--defined-only", library)


def test_a_wheel_with_adapters_needs_no_compiler(source, tmp_path):
    pins = (ROOT / "requirements/torch.txt").read_text() + (ROOT / "requirements/paddle.txt").read_text()
    releases = re.findall(r"^(?:torch|paddlepaddle)==.*", pins, re.MULTILINE)
    wheel = build_wheel(source, LIGHTOP_ADAPTERS=" ".join(releases), LIGHTOP_CUDA_ARCHS="")
    assert f"-cp3{sys.version_info.minor}-" in wheel.name

    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(python, "-m", "pip", "install", "--no-compile", wheel, *releases, *re.findall("^transformers==.*", pins, re.M))
    assert not shutil.which("g++", path=python.parent)
    bare = {"cwd": tmp_path, "PATH": python.parent, "CXX": "", "LIGHTOP_CACHE_DIR": tmp_path / "cache"}
    for framework in ("torch", "paddle"):
        readmes = next(code for code in EXAMPLES if needs(code) == framework)
        run(python, "-c", readmes, **bare)
        assert f"trained with {tmp_path}/env" in run(python, ROOT / "tests/package/main_job.py", framework, **bare)
    assert not (tmp_path / "cache").exists()
