"""Finds where a pattern's nodes are in a program, by the algebra alone."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lightop._core.abi import dtype_name
from lightop._core.declaration import FLOATS
from lightop._core.patterns import Node

from .kit import Kit
from .program import Value

_COMMUTATIVE = ("add", "mul")
_WILDCARDS = ("tensor", "optional", "vector", "number", "anything")
# Models spell constants such as sqrt(2 / pi) to six digits or more.
_CONSTANTS_AGREE = 1e-5


class Found(NamedTuple):
    bound: tuple[tuple[Node, Node], ...] = ()  # each wildcard or shared part, with its node
    options: tuple[tuple[str, Any], ...] = ()
    covered: tuple[Node, ...] = ()
    constants: tuple[Node, ...] = ()  # those whose values had to be what they are

    def covering(self, *nodes: Node) -> "Found":
        return Found(self.bound, self.options, self.covered + nodes, self.constants)

    def binding(self, pattern: Node, node: Node) -> "Found":
        return Found((*self.bound, (pattern, node)), self.options, self.covered, self.constants)

    def with_options(self, *options: tuple[str, Any]) -> "Found":
        return Found(self.bound, self.options + options, self.covered, self.constants)


class Matcher:
    def __init__(self, kit: Kit) -> None:
        self.is_tensor = kit.backend.is_tensor
        self.earlier: Sequence[Value] = ()  # the values before the one that is being matched

    def match(self, pattern: Node, node: Node, found: Found) -> Iterator[Found]:
        kind = pattern.op
        if not _may_match(pattern, node):
            return
        if kind == "either":
            for alternative in pattern.args:
                yield from self.match(alternative, node, found)
        elif kind == "tagged":
            for each in self.match(pattern.args[0], node, found):
                yield each.with_options(*pattern.value.items())
        elif kind == "beside":
            for each in self.match(pattern.args[0], node, found):
                yield from self._among_earlier(pattern.args[1], each)
        elif kind == "constant":
            constant, value = _constant_in(node)
            if constant is not None and not self.is_tensor(value) and _agree(pattern.value, value):
                yield found._replace(constants=(*found.constants, constant))
        elif kind in (*_WILDCARDS, "shared", "output"):
            yield from self._bind(pattern, node, found)
        elif is_transparent(node) and kind != node.op:
            yield from self.match(pattern, node.args[0], found.covering(node))
        elif kind == "in_order":
            if node.op == pattern.args[0].op:
                yield from self._in_order(pattern.args[0].args, node.args, found.covering(node))
        elif kind == node.op and kind in _COMMUTATIVE:
            for parts, options in _flattened(pattern):
                tagged = found.with_options(*options)
                for terms, inner in _splits(node, len(parts)):
                    yield from self._in_any_order(parts, terms, tagged.covering(*inner))
        elif kind == node.op and len(pattern.args) == len(node.args):
            yield from self._in_order(pattern.args, node.args, found.covering(node))

    def _among_earlier(self, output: Node, found: Found) -> Iterator[Found]:
        for value in reversed(self.earlier):
            if value not in found.covered:
                for each in self.match(output.args[0], value, found):
                    yield each.binding(output, value)

    def _in_order(self, patterns: Sequence[Node], nodes: Sequence[Node], found: Found) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for each in self.match(patterns[0], nodes[0], found):
            yield from self._in_order(patterns[1:], nodes[1:], each)

    def _in_any_order(self, patterns: Sequence[Node], nodes: Sequence[Node], found: Found) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for index, node in enumerate(nodes):
            for each in self.match(patterns[0], node, found):
                yield from self._in_any_order(patterns[1:], [*nodes[:index], *nodes[index + 1 :]], each)

    def _bind(self, pattern: Node, node: Node, found: Found) -> Iterator[Found]:
        earlier = next((bound for wildcard, bound in found.bound if wildcard.value == pattern.value), None)
        if earlier is not None:
            if earlier is node or _is_same_constant(earlier, node):
                yield found
        elif pattern.args:
            if not is_transparent(node):
                for each in self.match(pattern.args[0], node, found):
                    yield each.binding(pattern, node)
        elif self._suits(pattern.op, node):
            yield found.binding(pattern, node)
        # A narrowing cast of an input would be lost, so a wildcard sees only through those that widen.
        widens = node.op == "same" or (node.op == "cast" and dtype_name(node.args[1].value) == "float32")
        if is_transparent(node) and (widens or pattern.args):
            yield from self._bind(pattern, node.args[0], found.covering(node))

    def _suits(self, kind: str, node: Node) -> bool:
        if node.op != "constant":
            has_a_variable = isinstance(node, Value)
            return has_a_variable and kind != "number" and (kind != "vector" or self._is_vector(node))
        if kind == "number":
            return type(node.value) in (int, float)
        if kind == "vector":
            return self._is_vector(node)
        if kind == "tensor":
            return self.is_tensor(node.value) and not self._is_vector(node)
        return kind == "anything" or node.value is None or self.is_tensor(node.value)

    def _is_vector(self, node: Node) -> bool:
        if node.op == "constant":
            return self.is_tensor(node.value) and len(node.value.shape) == 1
        operands = (
            node.args[:1] if is_transparent(node) else [a for a in node.args if type(a.value) not in (int, float)]
        )
        is_arithmetic = node.op in _COMMUTATIVE or is_transparent(node)
        return node.op == "attribute" or (is_arithmetic and bool(operands) and all(map(self._is_vector, operands)))


@functools.cache
def _heads(pattern: Node) -> frozenset[str] | None:
    """The operators that a match can end in. None for any."""
    if pattern.op in ("constant", *_WILDCARDS):
        return None
    if pattern.op in ("tagged", "beside", "shared", "output", "in_order"):
        return _heads(pattern.args[0])
    if pattern.op != "either":
        return frozenset({pattern.op})
    alternatives = list(map(_heads, pattern.args))
    return None if None in alternatives else frozenset().union(*filter(None, alternatives))


def _may_match(pattern: Node, node: Node) -> bool:
    """A quick test that rules out most places."""
    heads = _heads(pattern)
    return heads is None or node.op in heads or (is_transparent(node) and _may_match(pattern, node.args[0]))


def is_transparent(node: Node) -> bool:
    """Whether it changes at most the rounding."""
    if node.op != "cast":
        return node.op == "same"
    dtype = node.args[1]
    return dtype.op == "dtype" or dtype_name(dtype.value) in FLOATS


def _is_same_constant(one: Node, other: Node) -> bool:
    """Two reads of one attribute or literal number, or two equal arguments that the vocabulary has worked out."""
    if isinstance(one, Value) and isinstance(other, Value):
        are_numbers = one.is_constant and type(one.value) in (int, float) and one.code == other.code
        return one.path == other.path and (bool(one.path) or are_numbers)
    are_worked_out = not isinstance(one, Value) and not isinstance(other, Value) and one.op == other.op == "constant"
    return are_worked_out and type(one.value) is type(other.value) and bool(one.value == other.value)


def _constant_in(node: Node) -> tuple[Node | None, Any]:
    """The constant that a node is or is the reciprocal of, and the node's value."""
    if node.op == "pow" and not isinstance(node, Value) and node.args[1].value == -1:
        divisor = node.args[0]
        if divisor.op == "constant" and type(divisor.value) in (int, float) and divisor.value:
            return divisor, 1 / divisor.value
    return node if node.op == "constant" else None, node.value


