"""Builds liblightop.so with CMake, into the package. pyproject.toml has the metadata."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
OLDEST_CUDA_ARCH = 80
OLDEST_CUDA = 12
CUTLASS = (ROOT / "requirements/cutlass.txt").read_text().split()


def find_nvcc() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")


def installed_gpu_archs() -> set[int]:
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        return parse_archs(subprocess.run(query, capture_output=True, text=True, check=True).stdout)
    except (OSError, subprocess.CalledProcessError, ValueError):
        return set()


def parse_archs(text: str) -> set[int]:
    """Reads "80,90", "8.0;9.0" or "sm_90"."""
    words = [word.removeprefix("sm_") for word in re.split(r"[\s,;]+", text) if word]
    if not all(re.fullmatch(r"[0-9]+\.?[0-9]", word) for word in words):
        raise ValueError(text)
    return {int(word.replace(".", "")) for word in words}


def archs_offered_by(nvcc: str) -> list[int]:
    def ask(option: str) -> str:
        try:
            return subprocess.run([nvcc, option], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"lightop cannot run {nvcc}: {error}")

    release = re.search(r"release ((\d+)\.\d+)", ask("--version"))
    if release and int(release[2]) < OLDEST_CUDA:
        sys.exit(
            f"lightop needs CUDA {OLDEST_CUDA} or newer, and {nvcc} is of CUDA {release[1]}. "
            "Set CUDACXX to another nvcc, or LIGHTOP_CUDA_ARCHS to nothing for the CPU kernels alone."
        )
    offered = {int(arch) for arch in re.findall(r"sm_(\d+)", ask("--list-gpu-code"))}
    return sorted(arch for arch in offered if arch >= OLDEST_CUDA_ARCH)


def archs_for_installed_gpus() -> list[int]:
    nvcc, cards = find_nvcc(), [arch for arch in installed_gpu_archs() if arch >= OLDEST_CUDA_ARCH]
    if not nvcc or not cards:
        return []
    # A card that is newer than the toolkit runs the PTX of an earlier one.
    offered = archs_offered_by(nvcc)
    return sorted({max(arch for arch in offered if arch <= card) for card in cards})


def hip_archs() -> str:
    """CMake checks the names, and finds hipcc."""
    return ",".join(re.findall(r"[^\s,;]+", os.environ.get("LIGHTOP_HIP_ARCHS", "")))


def cuda_archs() -> list[int]:
    requested = os.environ.get("LIGHTOP_CUDA_ARCHS", "" if hip_archs() else None)
    if requested is None:
        return archs_for_installed_gpus()
    try:
        archs = sorted(parse_archs(requested))
    except ValueError:
        sys.exit(f"LIGHTOP_CUDA_ARCHS must list architectures, such as 80,90; got {requested!r}")
    if not archs:
        return []
    if archs[0] < OLDEST_CUDA_ARCH:
        sys.exit(f"LIGHTOP_CUDA_ARCHS must name sm_{OLDEST_CUDA_ARCH} or newer; got {requested!r}")
    if not (nvcc := find_nvcc()):
        sys.exit("LIGHTOP_CUDA_ARCHS is set, but nvcc was not found. Put it on the PATH, or set CUDA_HOME.")
    offered = archs_offered_by(nvcc)
    if unknown := [arch for arch in archs if arch not in offered]:
        sys.exit(
            f"LIGHTOP_CUDA_ARCHS names sm_{unknown[0]}, which {nvcc} cannot compile for. "
            f"It offers {','.join(map(str, offered))}, and later cards run the newest one's PTX."
        )
    return archs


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


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages("python"),
    package_dir={"": "python"},
    package_data={"": ["py.typed", "*.pyi", "*.h", "csrc/*.h", "csrc/*.cpp"]},
    include_package_data=False,
    setup_requires=CUTLASS if cuda_archs() and not find_spec("cutlass_library") else [],
    ext_modules=[Extension("lightop.lib.liblightop", sources=[])],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
