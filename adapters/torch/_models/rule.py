"""How a fused class says which stock class it stands in for."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ..._layer_swap import Swap, become, qualified_name

Fused = TypeVar("Fused", bound=type)

SWAPS: dict[str, Swap] = {}
_FIELDS_THAT_DO_NOT_RUN = frozenset({"annotation", "returns", "decorator_list", "type_comment", "type_params", "kind"})


def replaces(fused: Fused) -> Fused:
    """Makes a class the fused form of its last base, a layer whose formula is part of its library's API."""
    SWAPS[qualified_name(fused.__bases__[-1])] = Swap(become(fused))
    return fused


def rule(fusion: str, *, digests: str, methods: str = "forward", reads: Sequence[Any] = ()) -> Callable[[Fused], Fused]:
    """Makes a class the fused form of its last base.

    `digests` lists the `source_digest` of that base's `methods`, and of the other stock functions that it
    `reads` in place of calling, in each release that the class was checked against.
    If the class has `objection(self)`, that is asked of the stock layer, as `Swap.objection` is.
    """

    def register(fused: Fused) -> Fused:
        stock = fused.__bases__[-1]

        def objection(layer: Any) -> str | None:
            replaced = [getattr(stock, method, None) for method in methods.split()]
            if unknown := objection_to_code(digests, *replaced, *reads):
                return unknown
            if patched := [method for method in methods.split() if method in vars(layer)]:
                return f"its {patched[0]} has been replaced"
            reason: str | None = fused.objection(layer) if hasattr(fused, "objection") else None
            return reason

        SWAPS[qualified_name(stock)] = Swap(become(fused), fusion, objection)
        return fused

    return register


def with_stock_classes(*fused: type) -> tuple[type, ...]:
    """A block is fused before its parts are, so it meets them in both forms."""
    return (*fused, *(cls.__bases__[-1] for cls in fused))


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
