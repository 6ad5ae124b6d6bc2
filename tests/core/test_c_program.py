"""The header and the library serve a plain C program, without Python."""

import subprocess
from pathlib import Path

from lightop._core import abi

EXAMPLE = Path(__file__).parents[2] / "examples" / "layernorm.c"


def test_the_example(tmp_path):
    folder, program = abi.LIBRARY_FOLDER, tmp_path / "example"
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", f"-I{folder}", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", EXAMPLE, *flags, "-llightop", "-o", program], check=True)
    assert subprocess.check_output([program], text=True).split() == ["-1.2247", "0.0000", "1.2247"]
