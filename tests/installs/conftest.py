"""`make test-install` builds what these tests install, and runs them. A plain `pytest` leaves them out."""

from pathlib import Path

import pytest

BUILD = Path(__file__).parents[2] / "build"


def _built(pattern):
    found = list(BUILD.glob(pattern))
    assert len(found) == 1, f"build/{pattern} must name one file. Run: make test-install"
    return found[0]


@pytest.fixture
def wheel():
    return _built("wheel/lightop-*.whl")


@pytest.fixture
def sdist():
    return _built("sdist/lightop-*.tar.gz")


@pytest.fixture
def cuda_library():
    return _built("sm_90/liblightop.so")
