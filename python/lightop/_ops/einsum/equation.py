"""Parses an equation, before any shape is known."""

import string
from collections import Counter
from typing import NamedTuple, NoReturn

MAX_CHARACTERS = 4096
MAX_OPERANDS = 64
MAX_AXES = 16
ELLIPSIS = "..."

Term = tuple[str, ...]  # letters, and at most one ELLIPSIS


class Equation(NamedTuple):
    inputs: tuple[Term, ...]
    output: Term


def refusal(problem: str) -> ValueError:
    return ValueError(f"lightop.einsum: {problem}")


def parse(text: str) -> Equation:
    if len(text) > MAX_CHARACTERS:
        raise refusal(f"the equation has {len(text)} characters, and the most is {MAX_CHARACTERS}")
    terms: list[list[str]] = [[]]
    has_arrow, position = False, 0

    def refuse(problem: str) -> NoReturn:
        shown = "".join(character if character.isprintable() else "?" for character in text)
        raise refusal(f"{problem}, at position {position}\n  {shown}\n  {' ' * position}^")

    while position < len(text):
        token = next((long for long in (ELLIPSIS, "->") if text.startswith(long, position)), text[position])
        if token in (",", "->"):
            if has_arrow:
                refuse("there is only one result" if token == "," else "there is a second '->'")
            if token == "," and len(terms) == MAX_OPERANDS:
                refuse(f"there are more than {MAX_OPERANDS} operands")
            has_arrow = token == "->"
            terms.append([])
        elif token == ELLIPSIS:
            if token in terms[-1]:
                refuse("a term has a second '...'")
            terms[-1].append(token)
        elif token in string.ascii_letters:
            if has_arrow and token in terms[-1]:
                refuse(f"the result repeats {token!r}")
            if has_arrow and not any(token in term for term in terms):
                refuse(f"the result's {token!r} is in no operand")
            if len(terms[-1]) - (ELLIPSIS in terms[-1]) == MAX_AXES:
                refuse(f"a term has more than {MAX_AXES} axes")
            terms[-1].append(token)
        elif token != " ":
            whole = {".": ELLIPSIS, "-": "->", ">": "->"}.get(token)
            refuse(f"{token!r} is not part of a {whole!r}" if whole else f"{token!r} is not a letter, a-z or A-Z")
        position += len(token)

    output = terms.pop() if has_arrow else _implicit_output(terms)
    return Equation(tuple(map(tuple, terms)), tuple(output))


def _implicit_output(terms: list[list[str]]) -> list[str]:
    counts = Counter(token for term in terms for token in term if token != ELLIPSIS)
    return [ELLIPSIS, *sorted(letter for letter, count in counts.items() if count == 1)]
