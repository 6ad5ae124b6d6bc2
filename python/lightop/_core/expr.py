"""Expressions over an op's attributes and dimensions. The core gets them as C++, and never calls back."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

# By name: an attribute's value, a tensor's shape, or the extents of some axes. Extents may be symbolic.
Known = Mapping[str, Any]


class Expr:
    """An expression, built with Python's operators."""

    def cpp(self) -> str:
        raise NotImplementedError

    def value(self, known: Known) -> Any:
        raise NotImplementedError

    def names(self) -> frozenset[str]:
        """The attributes, tensors and axes that it reads."""
        raise NotImplementedError

    def waits(self) -> tuple[str, ...]:
        """C++ conditions, any of which means that something it needs is unknown."""
        return ()

    def cpp_is_unknown(self) -> str:
        return " || ".join(dict.fromkeys(self.waits())) or "false"

    def equals(self, other: Operand) -> Expr:
        return Binary(self, "==", other)

    def differs_from(self, other: Operand) -> Expr:
        return Binary(self, "!=", other)

    def is_finite(self) -> Expr:
        return (self > float("-inf")) & (self < float("inf"))

    def __ge__(self, other: Operand) -> Expr:
        return Binary(self, ">=", other)

    def __le__(self, other: Operand) -> Expr:
        return Binary(self, "<=", other)

    def __gt__(self, other: Operand) -> Expr:
        return Binary(self, ">", other)

    def __lt__(self, other: Operand) -> Expr:
        return Binary(self, "<", other)

    def __and__(self, other: Expr) -> Expr:
        return Binary(self, "&&", other)

    def __or__(self, other: Expr) -> Expr:
        return Binary(self, "||", other)

    def __add__(self, other: Operand) -> Expr:
        return Binary(self, "+", other)

    def __sub__(self, other: Operand) -> Expr:
        return Binary(self, "-", other)

    def __mul__(self, other: Operand) -> Expr:
        return Binary(self, "*", other)

    def __floordiv__(self, other: Operand) -> Expr:
        """For operands that are not negative, where C++ and Python agree. So is `%`."""
        return Binary(self, "/", other)

    def __mod__(self, other: Operand) -> Expr:
        return Binary(self, "%", other)


Operand = Expr | int | float

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{"==": operator.eq, "!=": operator.ne, ">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt},
    **{"&&": operator.and_, "||": operator.or_, "+": operator.add, "-": operator.sub},
    **{"*": operator.mul, "/": operator.floordiv, "%": operator.mod},
}


@dataclass(frozen=True, eq=False)
class Term(Expr):
    """A fact about a tensor or some axes."""

    text: str
    reads: tuple[str, ...]
    python: Callable[[Known], Any]
    may_be_unknown: bool = True

    def cpp(self) -> str:
        return self.text

    def value(self, known: Known) -> Any:
        return self.python(known)

    def names(self) -> frozenset[str]:
        return frozenset(self.reads)

    def waits(self) -> tuple[str, ...]:
        return (f"{self.text} == LIGHTOP_UNKNOWN",) if self.may_be_unknown else ()


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    left: Expr
    symbol: str
    right: Operand

    def cpp(self) -> str:
        right = self.right.cpp() if isinstance(self.right, Expr) else literal(self.right)
        return f"({self.left.cpp()} {self.symbol} {right})"

    def value(self, known: Known) -> Any:
        right = self.right.value(known) if isinstance(self.right, Expr) else self.right
        return _OPERATIONS[self.symbol](self.left.value(known), right)

    def names(self) -> frozenset[str]:
        return self.left.names() | (self.right.names() if isinstance(self.right, Expr) else frozenset())

    def waits(self) -> tuple[str, ...]:
        return self.left.waits() + (self.right.waits() if isinstance(self.right, Expr) else ())


@dataclass(frozen=True, eq=False)
class Select(Expr):
    """One of two values, and known as soon as that one is. The condition reads attributes, which are never symbolic."""

    condition: Expr
    if_true: Expr
    if_false: Expr

    def cpp(self) -> str:
        return f"({self.condition.cpp()} ? {self.if_true.cpp()} : {self.if_false.cpp()})"

    def value(self, known: Known) -> Any:
        return (self.if_true if self.condition.value(known) else self.if_false).value(known)

    def names(self) -> frozenset[str]:
        return self.condition.names() | self.if_true.names() | self.if_false.names()

    def waits(self) -> tuple[str, ...]:
        return (f"({self.condition.cpp()} ? {self.if_true.cpp_is_unknown()} : {self.if_false.cpp_is_unknown()})",)


def literal(value: float) -> str:
    return repr(int(value) if isinstance(value, Enum) else value).lower().replace("inf", "INFINITY")
