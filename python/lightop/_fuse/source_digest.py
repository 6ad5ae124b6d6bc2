"""Tells the releases of a stock class's code apart."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_FIELDS_THAT_DO_NOT_RUN = frozenset({"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind"})


def objection_to_code(digests: str, *functions: Any) -> str | None:
    digest = source_digest(*functions)
    return None if digest in digests.split() else f"its rule does not know this version of its code ({digest})"


@functools.cache
def source_digest(*functions: Any) -> str:
    """Changes with what the functions do, but not with their layout, comments, annotations or the Python version."""
    try:
        trees = [ast.parse(textwrap.dedent(inspect.getsource(function))) for function in functions]
    except (OSError, TypeError, SyntaxError):
        return "no source"
    return hashlib.sha256(" ".join(_words(trees)).encode()).hexdigest()[:8]


def _words(node: object) -> Iterator[str]:
    if isinstance(node, list):
        yield from ("[", *(word for item in node for word in _words(item)), "]")
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # a docstring
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for name, value in ast.iter_fields(node):
            if name not in _FIELDS_THAT_DO_NOT_RUN:
                yield from _words(value)
    else:
        yield repr(node)
