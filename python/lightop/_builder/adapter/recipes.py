"""What it takes to compile against each framework's installed wheel."""

import sysconfig
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Recipe:
    version: str
    abi: str  # whatever else tells two builds of that version apart
    flags: Sequence[str]
    include_folders: Sequence[Path | str]
    # The framework is imported first, so the loader matches these by soname and they need no rpath.
    libraries: Sequence[Path]
    link_flags: Sequence[str] = ()
    # Files and symbolic links to make in the build folder.
    generated: Mapping[str, str] = field(default_factory=dict)
    links: Mapping[str, Path] = field(default_factory=dict)


def torch_recipe(root: Path) -> Recipe:
    import torch

    return Recipe(
        version=str(torch.__version__),
        abi=str(torch.version.git_version),
        flags=[
            "-std=c++20",
            "-fvisibility=hidden",
            "-fopenmp",  # at::parallel_for is inline
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        ],
        include_folders=[root / "include", root / "include/torch/csrc/api/include", sysconfig.get_path("include")],
        libraries=[root / "lib" / name for name in ("libtorch_python.so", "libtorch_cpu.so", "libc10.so")],
        link_flags=["-fopenmp", "-ldl"],
    )


def paddle_recipe(root: Path) -> Recipe:
    import paddle

    # Wheels built with MKL run on Intel's OpenMP, which also answers to GCC's calls.
    intel_openmp = list((root / "libs").glob("libiomp5.so"))
    return Recipe(
        version=paddle.__version__,
        abi=f"{paddle.version.commit} {paddle.version.cuda()}",
        flags=["-std=c++17", "-fvisibility=hidden", "-fopenmp", "-D_GLIBCXX_USE_CXX11_ABI=1", "-DPADDLE_NO_PYTHON"],
        include_folders=[root / "include"],
        libraries=[
            root / "base/libpaddle.so",
            *sorted(root.glob("libs/libphi*.so")),
            root / "libs/libcommon.so",
            *intel_openmp,
        ],
        link_flags=["-ldl", *([] if intel_openmp else ["-fopenmp"])],
    )


# Shipped headers include these, but the wheel lacks them or what they need. csrc/compat.h declares the rest.
_MISSING_ONEFLOW_HEADERS = (
    *("autograd/autograd_captured_tensor", "autograd/autograd_engine", "autograd/autograd_function"),
    *("eager/local_dep_object", "framework/instructions_builder", "intrusive/intrusive", "profiler/profiler"),
)
_GLOG_SEVERITIES = """#pragma once
using LogSeverity = int;
enum { GLOG_INFO, GLOG_WARNING, GLOG_ERROR, GLOG_FATAL, NUM_SEVERITIES };
"""


def oneflow_recipe(root: Path) -> Recipe:
    import oneflow

    shipped, bundled = root / "include", root.parent / "oneflow.libs"
    # The wheel's include folder also holds a whole /usr/include, so only the needed parts are linked in.
    links = {f"shipped/{name}": shipped / name for name in ("oneflow", "google", "llvm", "llvm-c", "half.hpp")}
    links |= {f"shipped/glog/{header.name}": header for header in shipped.glob("glog-build/glog/*.h")}
    generated = {f"missing/oneflow/core/{name}.h": "" for name in _MISSING_ONEFLOW_HEADERS}
    names = ("liboneflow-*.so", "libof_protoobj-*.so", "libprotobuf-*")
    return Recipe(
        version=oneflow.__version__,
        # _oneflow_internal has no soname, so it is found by an rpath, and the build is tied to this folder.
        abi=str(root),
        # With hidden visibility the gradient functions would go into a private copy of OneFlow's registry.
        flags=["-std=c++14", "-D_GLIBCXX_USE_CXX11_ABI=0", "-DHALF_ENABLE_CPP11_USER_LITERALS=0"],
        include_folders=["missing", "shipped", sysconfig.get_path("include")],
        libraries=[*(path for name in names for path in bundled.glob(name)), *root.glob("_oneflow_internal*.so")],
        # liboneflow hides its own glog, which its headers call.
        link_flags=[f"-Wl,-rpath,{root}", str(shipped / "glog-build/libglog.a"), "-Wl,--exclude-libs,ALL"],
        generated={**generated, "missing/glog/log_severity.h": _GLOG_SEVERITIES},
        links=links,
    )


RECIPES: dict[str, Callable[[Path], Recipe]] = {
    "torch": torch_recipe,
    "paddle": paddle_recipe,
    "oneflow": oneflow_recipe,
}
