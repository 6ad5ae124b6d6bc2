"""Where `optimize` uses the rotary embedding: on q and k together, or else on each, and with each head's RMS norm."""

from typing import Any

from lightop._core.patterns import (
    Node,
    anything,
    beside,
    either,
    fusion,
    in_order,
    number,
    op,
    optional,
    shared,
    tagged,
    tensor,
    vector,
)
from lightop._ops.spellings import reciprocal_root, square

from .sources import Source, embed

# Each wildcard and tag of q or k has that letter in front, and reaches `Source` without it.


def _table(name: str) -> Node:
    table = tensor(name)
    return either(op("unsqueeze", table, anything(f"{name}_axis")), table)


COS, SIN = _table("cos"), _table("sin")
_HEADS = "q_x", "k_x"


def _tagged(side: str, pattern: Node, **options: Any) -> Node:
    return tagged(pattern, **{f"{side}_{name}": value for name, value in options.items()})


def _transposed(side: str, x: Node, tag: str) -> Node:
    """Perhaps from [B, S, H, D] to [B, H, S, D]."""
    return either(_tagged(side, op("transpose", x, either((1, 2), (-3, -2))), **{tag: True}), x)


def _normalised(side: str, x: Node) -> Node:
    weight, eps = vector(f"{side}_weight"), f"{side}_eps"
    offset_weight = number(f"{side}_weight_offset") + weight
    handwritten = x * reciprocal_root(op("mean", square(x), -1) + number(eps))
    own = op("rms_norm", x, anything(f"{side}_norm_shape"), anything(eps))
    return either(
        op("affine", own, either(offset_weight, optional(f"{side}_weight")), None),
        either(handwritten, own) * either(offset_weight, weight),
        handwritten,
        own,
    )


def _heads(side: str, normalises: bool) -> Node:
    x = _transposed(side, tensor(f"{side}_x"), "is_transposed")
    if normalises:
        x = _transposed(side, _normalised(side, shared(f"{side} before its norm", x)), "is_transposed_later")
    return shared(f"{side} heads", x)


def _sides_of(side: str, name: str, whole: Node) -> list[Node]:
    both = shared(f"{side} {name}", whole)
    return [either(op("piece", both, which), op("item", both, which)) for which in (0, 1)]


def _halves(side: str, x: Node) -> list[Node]:
    half = op("floordiv", either(op("item", op("shape", x), -1), op("item", op("shape", x), 3)), 2)
    spelled = [op("item", x, op("tuple", ..., op("slice", *ends, None))) for ends in ((None, half), (half, None))]
    chunks = _sides_of(side, "chunks", op("chunk", x, 2, either(-1, 3)))
    unbound = _sides_of(side, "halves", op("unbind", _with_last_axis_as(x, 2, -1), -2))
    others = [op("item", x, anything(f"{side}_{name}")) for name in ("low_index", "high_index")]
    ways = zip(spelled, chunks, unbound, others, strict=True)
    return [shared(f"{side} half {at}", either(*own)) for at, own in enumerate(ways)]


def _with_last_axis_as(x: Node, *extents: int) -> Node:
    leading = op("starred", op("item", op("shape", x), slice(None, -1)))
    return either(op("reshape", x, op("unpacked", leading, *extents)), op("unflatten", x, -1, extents))


def _neighbours(side: str, x: Node) -> list[Node]:
    unbound = _sides_of(side, "pairs", op("unbind", _with_last_axis_as(x, -1, 2), -1))
    sliced = [op("item", x, anything(f"{side}_{name}")) for name in ("even_index", "odd_index")]
    return [either(*ways) for ways in zip(unbound, sliced, strict=True)]


def _merged(side: str, pairs: Node, x: Node) -> Node:
    """The last two axes as one."""
    of_five = _tagged(side, op("flatten", pairs, 3, -1), needs_four_axes=True)
    return either(op("flatten", pairs, -2, -1), of_five, op("reshape", pairs, op("shape", x)))


def _rotated(side: str, x: Node) -> Node:
    (low, high), (even, odd) = _halves(side, x), _neighbours(side, x)
    partners = either(
        op("cat", op("neg", high), low, either(-1, 3)),
        _tagged(side, _merged(side, op("stack", op("neg", odd), even, -1), x), interleaved=True),
    )
    by_halves = op("cat", low * COS - high * SIN, high * COS + low * SIN, either(-1, 3))
    first, second = even * COS - odd * SIN, odd * COS + even * SIN
    evens = either((..., slice(None, None, 2)), (..., slice(0, None, 2)))
    filled = op("filled", op("filled", op("empty_like", x), evens, first), (..., slice(1, None, 2)), second)
    stacked = _tagged(side, _merged(side, op("stack", first, second, -1), x), is_dense=True)
    as_complex = op("as_real", op("as_complex", _with_last_axis_as(x, -1, 2)) * anything("turns"))
    return either(
        in_order(x * COS + partners * SIN),
        _tagged(side, in_order(partners * SIN + x * COS), is_dense=True),
        _tagged(side, by_halves, is_dense=True, has_half_tables=True),
        _tagged(side, either(filled, stacked), interleaved=True, has_half_tables=True),
        _tagged(side, _merged(side, as_complex, x), interleaved=True),
    )


def _embedded(side: str, normalises: bool) -> Node:
    heads = _heads(side, normalises)
    part = shared(f"{side} part", op("item", heads, anything(f"{side}_part_index")))
    rest = op("item", heads, anything(f"{side}_rest_index"))
    return either(
        _tagged(side, op("cat", _rotated(side, part), rest, either(-1, 3)), is_dense=True), _rotated(side, heads)
    )


def _source(side: str, found: dict[str, Any]) -> Source:
    return Source(**{name[2:]: value for name, value in found.items() if name[:2] == f"{side}_"})


@fusion("rotary embedding", beside(_embedded("k", False), "first", _embedded("q", False)), only_reads=_HEADS)
@fusion("norm + rotary embedding", beside(_embedded("k", True), "first", _embedded("q", True)))
def _on_both(kit: Any, layer: Any, dtype: Any, first_dtype: Any, wants_first: bool, **found: Any) -> Any:
    results = embed(kit, [_source("q", found), _source("k", found)], dtype, found) if first_dtype == dtype else None
    if results is None:
        return None
    return (results[1], results[0]) if wants_first else results[1]


@fusion("rotary embedding", _embedded("q", False), only_reads=_HEADS)
@fusion("norm + rotary embedding", _embedded("q", True))
def _on_one(kit: Any, layer: Any, dtype: Any, **found: Any) -> Any:
    results = embed(kit, [_source("q", found)], dtype, found)
    return None if results is None else results[0]
