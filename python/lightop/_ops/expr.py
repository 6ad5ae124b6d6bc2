"""Conditions over an op's attributes and dimensions. They are compiled to C++, never called back."""

from __future__ import annotations

from dataclasses import dataclass


class Expr:
    """A C++ expression, built with Python's operators."""

    def cpp(self) -> str:
        raise NotImplementedError

    def unknowns(self) -> tuple[str, ...]:
        """C++ terms that may be LIGHTOP_UNKNOWN, in which case the expression must wait."""
        return ()

    def __ge__(self, other: Operand) -> Expr:
        return Binary(self, ">=", other)

    def __le__(self, other: Operand) -> Expr:
        return Binary(self, "<=", other)

    def __lt__(self, other: Operand) -> Expr:
        return Binary(self, "<", other)

    def __and__(self, other: Expr) -> Expr:
        return Binary(self, "&&", other)

    def __or__(self, other: Expr) -> Expr:
        return Binary(self, "||", other)


Operand = Expr | int | float


@dataclass(frozen=True, eq=False)
class Term(Expr):
    text: str
    may_be_unknown: bool = False

    def cpp(self) -> str:
        return self.text

    def unknowns(self) -> tuple[str, ...]:
        return (self.text,) if self.may_be_unknown else ()


@dataclass(frozen=True, eq=False)
class Binary(Expr):
    left: Expr
    symbol: str
    right: Operand

    def cpp(self) -> str:
        right = self.right.cpp() if isinstance(self.right, Expr) else literal(self.right)
        return f"({self.left.cpp()} {self.symbol} {right})"

    def unknowns(self) -> tuple[str, ...]:
        return self.left.unknowns() + (self.right.unknowns() if isinstance(self.right, Expr) else ())


def literal(value: float) -> str:
    return "INFINITY" if value == float("inf") else repr(value).lower()
