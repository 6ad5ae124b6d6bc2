"""Writes docs/reference.md from the public functions and the ops' declarations. It imports no framework."""

import ast
from collections.abc import Iterator
from pathlib import Path

from lightop._ops import OPS
from lightop._ops.declaration import Axes, Input, Shape

ROOT = Path(__file__).parents[1]
FUNCTIONS = ROOT / "adapters" / "common" / "functional"
PAGE = ROOT / "docs" / "reference.md"

HEAD = """\
# Operator reference

<!-- Written by scripts/operator_reference.py. Edit the docstrings and run it again. -->

`lightop.torch`, `lightop.paddle` and `lightop.oneflow` all have these functions. [Operators](operators.md) has the
rules that they share, and the [support matrix](support.md) their dtypes and gradients. In a shape, `name...` is a run
of axes, and tensors agree wherever they share a name."""

# By file: its heading, and where the manual says more.
FAMILIES = {
    "_row_norm": ("Row norms", "operators.md#row-norms"),
    "_elementwise": ("Elementwise", "operators.md#shared-keywords"),
    "_softmax": ("Softmax", "operators.md#softmax"),
    "_channel_norm": ("Group norm and batch norm", "operators.md#group-norm-and-batch-norm"),
    "_attention": ("Attention", "attention.md"),
    "_losses": ("Losses", "losses.md"),
    "_conv": ("Convolution", "operators.md#convolution"),
    "_quant_gemm": ("Quantised GEMM", "quantisation.md"),
    "_expert_weights": ("Packing experts", "quantisation.md#packing-experts"),
    "_permute": ("Permutation", "operators.md#permute"),
    "_einsum": ("Contraction", "einsum.md"),
}
# Their ops' shapes are not what the functions take, or depend on an option.
WITHOUT_SHAPES = ("_losses", "_conv", "_quant_gemm")


def public_functions() -> dict[str, list[ast.FunctionDef]]:
    """By file, those that the package imports from it."""
    functions = {}
    for node in ast.parse((FUNCTIONS / "__init__.py").read_text()).body:
        if isinstance(node, ast.ImportFrom):
            names, file = {alias.name for alias in node.names}, str(node.module)
            body = ast.parse((FUNCTIONS / f"{file}.py").read_text()).body
            functions[file] = [each for each in body if isinstance(each, ast.FunctionDef) and each.name in names]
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
    functions = public_functions()
    if functions.keys() != FAMILIES.keys():
        raise ValueError(f"FAMILIES and the package's files differ in {functions.keys() ^ FAMILIES}")
    yield HEAD
    for file, (heading, more) in FAMILIES.items():
        yield f"## {heading}\n\n[More on these]({more})."
        for function in functions[file]:
            yield f"### {function.name}\n\n`{signature(function)}`\n\n{ast.get_docstring(function)}"
            if function.name in OPS and file not in WITHOUT_SHAPES:
                yield shapes(function)


def contents() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(contents())
