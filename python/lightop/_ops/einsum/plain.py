"""Recognises the products that a framework's own einsum kernel can be trusted with."""

import math
import string
from typing import NamedTuple

from .axes import bind
from .draft import among
from .equation import parse


class PlainProduct(NamedTuple):
    equation: str  # spelled out, in small letters
    copied: int  # elements, by a kernel that has one layout for each tensor of a matmul


def plain_product(equation: str, shapes: tuple[tuple[int, ...], ...]) -> PlainProduct | None:
    """Of two operands.

    None if it broadcasts, takes a diagonal, sums an axis of one operand alone, or has a scalar or an empty tensor.
    """
    (left, right), output, known = bind(parse(equation), shapes)
    extents = {label: extent for label, extent in known.items() if extent}
    terms, labels = (left, right, output), left + right + output
    if tuple(tuple(map(extents.get, term)) for term in (left, right)) != shapes:
        return None
    if any(not term or len(set(term)) < len(term) for term in terms) or min(map(labels.count, labels)) < 2:
        return None

    batch = among(among(output, left), right)
    rows, columns, summed = (
        tuple(label for label in term if label not in other)
        for term, other in ((output, right), (output, left), (left, output))
    )
    layouts = batch + rows + summed, batch + summed + columns, batch + rows + columns
    moved = [term for term, layout in zip(terms, layouts, strict=True) if term != layout]
    letters = dict(zip(dict.fromkeys(labels), string.ascii_lowercase, strict=False))
    first, second, result = ("".join(letters[label] for label in term) for term in terms)
    return PlainProduct(f"{first},{second}->{result}", sum(math.prod(map(extents.__getitem__, term)) for term in moved))
