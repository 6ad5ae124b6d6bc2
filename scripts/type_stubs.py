"""Writes the stubs that show type checkers and editors the public names, which lightop finds only when it runs."""

from pathlib import Path
from typing import Any

from lightop._ops import FUNCTIONS, LAYERS, MODULES

FOLDER = Path(__file__).parents[1] / "python" / "lightop" / "_ops"
HEAD = "# Written by `make generate`.\n"


def stub(public: dict[str, Any]) -> str:
    homes = {name: module.__name__ for module in MODULES for name in getattr(module, "__all__", ())}
    imports = (f"from {homes[name]} import {name} as {name}\n" for name in public)
    return HEAD + "".join(sorted(imports))


def contents() -> dict[Path, str]:
    return {FOLDER / "functions.pyi": stub(FUNCTIONS), FOLDER / "layers.pyi": stub(LAYERS)}


if __name__ == "__main__":
    for path, text in contents().items():
        path.write_text(text)
