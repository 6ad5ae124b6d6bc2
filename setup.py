"""Builds liblightop.so with CMake, into the package. pyproject.toml has the metadata."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST_CUDA_ARCH = 80
OLDEST_CUDA = 12
CUTLASS = (ROOT / "requirements/cutlass.txt").read_text().split()
# NVIDIA packages nvcc itself only from CUDA 13 on. This release's programs run on every CUDA 13 driver.
PACKAGED_NVCC, PACKAGED_CUDA = (ROOT / "requirements/nvcc.txt").read_text().split(), 13
OR_CPU_ALONE = "For the CPU kernels alone, set LIGHTOP_CUDA_ARCHS to nothing."
# By distribution. OneFlow's adapter is tied to the folder that OneFlow lies in, so no wheel can hold it.
FRAMEWORKS = {"torch": "torch", "paddlepaddle": "paddle", "paddlepaddle-gpu": "paddle"}


def nvidia_smi(*options: str) -> subprocess.CompletedProcess[str]:
    command = ["nvidia-smi", *options]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def installed_gpu_archs() -> set[int]:
    if not shutil.which("nvidia-smi"):
        return set()
    answer = nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    archs = re.findall(r"^(\d+)\.(\d)\s*$", answer.stdout, re.MULTILINE)
    if not archs:
        sys.exit(
            f"lightop cannot tell which cards to build for, since nvidia-smi says: {answer.stdout.strip()}\n"
            f"Mend the driver, or name the cards, as in LIGHTOP_CUDA_ARCHS=80,90. {OR_CPU_ALONE}"
        )
    return {int(major + minor) for major, minor in archs}


def cuda_of_driver() -> int | None:
    """The newest major version that it runs, if there is a driver."""
    found = shutil.which("nvidia-smi") and re.search(r"CUDA (?:\w+ )?Version: *(\d+)", nvidia_smi().stdout)
    return int(found[1]) if found else None


def require_driver_for(cuda: int, problem: str) -> None:
    if (supported := cuda_of_driver() or cuda) >= cuda:
        return
    cure = "Update the driver."
    if supported >= OLDEST_CUDA:
        cure = (
            f"Update the driver, or install nvcc {supported} and set CUDACXX to its path. "
            f"NVIDIA's toolkit has it, and so does: conda install -c conda-forge cuda-nvcc={supported}"
        )
    sys.exit(f"This NVIDIA driver supports only CUDA {supported}, and {problem}.\n{cure}\n{OR_CPU_ALONE}")


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    system = os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")
    packaged = (file for package in metadata.distributions(name="nvidia-cuda-nvcc") for file in package.files or ())
    return system or next((str(file.locate()) for file in packaged if file.name == "nvcc"), None)


def parse_archs(text: str) -> set[int]:
    """Reads "80,90", "8.0;9.0" or "sm_90"."""
    words = [word.removeprefix("sm_") for word in re.split(r"[\s,;]+", text) if word]
    if not all(re.fullmatch(r"[0-9]+\.?[0-9]", word) for word in words):
        raise ValueError(text)
    return {int(word.replace(".", "")) for word in words}


def describe(nvcc: str) -> tuple[int, list[int]]:
    """Its major version, and the architectures that it offers."""

    def ask(option: str) -> str:
        try:
            return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"lightop cannot run {nvcc}: {error}")

    release = re.search(r"release ((\d+)\.\d+)", ask("--version"))
    if not release or int(release[2]) < OLDEST_CUDA:
        sys.exit(
            f"lightop needs CUDA {OLDEST_CUDA} or newer, and {nvcc} is of CUDA {release[1] if release else 'unknown'}. "
            f"Set CUDACXX to another nvcc. {OR_CPU_ALONE}"
        )
    offered = {int(arch) for arch in re.findall(r"sm_(\d+)", ask("--list-gpu-code"))}
    return int(release[2]), sorted(arch for arch in offered if arch >= OLDEST_CUDA_ARCH)


def hip_archs() -> str:
    """CMake checks the names, and finds hipcc."""
    return ",".join(re.findall(r"[^\s,;]+", os.environ.get("LIGHTOP_HIP_ARCHS", "")))


def wanted_archs() -> list[int]:
    """Those that are named, or else those of this machine's cards. Needs no nvcc."""
    requested = os.environ.get("LIGHTOP_CUDA_ARCHS", "" if hip_archs() else None)
    if requested is None:
        return sorted(arch for arch in installed_gpu_archs() if arch >= OLDEST_CUDA_ARCH)
    try:
        archs = sorted(parse_archs(requested))
    except ValueError:
        sys.exit(f"LIGHTOP_CUDA_ARCHS must list architectures, such as 80,90; got {requested!r}")
    if archs and archs[0] < OLDEST_CUDA_ARCH:
        sys.exit(f"LIGHTOP_CUDA_ARCHS must name sm_{OLDEST_CUDA_ARCH} or newer; got {requested!r}")
    return archs


def cuda_requirements() -> list[str]:
    """What pip must add to the build's environment."""
    if not wanted_archs():
        return []
    cutlass = [] if find_spec("cutlass_library") else CUTLASS
    if find_nvcc():
        return cutlass
    require_driver_for(PACKAGED_CUDA, f"no nvcc was found. lightop can fetch only CUDA {PACKAGED_CUDA}'s")
    return cutlass + PACKAGED_NVCC


