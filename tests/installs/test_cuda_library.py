"""The library that `make cuda` builds: installed for C programs, and without a driver that it can use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lightop

EXAMPLES = Path(__file__).parents[2] / "examples"
EXAMPLE_OUTPUT = ["-1.2247", "0.0000", "1.2247"]
CUDA_CALL = """
import ctypes
from lightop._core import abi
from lightop._ops import OPS

x = abi.TensorType((2, 64), "float32").view()
x.strides[:2] = 64, 1
outputs = abi.infer(OPS["layernorm"], [abi.TensorType((2, 64), "float32")], {})
memory = (ctypes.c_float * 128)()
x.data = outputs[0].data = ctypes.addressof(memory)
call = abi.make_call(OPS["layernorm"], [x], outputs, {})
abi.check(abi.library().lightop_run(ctypes.byref(call), ctypes.byref(abi.CContext(device=1))))
"""


def output_of(*command, **environment):
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.fixture
def prefix(cuda_library, tmp_path):
    output_of("cmake", "--install", cuda_library.parent, "--prefix", tmp_path / "installed")
    return (tmp_path / "installed").rename(tmp_path / "moved")


def test_cmake_finds_the_installed_library(prefix, tmp_path):
    output_of("cmake", "-S", EXAMPLES, "-B", tmp_path / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build/layernorm").split() == EXAMPLE_OUTPUT


def test_pkg_config_finds_the_installed_library(prefix, tmp_path):
    (folder,) = prefix.glob("**/pkgconfig")
    flags = output_of("pkg-config", "--cflags", "--libs", "lightop", PKG_CONFIG_PATH=str(folder)).split()
    output_of("cc", EXAMPLES / "layernorm.c", *flags, "-o", tmp_path / "layernorm")
    assert output_of(tmp_path / "layernorm", LD_LIBRARY_PATH=str(folder.parent)).split() == EXAMPLE_OUTPUT


def test_it_needs_the_systems_libraries_alone_and_exports_its_own_names_alone(cuda_library):
    lines = output_of("objdump", "-p", cuda_library).splitlines()
    needed = {line.split()[1].partition(".")[0] for line in lines if line.split()[:1] == ["NEEDED"]}
    system = {"libstdc++", "libgcc_s", "libc", "libm", "libdl", "librt", "libpthread"}
    assert {name for name in needed - system if not name.startswith("ld-linux")} == set()
    exported = [line.split()[-1] for line in output_of("nm", "-D", "--defined-only", cuda_library).splitlines()]
    assert "lightop_run" in exported
    assert [name for name in exported if not name.startswith("lightop_")] == []


@pytest.fixture
def with_driver(cuda_library, tmp_path):
    """Runs Python with the CUDA library in the package, and a mock in the driver's place."""
    shutil.copytree(Path(lightop.__file__).parent, tmp_path / "lightop")
    shutil.copy(cuda_library, tmp_path / "lightop/lib")

    def run(source, *arguments):
        (tmp_path / "driver.c").write_text(source)
        output_of("cc", "-shared", "-fPIC", tmp_path / "driver.c", "-o", tmp_path / "libcuda.so.1")
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run


OLD_DRIVER = "int cuDriverGetVersion(int* version) { *version = 11080; return 0; }"
TOO_OLD = "the NVIDIA driver is too old: it supports CUDA 11.8, and lightop was built with CUDA 1"


def test_info_reports_an_old_driver(with_driver):
    result = with_driver(OLD_DRIVER, "-m", "lightop", "info")
    lines = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert result.returncode == 1
    assert lines["CUDA"].startswith("PROBLEM: built for sm_")
    assert TOO_OLD in lines["CUDA"]


@pytest.mark.parametrize(("source", "message"), [(OLD_DRIVER, TOO_OLD), ("int nothing;", "no NVIDIA driver was found")])
def test_a_call_says_what_is_wrong_with_the_driver(source, message, with_driver):
    result = with_driver(source, "-c", CUDA_CALL)
    assert result.stderr.splitlines()[-1].startswith(f"RuntimeError: lightop.layernorm: {message}")
