"""Makes a copy of the package that also has `family.py`, and runs programs on it.

Its core has only that family's kernels. Its adapters are the real ones, compiled without optimisation.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import lightop
from lightop._builder.adapter import find_compiler

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RUNTIME = ("api", "call", "dispatch", "inference", "teller", "tensor")

GENERATE = """
import pathlib, sys
from lightop._ops import FAMILY_OF, OPS
from lightop._builder.codegen.core import generate
for name in [name for name in OPS if FAMILY_OF[name] != "later"]:
    del OPS[name]
generate(pathlib.Path(sys.argv[1]))
"""


class LaterRelease:
    def __init__(self, folder):
        self.folder, self.library_folder = folder, folder / "lightop" / "lib"
        left_out = shutil.ignore_patterns("__pycache__", "liblightop.so")
        shutil.copytree(Path(lightop.__file__).parent, folder / "lightop", ignore=left_out)
        family = folder / "lightop" / "_ops" / "later"
        family.mkdir()
        (family / "__init__.py").touch()
        shutil.copy(HERE / "family.py", family)
        self._build_core()

    def python(self, *arguments):
        unoptimised = shlex.join(["sh", "-c", 'exec "$@" -O0', "sh", *find_compiler()])
        variables = os.environ | {"PYTHONPATH": str(self.folder), "CXX": unoptimised, "LIGHTOP_CPU_ISA": ""}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]

    def check(self, module):
        """Runs the tests in a module. They find in their working folder what was saved there."""
        self.python(
            "-m", "pytest", "-q", "--tb=short", "--noconftest", "-pno:cacheprovider", f"-c{os.devnull}", module.__file__
        )

    def _build_core(self):
        kernels, generated = ROOT / "common_kernels", self.folder / "generated"
        self.python("-c", GENERATE, generated)
        (generated / "isas.h").write_text("#define LIGHTOP_HAS_ISAS true, false, false\n")
        sources = [
            *(kernels / "runtime" / f"{name}.cpp" for name in RUNTIME),
            generated / "ops.cpp",
            HERE / "kernels.cpp",
        ]
        lines = [f'#include "{source}"' for source in sources]
        # The adapters ask for the other families' break-evens as they are imported.
        tellers = "".join(path.read_text() for path in kernels.glob("*/teller.cpp"))
        for name in re.findall(r'const BreakEven \w+\(\s*"(\w+)"', tellers):
            lines.append(f'const lightop::BreakEven {name}_size("{name}", [](auto&) {{ return lightop::kAlways; }});')
        (self.folder / "core.cpp").write_text("\n".join(lines))
        command = [
            *find_compiler(),
            "-std=c++17",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-Wl,-soname,liblightop.so",
        ]
        command += [
            '-DLIGHTOP_VERSION="later"',
            '-DLIGHTOP_CUDA_ARCHS=""',
            "-I.",
            f"-I{kernels}",
            f"-I{kernels}/include",
        ]
        subprocess.run([*command, "core.cpp", "-o", self.library_folder / "liblightop.so"], cwd=self.folder, check=True)
