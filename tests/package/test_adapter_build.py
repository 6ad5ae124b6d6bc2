"""The adapter cache. A tiny source and recipe stand in for a framework, so that each build takes a moment."""

import ctypes
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import pytest

from lightop._builder import adapter
from lightop._builder.adapter import AdapterBuild, BuildError
from lightop._builder.adapter.recipes import Recipe
from tests.package.file_modes import make_read_only, obey_file_modes


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "a folder with $igns"
    (folder / "csrc").mkdir(parents=True)
    path = folder / "csrc" / "adapter.cpp"
    path.write_text('#include "op_spec.h"\nextern "C" int op_count() { return lightop::kOpCount; }\n')
    find = adapter.package_folder
    monkeypatch.setattr(adapter, "package_folder", lambda name: folder if "tiny" in name else find(name))
    monkeypatch.setitem(adapter.RECIPES, "tiny", lambda root: Recipe("1.0", "", [], [], []))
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
        monkeypatch.setitem(adapter.RECIPES, "tiny", lambda root, v=version, a=abi: Recipe(v, a, [], [], []))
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


def test_a_wheels_adapter_is_used_only_while_it_matches_and_is_whole(source, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "SHIPPED_FOLDER", tmp_path / "shipped")
    shipped = AdapterBuild("tiny").ship()
    monkeypatch.setenv("LIGHTOP_CACHE_DIR", str(tmp_path / "empty"))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        assert AdapterBuild("tiny").load(ctypes.CDLL)._name == str(shipped)
        assert not (tmp_path / "empty").exists()
        os.truncate(shipped, 999)
        with pytest.raises(BuildError, match=r"shipped/.* is damaged\. lightop needs a C"):
            build()
        patch.setitem(adapter.RECIPES, "tiny", lambda root: Recipe("1.1", "", [], [], []))
        with pytest.raises(BuildError, match=r"The wheel's adapter is for tiny 1\.0, not 1\.1\. lightop needs a C"):
            build()
    assert build().is_relative_to(tmp_path / "empty")


def test_a_forced_build_comes_before_the_wheels_adapter(source, tmp_path, monkeypatch):
    monkeypatch.setattr(adapter, "SHIPPED_FOLDER", tmp_path / "shipped")
    shipped = AdapterBuild("tiny").ship()
    monkeypatch.setenv("LIGHTOP_CACHE_DIR", str(tmp_path / "empty"))
    assert AdapterBuild("tiny").ensure(force=True) == build() != shipped


def test_a_failed_build_leaves_a_log_and_no_library(source):
    source.write_text("int broken = ;")
    with pytest.raises(BuildError, match=r"(?s)does not compile against tiny 1\.0.*error.*build\.log"):
        build()
    assert sorted(path.name for path in AdapterBuild("tiny").path.parent.iterdir()) == ["build.log", "lock"]


def test_an_unusable_cache_folder_is_named(source, monkeypatch):
    monkeypatch.setenv("LIGHTOP_CACHE_DIR", str(source))
    with pytest.raises(BuildError, match="Set LIGHTOP_CACHE_DIR"):
        build()


DAMAGE = {
    "truncated": lambda good: good[: len(good) // 2],
    "empty": lambda good: b"",
    "garbage": lambda good: bytes(range(256)) * 16,
    "one bit": lambda good: good[:999] + bytes([good[999] ^ 1]) + good[1000:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_library_is_built_again(damage, source, capfd):
    path = build()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert AdapterBuild("tiny").load(ctypes.CDLL).op_count() > 0
    assert f"{path} is damaged" in capfd.readouterr().err


def test_an_upgraded_framework_is_named_and_built_for(source, monkeypatch):
    old = build()
    monkeypatch.setitem(adapter.RECIPES, "tiny", lambda root: Recipe("1.1-rc1", "", [], [], []))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        with pytest.raises(BuildError, match=r"adapter is for tiny 1\.0, not 1\.1-rc1\. lightop needs a C\+\+ comp"):
            build()
    assert build() != old
    assert AdapterBuild("tiny").load(ctypes.CDLL).op_count() > 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_read_only_cache_serves_what_it_has_and_names_what_it_lacks(source):
    path = build()
    make_read_only(source.parents[1] / "cache")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), obey_file_modes) as pool:
        assert pool.submit(build).result() == path
        source.write_text("// another release")
        with pytest.raises(BuildError, match=r"for another build of lightop.*Permission denied.*Set LIGHTOP_CACHE_DIR"):
            pool.submit(build).result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_build_is_cleared_away(source, tmp_path):
    killer = tmp_path / "compiler"
    killer.write_text('#!/bin/sh\necho half > adapter.so\nkill -KILL "$BUILDER"\nexit 1\n')
    killer.chmod(0o755)

    def doomed_build():
        os.environ |= {"CXX": str(killer), "BUILDER": str(os.getpid())}
        build()

    builder = multiprocessing.get_context("fork").Process(target=doomed_build)
    builder.start()
    builder.join()
    folder = AdapterBuild("tiny").path.parent
    assert builder.exitcode == -signal.SIGKILL
    assert list(folder.glob("*/adapter.so"))
    assert AdapterBuild("tiny").load(ctypes.CDLL).op_count() > 0
    assert sorted(path.name for path in folder.iterdir()) == ["lightop_tiny.so", "lock"]


def test_a_library_that_the_loader_refuses_gets_advice(source):
    source.write_text("extern int from_elsewhere; int read_it() { return from_elsewhere; }")
    with pytest.raises(BuildError, match=r"undefined symbol: from_elsewhere.*lightop build --force tiny"):
        AdapterBuild("tiny").load(ctypes.CDLL)


def test_missing_python_headers_get_advice(source):
    source.write_text('#include "absent/Python.h"')
    with pytest.raises(BuildError, match="Install Python's headers"):
        build()
