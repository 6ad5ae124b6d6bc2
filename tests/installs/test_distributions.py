"""What the sdist and the wheel hold, and the one wheel on each Python."""

import email
import os
import platform
import subprocess
import tarfile
import zipfile

import pytest

import lightop
from tests import ROOT

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def lacking(held, *folders):
    """Goes by contents, since a file that the checkout reaches through a link has another name in an archive."""
    tracked = subprocess.check_output(["git", "ls-files", *folders], cwd=ROOT, text=True).splitlines()
    assert tracked
    return [name for name in tracked if (ROOT / name).is_file() and (ROOT / name).read_bytes() not in held]


def test_the_sdist_has_every_source(sdist):
    """The wheel is built from it, but that reads no GPU source."""
    with tarfile.open(sdist) as archive:
        held = {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}
    folders = [
        "common_kernels",
        "adapters",
        "python",
        "requirements/cutlass.txt",
        "requirements/nvcc.txt",
        "examples",
        "docs",
    ]
    assert lacking(set(held.values()), *folders) == []
    assert [name for name in held if name.endswith((".so", ".pyc"))] == []


def test_the_wheel_names_no_python_and_no_framework(wheel):
    assert wheel.name == f"lightop-{lightop.__version__}-py3-none-linux_{platform.machine()}.whl"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = email.message_from_bytes(archive.read(f"lightop-{lightop.__version__}.dist-info/METADATA"))
    assert [name for name in names if name.endswith(".so")] == ["lightop/lib/liblightop.so"]
    assert {"lightop/lib/lightop.h", "lightop/py.typed"} <= set(names)
    assert {"torch", "paddle", "oneflow"} <= set(metadata.get_all("Provides-Extra"))
    required = [each for each in metadata.get_all("Requires-Dist") if "extra ==" not in each]
    assert [each for each in required if each.startswith(("torch", "paddle", "oneflow"))] == []


def test_the_wheel_has_the_whole_package(wheel):
    """The other tests run on the checkout."""
    with zipfile.ZipFile(wheel) as archive:
        assert lacking(set(map(archive.read, archive.namelist())), "python", "adapters") == []


@pytest.mark.parametrize(
    "version", ["3.10", *(pytest.param(v, marks=pytest.mark.full) for v in ("3.11", "3.12", "3.13"))]
)
def test_the_wheel_serves(version, wheel, tmp_path):
    def run(*command):
        environment = ENVIRONMENT | {"LIGHTOP_CACHE_DIR": str(tmp_path / "cache")}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    run(ROOT / "scripts/make-python-env", version, "env")
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/lightop"
    run(python, "-m", "pip", "install", "-q", "--no-compile", wheel)
    (package,) = tmp_path.glob(f"env/lib/python{version}/site-packages/lightop")
    run(python, "-W", "error", "-m", "compileall", "-q", package)
    assert run(command, "--version") == f"lightop {lightop.__version__}\n"
    assert "bij" in run(command, "explain", "bik,bkj->bij", "2x8x4", "2x4x3")
    # The tuner runs each of a convolution's kernels, and compares their results.
    log = run(command, "tune", "-v", "--device", "cpu", "--input", "1x8x8x16", "--weight", "16x1x3x3")
    assert "chose " in log
    assert "rejected" not in log
