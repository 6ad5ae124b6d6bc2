"""Writes the stubs that show type checkers and editors the public names, which lightop finds only when it runs."""

from pathlib import Path
from typing import Any

from lightop._ops import FUNCTIONS, LAYERS

FOLDER = Path(__file__).parents[1] / "python" / "lightop" / "_ops"
HEAD = "# Written by `make generate`.\n"


def stub(public: dict[str, Any]) -> str:
    imports = (f"from {value.__module__} import {name} as {name}\n" for name, value in public.items())
    return HEAD + "".join(sorted(imports))


def contents() -> dict[Path, str]:
    return {FOLDER / "functions.pyi": stub(FUNCTIONS), FOLDER / "layers.pyi": stub(LAYERS)}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text)
