"""The rotary embeddings: their formula and their cases."""

import functools
import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.ops.common import BAD_EPSILONS, NOT_FINITE
from tests.oracle.autodiff import Bounded, Variable
from tests.oracle.spec import Spec


class Shape(NamedTuple):
    batch: int
    positions: int
    heads: int
    k_heads: int
    depth: int
    rotary: int
    table: str = "S"  # the leading axes of cos and sin: "S", "1S" or "BS"


def _joined(first, second):
    """Along the last axis."""
    width, parts = first.shape[-1], (first.data, second.data)
    data = Bounded(*(np.concatenate([getattr(part, field) for part in parts], -1) for field in ("value", "size")))
    return Variable(
        data,
        [
            (first, lambda grad: grad.rearranged(lambda array: array[..., :width])),
            (second, lambda grad: grad.rearranged(lambda array: array[..., width:])),
        ],
    )


def _reference(
    mask,
    q,
    cos,
    sin,
    k=None,
    q_weight=None,
    k_weight=None,
    *,
    normalises,
    layout,
    interleaved=False,
    eps=1e-5,
    weight_offset=0.0,
    out_dtype=None,
):
    rotary = cos.shape[-1]
    columns = np.arange(rotary)
    partners = columns ^ 1 if interleaved else np.roll(columns, rotary // 2)
    signs = np.where(columns < partners, -1.0, 1.0)

    def for_heads(table):
        padded = table.reshape((1,) * (4 - len(table.shape)) + table.shape)
        return padded.moveaxis([0, 1, 2], [layout.index(letter) for letter in "HBS"])

    def embedded(x, weight):
        if normalises:
            x = x * ((x * x).mean(3) + eps) ** -0.5
            x = x if weight is None else x * (weight + weight_offset)
        return _joined(x[..., :rotary] * for_heads(cos) + x[..., partners] * signs * for_heads(sin), x[..., rotary:])

    return [(embedded(x, w), out_dtype or x.dtype) for x, w in ((q, q_weight), (k, k_weight)) if x is not None]


def _tensor_shapes(weights, shape, options):
    shape = Shape(*shape)
    extents = {"B": shape.batch, "S": shape.positions, "D": shape.depth, "1": 1}

    def heads(count):
        return tuple((extents | {"H": count})[letter] for letter in options["layout"])

    table = (*(extents[letter] for letter in shape.table), shape.rotary)
    tensors = {"q": heads(shape.heads), "k": heads(shape.k_heads), "cos": table, "sin": table}
    return tensors | dict.fromkeys(weights, (shape.depth,))


def _shape_like(shape):
    batch, depth = shape[0] if len(shape) > 2 else 1, shape[-1]
    rows = math.prod(shape[:-1]) // batch
    heads = 8 if rows >= 64 else 2
    return Shape(batch, max(rows // heads, 1), heads, heads // 2, depth, depth // 2 * 2)


class RopeSpec(Spec):
    def draw(self, rng, shape, options, dtype_of, without):
        return super().draw(rng, shape, options, dtype_of, {*without, *["k_weight"] * ("k" in without)})


def _lower(case):
    options = dict(case.options)
    return f"{case.spec.name}_{options.pop('layout').lower()}", options


def _meet_checks(drawer, known):
    if drawer.rng.random() < 0.5:
        known["depth"] = (16 * drawer.rng.randint(1, 9),)
    known["rotary"] = (drawer.rng.choice([known["depth"][0], known["depth"][0] // 2]) // 2 * 2,)


def _meet_checks_of_append(drawer, known):
    _meet_checks(drawer, known)
    known["normalises"] |= drawer.rng.random() < 0.6  # which a weight needs


@st.composite
def _random_shapes(draw):
    step = draw(st.sampled_from([2, 8, 16]))
    rotary, rest = step * draw(st.integers(0, 9)), draw(st.sampled_from([0, 0, 1, step, 3 * step]))
    extents = [draw(st.integers(low, high)) for low, high in ((1, 3), (1, 9), (1, 9), (0, 5))]
    return Shape(*extents, rotary + rest, rotary, draw(st.sampled_from(["S", "1S", "BS"])))


SHAPES = (
    Shape(2, 5, 4, 2, 32, 32, "BS"),
    Shape(3, 2, 3, 1, 7, 4),
    Shape(2, 19, 14, 2, 64, 64, "1S"),
    Shape(1, 1, 5, 3, 128, 32),
    Shape(2, 7, 3, 3, 72, 72),  # whole chunks of 4 elements, but not of 8
    Shape(1, 9, 2, 5, 80, 32, "BS"),  # a head's lanes are no power of two
    Shape(2, 3, 2, 1, 96, 24),
    Shape(1, 3, 4, 1, 512, 512),
    Shape(1, 2, 1, 1, 1, 0),
    Shape(1, 2, 2, 1, 1040, 1024),  # more than a warp holds
)
LARGE_SHAPES = {
    "cpu": (Shape(1, 66_000, 1, 1, 2, 2), Shape(3, 150, 6, 2, 64, 48, "BS"), Shape(66_000, 1, 1, 1, 4, 2)),
    "cuda": (Shape(1, 70_001, 2, 1, 16, 16), Shape(3, 700, 14, 2, 128, 96, "BS"), Shape(2, 3, 70_001, 1, 6, 4)),
}
LARGE_SHAPES["emulated"] = (Shape(1, 700, 3, 1, 16, 16), Shape(2, 40, 7, 2, 128, 96, "BS"), Shape(2, 3, 301, 1, 6, 4))


def _spec(name, weights=(), variants=(), **fields):
    return RopeSpec(
        name=name,
        reference=functools.partial(_reference, normalises=bool(weights)),
        tensor_shapes=functools.partial(_tensor_shapes, weights),
        shapes=SHAPES,
        empty_shapes=(Shape(0, 3, 2, 1, 8, 8), Shape(2, 0, 2, 1, 8, 8), Shape(2, 3, 0, 2, 16, 16), (2, 3, 2, 1, 0, 0)),
        large_shapes=LARGE_SHAPES,
        shape_strategy=_random_shapes(),
        shape_like=_shape_like,
        optional=("k", *weights),
        constants=dict.fromkeys(("cos", "sin"), lambda table: table),
        own_extents=("k", "cos", "sin"),
        options={"layout": "BSHD"},
        forms=({}, {"layout": "BHSD", "interleaved": True}, {"layout": "SBHD"}),
        variants=({"interleaved": True}, *variants, {"out_dtype": "float32"}, {"out_dtype": "float16"}),
        split_axes=None,
        lower=_lower,
        meet_checks=_meet_checks,
        **fields,
    )


SPECS = (
    _spec("rope", activations_kept=0),
    _spec(
        "rmsnorm_rope",
        ("q_weight", "k_weight"),
        ({"eps": 0.5}, {"weight_offset": 1.0}),
        bad_options={"eps": BAD_EPSILONS, "weight_offset": NOT_FINITE},
        activations_kept=1.5,
    ),
    Spec("rope_append", None, None, generic=False, meet_checks=_meet_checks_of_append),
)
