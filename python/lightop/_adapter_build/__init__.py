"""Compiles an adapter against the installed framework, once, into a cache."""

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
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import ModuleType

from .. import _core
from .._codegen.adapter import op_table
from .._version import __version__
from .recipes import RECIPES, Recipe

FRAMEWORKS = tuple(RECIPES)
_COMMON_FLAGS = ("-O2", "-fPIC", "-DNDEBUG")


class BuildError(ImportError):
    pass


def cache_folder() -> Path:
    if chosen := os.environ.get("LIGHTOP_CACHE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lightop"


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
        self.include_folders = [package_folder("lightop._csrc"), _core.LIBRARY_FOLDER]
        self.generated = {"generated/op_table.h": op_table(), **self.recipe.generated}
        self.path = cache_folder() / f"{framework}-{self.recipe.version}-{self._key()}" / f"lightop_{framework}.so"

    def _key(self) -> str:
        """Covers all that the binary depends on. It reaches the core through the C ABI alone."""
        recipe = self.recipe
        digest = hashlib.sha256()
        digest.update(repr((__version__, sysconfig.get_config_var("SOABI"), recipe.abi, self.generated)).encode())
        digest.update(repr((_COMMON_FLAGS, recipe.flags, [path.name for path in recipe.libraries])).encode())
        for folder in (self.source_folder, *self.include_folders):
            for source in sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cpp")):
                digest.update(source.read_bytes())
        return digest.hexdigest()[:16]

    def ensure(self, force: bool = False) -> Path:
        """Returns the library's path. Of many processes that call this at once, one compiles."""
        _core.library()  # the adapter finds the core by its soname, once that is loaded
        if self.path.exists() and not force:
            return self.path
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with (self.path.parent / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if force or not self.path.exists():
                    self._build()
        except OSError as error:
            raise BuildError(
                f"lightop cannot build its {self.framework} adapter in {self.path.parent}: {error}. "
                "Set LIGHTOP_CACHE_DIR to a folder that you can write to."
            ) from error
        return self.path

    def import_module(self) -> ModuleType:
        """For the adapters that are also Python extension modules."""
        loader = ExtensionFileLoader(self.path.stem, str(self.ensure()))
        return loader.create_module(ModuleSpec(loader.name, loader, origin=loader.path))

    def _build(self) -> None:
        ninja = find_ninja()
        print(
            f"lightop: compiling the adapter for {self.framework} {self.recipe.version}. "
            "This happens once and takes about a minute.",
            file=sys.stderr,
            flush=True,
        )
        started = time.monotonic()
        # Only a finished library gets the final name, so a killed build leaves nothing that could be loaded.
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            folder = Path(scratch)
            self.write_project(folder)
            result = subprocess.run([ninja], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
            if result.returncode != 0:
                log = self.path.parent / "build.log"
                log.write_bytes(result.stdout)
                errors = [line for line in result.stdout.decode(errors="replace").splitlines() if "error" in line]
                raise BuildError(
                    f"lightop's adapter does not compile against {self.framework} {self.recipe.version}:\n"
                    + "".join(f"  {line[:300]}\n" for line in errors[:5])
                    + f"The whole output is in {log}. `lightop info` lists the supported versions."
                )
            os.replace(folder / "adapter.so", self.path)
        print(f"lightop: done in {time.monotonic() - started:.0f} s.", file=sys.stderr, flush=True)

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
        libraries = [_core.LIBRARY_PATH, *self.recipe.libraries]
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
    command = shlex.split(os.environ.get("CXX") or "c++")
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
