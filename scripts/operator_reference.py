"""Writes docs/reference.md from the public functions' signatures and docstrings. It imports no framework."""

import ast
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path

from lightop._ops import FUNCTIONS, HOME_OF

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"

HEAD = """\
# Operator reference

<!-- Written by scripts/operator_reference.py. Edit the docstrings and run it again. -->

`lightop.torch`, `lightop.paddle` and `lightop.oneflow` all have these functions. [Operators](operators.md) has the
rules that they share. Unless a function says otherwise, a weight or a bias is 1-D. It lies along the last axis, or
along the channels for group norms, batch norms and convolutions."""


def public_functions() -> dict[str, list[ast.FunctionDef]]:
    """By family."""
    functions: dict[str, list[ast.FunctionDef]] = {}
    for function in filter(inspect.isfunction, FUNCTIONS.values()):
        (definition,) = ast.parse(inspect.getsource(function)).body
        assert isinstance(definition, ast.FunctionDef)
        functions.setdefault(HOME_OF[function.__name__].split(".")[-2], []).append(definition)
    return functions


def signature(function: ast.FunctionDef) -> str:
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"{function.name}({ast.unparse(function.args)})".replace("'", '"')


def paragraphs() -> Iterator[str]:
    yield HEAD
    for family, functions in public_functions().items():
        # A family's docstring begins with its heading and, if the manual says more, with that page.
        title = str(importlib.import_module(f"lightop._ops.{family}").__doc__).splitlines()[0]
        heading, _, more = title.partition(": docs/")
        yield f"## {heading}" + (f"\n\n[More on these]({more})." if more else "")
        for function in functions:
            yield f"### {function.name}\n\n`{signature(function)}`\n\n{ast.get_docstring(function)}"


def contents() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(contents())