def cuda_archs() -> list[int]:
    if not (archs := wanted_archs()):
        return []
    if not (nvcc := find_nvcc()):
        sys.exit("lightop found no nvcc. Without build isolation, first run: pip install -r requirements/nvcc.txt")
    cuda, offered = describe(nvcc)
    if "LIGHTOP_CUDA_ARCHS" not in os.environ:
        require_driver_for(cuda, f"{nvcc} is of CUDA {cuda}")
        # A card that is newer than the toolkit runs the PTX of an earlier one.
        return sorted({max(arch for arch in offered if arch <= card) for card in archs})
    if unknown := [arch for arch in archs if arch not in offered]:
        sys.exit(
            f"LIGHTOP_CUDA_ARCHS names sm_{unknown[0]}, which {nvcc} cannot compile for. "
            f"It offers {','.join(map(str, offered))}, and later cards run the newest one's PTX."
        )
    return archs


def adapter_releases() -> list[tuple[str, str]]:
    """Each requirement in LIGHTOP_ADAPTERS, with its framework."""
    requested = os.environ.get("LIGHTOP_ADAPTERS", "")
    releases = re.findall(r"[^\s,;]+", re.sub(r"\s*==\s*", "==", requested.lower()))
    if not all(re.fullmatch(rf"({'|'.join(FRAMEWORKS)})==\d[\w.+]*", release) for release in releases):
        sys.exit(
            f"LIGHTOP_ADAPTERS must list exact releases of {', '.join(FRAMEWORKS)}, "
            f"such as 'torch==2.13.0 paddlepaddle==3.3.1'; got {requested!r}"
        )
    return [(release, FRAMEWORKS[release.partition("==")[0]]) for release in releases]


def require_compiler() -> None:
    compilers = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        sys.exit(f"lightop needs a C++ compiler, and {compilers[0]} was not found. Install g++, or set CXX.")


class BuildKernels(build_ext):
    """The one "extension" is a plain C library, so it is built by CMake and has no Python tag."""

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"

    def run(self) -> None:
        # `build_ext --inplace` is run again and again with the same tools, so it builds only what has changed.
        self.is_incremental = self.inplace and not self.editable_mode
        # Several environments can share a checkout, and with it the library that `make kernels` built there.
        if not (self.editable_mode and os.environ.get("LIGHTOP_SKIP_KERNELS")):
            super().run()

    def build_extension(self, extension: Extension) -> None:
        require_compiler()
        archs = ",".join(map(str, cuda_archs()))
        print(f"lightop: building the CPU kernels, and CUDA kernels for {archs or 'no GPU'}")
        folder = Path(self.build_temp).resolve()
        configure = ["cmake", "-S", str(ROOT / "common_kernels"), "-B", str(folder), "-G", "Ninja"]
        # The tools of an isolated build move each time, so the last build's cache cannot be trusted.
        configure += [] if self.is_incremental else ["--fresh"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", f"-DLIGHTOP_CUDA_ARCHS={archs}"]
        configure.append(f"-DLIGHTOP_HIP_ARCHS={hip_archs()}")
        if hip_archs():
            print(f"lightop: building HIP kernels for {hip_archs()}")
        if archs:
            configure.append(f"-DCMAKE_CUDA_COMPILER={find_nvcc()}")
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
        self.install_into(Path(self.get_ext_fullpath(extension.name)).parent, folder)

    def copy_extensions_to_source(self) -> None:
        self.install_into(ROOT / "python/lightop/lib", Path(self.build_temp))

    def install_into(self, target: Path, build_folder: Path) -> None:
        target.mkdir(parents=True, exist_ok=True)
        for path in (build_folder / "liblightop.so", ROOT / "common_kernels/include/lightop.h"):
            (target / path.name).unlink(missing_ok=True)  # a running process may have the old one mapped
            shutil.copy(path, target)


class BuildWheel(bdist_wheel):
    """The kernels serve any Python, but an adapter only the one that it was built with."""

    releases: Sequence[tuple[str, str]] = ()  # an editable install writes its wheel file without `run`

    def get_tag(self) -> tuple[str, str, str]:
        python, abi, platform = super().get_tag()
        return (python, abi, platform) if adapter_releases() else ("py3", "none", platform)

    def run(self) -> None:
        self.releases = adapter_releases()  # refuses a bad list before the long build
        super().run()

    def write_wheelfile(self, *arguments: str) -> None:
        """By now the package is laid out in `bdist_dir`, and it is packed next."""
        for release, framework in self.releases:
            self.add_adapter(release, framework)
        super().write_wheelfile(*arguments)

    def add_adapter(self, release: str, framework: str) -> None:
        # pip's isolation comes through PYTHONPATH, and would hide the new environment's packages.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        with tempfile.TemporaryDirectory() as folder:
            venv.create(folder, symlinks=True, with_pip=True)
            install = ["pip", "install", "--no-compile", release, *self.distribution.install_requires]
            for command in (install, ["lightop._builder.adapter", "ship", framework]):
                python = [f"{folder}/bin/python", "-B", "-m"]
                if subprocess.run([*python, *command], cwd=self.bdist_dir, env=environment, check=False).returncode:
                    sys.exit(f"lightop could not build its adapter for {release}, for the reason above.")


setup(
    packages=find_packages("python"),
    package_dir={"": "python"},
    package_data={"": ["py.typed", "*.pyi", "*.h", "csrc/*.h", "csrc/*.cpp"]},
    include_package_data=False,
    setup_requires=cuda_requirements(),
    ext_modules=[Extension("lightop.lib.liblightop", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": BuildWheel},
)
