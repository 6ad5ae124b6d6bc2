"""The adapter cache. A tiny source and recipe stand in for a framework, so that each build takes a moment."""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from lightop import _adapter_build
from lightop._adapter_build import AdapterBuild, BuildError
from lightop._adapter_build.recipes import Recipe


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "a folder with $igns"
    (folder / "csrc").mkdir(parents=True)
    path = folder / "csrc" / "adapter.cpp"
    path.write_text('#include "op_spec.h"\nextern "C" int op_count() { return lightop::kOpCount; }\n')
    find = _adapter_build.package_folder
    monkeypatch.setattr(_adapter_build, "package_folder", lambda name: folder if "tiny" in name else find(name))
    monkeypatch.setitem(_adapter_build.RECIPES, "tiny", lambda root: Recipe("1.0", "", [], [], []))
    monkeypatch.setenv("LIGHTOP_CACHE_DIR", str(folder / "cache"))
    return path


def build(_=None):
    return AdapterBuild("tiny").ensure()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_ranks_compile_once(source, capfd):
    with ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        (path,) = set(pool.map(build, range(8)))
    assert ctypes.CDLL(path).op_count() > 0
    assert capfd.readouterr().err.count("compiling the adapter for tiny 1.0") == 1


def test_the_cache_follows_the_source_and_the_framework(source, monkeypatch):
    paths = {AdapterBuild("tiny").path}
    source.write_text("// changed")
    paths.add(AdapterBuild("tiny").path)
    for version, abi in [("1.1", ""), ("1.0", "another build")]:
        monkeypatch.setitem(_adapter_build.RECIPES, "tiny", lambda root, v=version, a=abi: Recipe(v, a, [], [], []))
        paths.add(AdapterBuild("tiny").path)
    assert len(paths) == 4


def test_a_built_adapter_needs_no_compiler(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(BuildError, match=r"no-such-compiler was not found\. Install g"):
            build()
    path = build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert build() == path


def test_a_failed_build_leaves_a_log_and_no_library(source):
    source.write_text("int broken = ;")
    with pytest.raises(BuildError, match=r"(?s)does not compile against tiny 1\.0.*error.*build\.log"):
        build()
    assert sorted(path.name for path in AdapterBuild("tiny").path.parent.iterdir()) == ["build.log", "lock"]


def test_an_unusable_cache_folder_is_named(source, monkeypatch):
    monkeypatch.setenv("LIGHTOP_CACHE_DIR", str(source))
    with pytest.raises(BuildError, match="Set LIGHTOP_CACHE_DIR"):
        build()
