"""The real adapters, outside the checkout, on a machine with no compiler and a read-only copy of the cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightop._builder.adapter import AdapterBuild
from tests.package.file_modes import make_read_only, obey_file_modes

pytestmark = pytest.mark.cpu
MAIN_JOB = Path(__file__).with_name("main_job.py")


@pytest.fixture
def adapter(eager_framework, tmp_path):
    built = AdapterBuild(eager_framework.framework).ensure()
    (tmp_path / "cache" / built.parent.name).mkdir(parents=True)
    return Path(shutil.copy(built, tmp_path / "cache" / built.parent.name))


@pytest.fixture
def deployed(adapter, tmp_path):
    def run(*arguments):
        make_read_only(tmp_path / "cache")
        environment = os.environ | {"LIGHTOP_CACHE_DIR": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
        options = {"cwd": tmp_path, "env": environment, "preexec_fn": obey_file_modes}
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, **options)

    return run


def test_the_main_job_runs(deployed, eager_framework, tmp_path):
    assert "PermissionError" in deployed("-c", "open('cache/file', 'w')").stderr
    result = deployed(shutil.copy(MAIN_JOB, tmp_path), eager_framework.framework)
    assert result.returncode == 0, result.stderr
    assert "trained with " in result.stdout


def test_a_truncated_adapter_gets_one_message(deployed, adapter, eager_framework):
    os.truncate(adapter, adapter.stat().st_size // 2)
    result = deployed("-m", "lightop", "build", eager_framework.framework)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"{adapter} is damaged. lightop needs a C++ compiler")
