"""Compiles an adapter against the installed framework, once, into a cache, unless the wheel came with it."""

import fcntl
import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from lightop._builder.codegen.adapter import op_table
from lightop._core import abi
from lightop._version import __version__

from . import seal
from .recipes import RECIPES, Recipe

FRAMEWORKS = tuple(RECIPES)
READY = "the adapter is ready"
SHIPPED_FOLDER = abi.LIBRARY_FOLDER / "adapters"
_COMMON_FLAGS = ("-O2", "-fPIC", "-DNDEBUG")
_SCRATCH_PREFIX = "scratch-"
_Loaded = TypeVar("_Loaded")


class BuildError(ImportError):
    pass


def cache_folder() -> Path:
    if chosen := os.environ.get("LIGHTOP_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightop"
    except RuntimeError as error:
        raise BuildError("this user has no home folder for lightop's cache. Set LIGHTOP_CACHE_DIR.") from error


def package_folder(name: str) -> Path:
    """Finds a package without importing it."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise BuildError(f"{name} is not installed")
    return Path(spec.origin).parent


class AdapterBuild:
    def __init__(self, framework: str) -> None:
        self.framework = framework
        self.recipe: Recipe = RECIPES[framework](package_folder(framework))
        self.source_folder = package_folder(f"lightop.{framework}") / "csrc"
        self.include_folders = [Path(__file__).with_name("csrc"), abi.LIBRARY_FOLDER]
        self.generated = {"generated/op_table.h": op_table(), **self.recipe.generated}
        name = Path(f"{framework}-{self.recipe.version}-{self._key()}", f"lightop_{framework}.so")
        self.path, self.shipped_path = cache_folder() / name, SHIPPED_FOLDER / name

    def _key(self) -> str:
        """Covers all that the binary depends on. It reaches the core through the C ABI alone."""
        recipe, libraries = self.recipe, [path.name for path in self.recipe.libraries]
        digest = hashlib.sha256()
        digest.update(repr((__version__, sysconfig.get_config_var("SOABI"), recipe.abi, self.generated)).encode())
        digest.update(repr((_COMMON_FLAGS, recipe.flags, libraries, seal.SCHEME)).encode())
        for folder in (self.source_folder, *self.include_folders):
            for source in sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cpp")):
                digest.update(source.read_bytes())
        return digest.hexdigest()[:16]

    def ready_path(self) -> Path | None:
        """The cache comes first, so that `lightop build --force` can replace a wheel's adapter that does not load."""
        return next(filter(seal.is_intact, (self.path, self.shipped_path)), None)

    def damaged_path(self) -> Path | None:
        readable = (path for path in (self.path, self.shipped_path) if os.access(path, os.R_OK))
        return next((path for path in readable if not seal.is_intact(path)), None)

    def ensure(self, force: bool = False) -> Path:
        """Returns the path of a whole library. Of many processes that call this at once, one compiles."""
        abi.library()  # the adapter finds the core by its soname, once that is loaded
        if not force and (ready := self.ready_path()):
            return ready
        reason = self._reason_to_build()
        try:
            find_compiler()
        except BuildError as error:
            raise BuildError(f"{reason}{error}") from None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with (self.path.parent / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if force or not self.ready_path():
                    self._build(reason)
        except OSError as error:
            raise BuildError(
                f"{reason}lightop cannot build its {self.framework} adapter in {self.path.parent}: {error}. "
                "Set LIGHTOP_CACHE_DIR to a folder that you can write to."
            ) from None
        return self.path

    def ship(self) -> Path:
        """Puts the adapter into the package, while a wheel is being made of that."""
        ready = self.ensure()
        self.shipped_path.parent.mkdir(parents=True, exist_ok=True)
        self.shipped_path.write_bytes(ready.read_bytes())
        return self.shipped_path

    def load(self, loader: Callable[[str], _Loaded]) -> _Loaded:
        path = self.ensure()
        try:
            return loader(str(path))
        except (ImportError, OSError, RuntimeError, ValueError) as error:
            raise BuildError(
                f"lightop cannot load its {self.framework} adapter: {' '.join(str(error).split())}. If it was built on "
                f"another system, run `lightop build --force {self.framework}`. If programs may not run from "
                f"{cache_folder()}, set LIGHTOP_CACHE_DIR to another folder."
            ) from error

    def import_module(self) -> ModuleType:
        """For the adapters that are also Python extension modules."""

        def create(path: str) -> ModuleType:
            loader = ExtensionFileLoader(self.path.stem, path)
            return loader.create_module(ModuleSpec(loader.name, loader, origin=path))

        return self.load(create)

    def _reason_to_build(self) -> str:
        """A sentence for those who thought that it was built already."""
        if damaged := self.damaged_path():
            return f"{damaged} is damaged. "
        if self.ready_path():
            return ""
        for folder, which in ((SHIPPED_FOLDER, "The wheel's adapter"), (cache_folder(), "The cached adapter")):
            try:
                others = [path.parent.name for path in folder.glob(f"*-*/{self.path.name}")]
            except OSError:
                continue
            versions = sorted({name.partition("-")[2].rpartition("-")[0] for name in others})
            if self.recipe.version in versions:
                return f"{which} is for another build of lightop, Python or {self.framework}. "
            if versions:
                return f"{which} is for {self.framework} {' or '.join(versions)}, not {self.recipe.version}. "
        return ""

    def _build(self, reason: str) -> None:
        ninja = find_ninja()
        print(
            f"lightop: compiling the adapter for {self.framework} {self.recipe.version}. "
            f"{reason}This happens once and takes about a minute.",
            file=sys.stderr,
            flush=True,
        )
        started = time.monotonic()
        # We hold the lock, so these are of builds that were killed.
        for abandoned in self.path.parent.glob(f"{_SCRATCH_PREFIX}*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # Only a finished library gets the final name, so a killed build leaves nothing that could be loaded.
        with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=self.path.parent) as scratch:
            folder = Path(scratch)
            self.write_project(folder)
            result = subprocess.run([ninja], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
            if result.returncode != 0:
                raise self._compile_error(result.stdout)
            seal.seal(folder / "adapter.so")
            os.replace(folder / "adapter.so", self.path)
        print(f"lightop: done in {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)

    def _compile_error(self, output: bytes) -> BuildError:
        log = self.path.parent / "build.log"
        log.write_bytes(output)
        errors = [line for line in output.decode(errors="replace").splitlines() if "error" in line]
        advice = "`lightop info` lists the supported versions."
        if any("Python.h" in line for line in errors):
            advice = "Install Python's headers, such as Debian's python3-dev."
        return BuildError(
            f"lightop's adapter does not compile against {self.framework} {self.recipe.version}:\n"
            + "".join(f"  {line[:300]}\n" for line in errors[:5])
            + f"The whole output is in {log}. {advice}"
        )

    def write_project(self, folder: Path) -> None:
        """Lays out a ninja project that builds adapter.so in `folder`."""
        for name, text in self.generated.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        for name, target in self.recipe.links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)

        def command(*words: object) -> str:
            return shlex.join(map(str, words)).replace("$", "$$")

        compiler = find_compiler()
        includes = [f"-I{path}" for path in (".", *self.include_folders)]
        includes += [f"-isystem{path}" for path in self.recipe.include_folders]
        libraries = [abi.LIBRARY_PATH, *self.recipe.libraries]
        link_flags = [flag for path in libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]
        # The framework's headers are most of the work, so all sources go into one translation unit.
        sources = sorted(self.source_folder.glob("*.cpp"))
        (folder / "adapter.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
        compile_line = command(*compiler, *_COMMON_FLAGS, *self.recipe.flags, *includes, "-c", "adapter.cpp")
        link_line = command(*compiler, "-shared", "adapter.o", "-o", "adapter.so", *link_flags, *self.recipe.link_flags)
        (folder / "build.ninja").write_text(
            f"rule compile\n  command = {compile_line}\nrule link\n  command = {link_line}\n"
            "build adapter.o: compile adapter.cpp\nbuild adapter.so: link adapter.o\n"
        )


def find_compiler() -> list[str]:
    try:
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"lightop cannot read CXX as a command: {error}") from None
    if not shutil.which(command[0]):
        raise BuildError(
            f"lightop needs a C++ compiler to build its adapters, and {command[0]} was not found. "
            "Install g++, or set CXX."
        )
    return command


def find_ninja() -> str:
    # An environment that is used without being activated is not on the PATH.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if not ninja:
        raise BuildError("lightop needs ninja to build its adapters. Run: pip install ninja")
    return ninja