def _agree(wanted: Any, value: Any) -> bool:
    if type(wanted) in (int, float) and type(value) in (int, float):
        is_exact = float(wanted * 2).is_integer()
        return bool(wanted == value) if is_exact else math.isclose(wanted, value, rel_tol=_CONSTANTS_AGREE)
    return type(wanted) is type(value) and bool(wanted == value)


Terms = tuple[tuple[Node, ...], tuple[tuple[str, Any], ...]]


@functools.cache
def _flattened(pattern: Node) -> list[Terms]:
    return list(_terms(pattern.op, pattern.args))


def _terms(kind: str, patterns: Sequence[Node]) -> Iterator[Terms]:
    """Each flat list of terms that a pattern's sum or product can be, with the options that go with it."""
    if not patterns:
        yield (), ()
        return
    for first, options in _terms_of(kind, patterns[0]):
        for rest, more in _terms(kind, patterns[1:]):
            yield (*first, *rest), (*options, *more)


def _terms_of(kind: str, pattern: Node) -> Iterator[Terms]:
    if pattern.op == kind:
        yield from _terms(kind, pattern.args)
    elif pattern.op == "either" and _has_terms(kind, pattern):
        for alternative in pattern.args:
            yield from _terms_of(kind, alternative)
    elif pattern.op == "tagged" and _has_terms(kind, pattern):
        for terms, options in _terms_of(kind, pattern.args[0]):
            yield terms, (*options, *pattern.value.items())
    else:
        yield (pattern,), ()


def _has_terms(kind: str, pattern: Node) -> bool:
    return pattern.op == kind or (pattern.op in ("either", "tagged") and any(_has_terms(kind, a) for a in pattern.args))


def _splits(node: Node, count: int, kind: str = "") -> Iterator[tuple[tuple[Node, ...], tuple[Node, ...]]]:
    """Each way to read a sum or a product as that many terms, with the nodes that join them."""
    kind = kind or node.op
    if count == 1:
        yield (node,), ()
    elif is_transparent(node):
        for terms, inner in _splits(node.args[0], count, kind):
            yield terms, (node, *inner)
    elif node.op == kind:
        left, right = node.args
        for taken in range(1, count):
            for first, first_inner in _splits(left, taken, kind):
                for rest, rest_inner in _splits(right, count - taken, kind):
                    yield (*first, *rest), (node, *first_inner, *rest_inner)
