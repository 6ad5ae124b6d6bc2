"""The language of patterns: what `optimize` looks for in a model's code, written beside the op that replaces it.

A pattern is an expression over wildcards. It matches whatever the order of a sum's or a product's terms, and through
casts. The model's own code becomes a graph of the same nodes, by `lightop._fuse.vocabulary`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

Step = TypeVar("Step", bound=Callable[..., Any])
# An attribute of a layer that was optimised with `keep_logits=False`.
DROPS_LOGITS = "_lightop_drops_logits"


@dataclass(eq=False)
class Node:
    op: str
    args: tuple[Node, ...] = ()
    value: Any = None  # a constant's, a wildcard's name, or an operator's name in autocast's lists

    def __add__(self, other: Any) -> Node:
        return op("add", self, other)

    def __sub__(self, other: Any) -> Node:
        return op("sub", self, other)

    def __mul__(self, other: Any) -> Node:
        return op("mul", self, other)

    def __pow__(self, exponent: Any) -> Node:
        return op("pow", self, exponent)

    def __truediv__(self, divisor: Any) -> Node:
        return self * op("pow", divisor, -1)

    __radd__, __rmul__ = __add__, __mul__


def op(name: str, *args: Any) -> Node:
    return Node(name, tuple(arg if isinstance(arg, Node) else Node("constant", value=arg) for arg in args))


def either(*alternatives: Any) -> Node:
    return op("either", *alternatives)


def tagged(pattern: Node, **options: Any) -> Node:
    """Gives the step these options if the pattern is the alternative that matched."""
    return Node("tagged", (pattern,), options)


def shared(name: str, pattern: Node) -> Node:
    """A part that occurs several times in a pattern, and must be one value."""
    return Node("shared", (pattern,), name)


def output(name: str, pattern: Node) -> Node:
    """A shared part that later code may read too. The step gets `<name>_dtype`, and `wants_<name>`."""
    return Node("output", (pattern,), name)


def beside(pattern: Node, name: str, earlier: Node) -> Node:
    """Two computations for one step, which may share wildcards. The `earlier` one is an `output` of that name."""
    return op("beside", pattern, output(name, earlier))


def in_order(pattern: Node) -> Node:
    """A sum or a product of two terms that must be in this order, which decides the strides of a stock result."""
    return op("in_order", pattern)


# Wildcards. The step gets each under its name, and runs only if the kernels take all the tensors.
def tensor(name: str) -> Node:
    return Node("tensor", value=name)


def optional(name: str) -> Node:
    """A tensor or None."""
    return Node("optional", value=name)


def vector(name: str) -> Node:
    """A layer's own tensor of one axis, or arithmetic on such."""
    return Node("vector", value=name)


def number(name: str) -> Node:
    """A number that is known before the call."""
    return Node("number", value=name)


def anything(name: str) -> Node:
    return Node("anything", value=name)


@dataclass(frozen=True, eq=False)
class Fusion:
    name: str
    pattern: Node
    step: Callable[..., Any]
    # Sees what the wildcards and tags matched, once, and may decline.
    where: Callable[[Mapping[str, Any]], bool]
    replays: bool = False
    keeps_as_stock: bool = False
    narrows: bool = False
    only_reads: tuple[str, ...] = ()
    keeps_result: bool = False
    only_for_result: tuple[str, ...] = ()
    quantises: bool = False
    runs_first: bool = False


FUSIONS: list[Fusion] = []


def fusion(
    name: str,
    pattern: Node,
    where: Callable[[Mapping[str, Any]], bool] = lambda found: True,
    replays: bool = False,
    keeps_as_stock: bool = False,
    narrows: bool = False,
    only_reads: tuple[str, ...] = (),
    keeps_result: bool = False,
    only_for_result: tuple[str, ...] = (),
    quantises: bool = False,
    runs_first: bool = False,
) -> Callable[[Step], Step]:
    """Makes `step(kit, layer, dtype, **found)` run in place of the code that matches.

    `kit` is a `lightop._fuse.kit.Kit`, and `dtype` that of the stock code's result. The step returns that result, with
    the wanted outputs after it if there are any, or else None to let the stock code run.

    A step `replays` if it has no effect but its ops', and depends only on its tensors' shapes, strides, dtypes and
    devices, its other arguments, and the modes: training, gradients and autocast. Where it declines, or just gives its
    tensors to one op, PyTorch's adapter then does the same for like calls without running it.

    Unless a step `keeps_as_stock` for backward, a layer's first training step gives it copies of its tensors, but for
    those that it `only_reads`. If it `keeps_result` where the stock code does not, later code gets a copy of that.

    One that `narrows` is given autocast's `dtype` where only matmuls read its result.

    One that `quantises` matches only where quantised linear layers alone read its result, and is then preferred. It is
    given their `code_dtype` and the `dtype` that they would quantise from, and returns codes and scales for the result.

    The tensors that are `only_for_result` affect no other output, and must get no gradient if the result is unused.

    A step runs where its match ends, so no code before that may read its outputs. One that `runs_first` runs where it
    begins, so all its inputs must be there by then.
    """

    def register(step: Step) -> Step:
        traits = replays, keeps_as_stock, narrows, only_reads, keeps_result, only_for_result, quantises, runs_first
        FUSIONS.append(Fusion(name, pattern, step, where, *traits))
        return step

    return register
