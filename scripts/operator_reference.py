"""Writes docs/reference.md from the public functions and the ops' declarations. It imports no framework."""

import ast
import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path

from lightop._core.declaration import Axes, Input, Shape
from lightop._ops import FUNCTIONS, HOME_OF, OPS

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "reference.md"

HEAD = """\
# Operator reference

<!-- Written by scripts/operator_reference.py. Edit the docstrings and run it again. -->

`lightop.torch`, `lightop.paddle` and `lightop.oneflow` all have these functions. [Operators](operators.md) has the
rules that they share, and the [support matrix](support.md) their dtypes and gradients. In a shape, `name...` is a run
of axes, and tensors agree wherever they share a name."""

# Their ops' shapes are not what the functions take, or depend on an option.
WITHOUT_SHAPES = ("lattice", "cross_entropy", "router", "cast", "conv", "quant_gemm")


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


def shape_text(shape: Shape) -> str:
    names = (axes.name + "..." * axes.variadic if isinstance(axes, Axes) else str(axes) for axes in shape)
    return f"`[{', '.join(names)}]`"


def shapes(function: ast.FunctionDef) -> str:
    def rule(tensor: Input) -> str:
        return ("broadcastable to " if tensor.broadcasts_to else "") + shape_text(tensor.broadcasts_to or tensor.shape)

    op, tensors = OPS[function.name], dict[str, list[str]]()
    for tensor in op.inputs:
        if tensor.name != "seed":  # the function draws it
            tensors.setdefault(rule(tensor), []).append(f"`{tensor.name}`")
    tensors.setdefault(shape_text(op.outputs[0].shape), []).append("the result")
    return "Shapes: " + "; ".join(f"{text} for {', '.join(names)}" for text, names in tensors.items()) + "."


def paragraphs() -> Iterator[str]:
    yield HEAD
    for family, functions in public_functions().items():
        # A family's docstring begins with its heading and, if the manual says more, with that page.
        title = str(importlib.import_module(f"lightop._ops.{family}").__doc__).splitlines()[0]
        heading, _, more = title.partition(": docs/")
        yield f"## {heading}" + (f"\n\n[More on these]({more})." if more else "")
        for function in functions:
            yield f"### {function.name}\n\n`{signature(function)}`\n\n{ast.get_docstring(function)}"
            if function.name in OPS and family not in WITHOUT_SHAPES:
                yield shapes(function)


def contents() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(contents())
