"""attention_varlen's cases. A shape is (samples, H, the most queries, the most keys, D)."""

import functools
import zlib
from dataclasses import fields

import numpy as np

from tests.ops.attention import oracle
from tests.ops.attention.cases import SEPARATE, attributes, oracle_settings, value_depth_for
from tests.ops.common import DROPOUT_OPTIONS
from tests.oracle.arrays import Array, random_array
from tests.oracle.autodiff import Variable
from tests.oracle.spec import Case, Spec

STARTS = ("q_starts", "k_starts")


def _reference(mask, *, max_q, on_gpu=False, **arguments):
    tensors, settings = oracle_settings(mask, on_gpu, **arguments)
    values, dtype = {"sinks": None} | {name: x.data.value for name, x in tensors.items()}, tensors["q"].dtype
    y, backward = oracle.attention_varlen(**values, dtype=dtype, **settings)
    gradients = functools.cache(backward)
    parents = [(x, lambda g, name=name: gradients(g)[name]) for name, x in tensors.items() if name not in STARTS]
    return [(Variable(y, parents), dtype)]


def starts_of(lengths, first=0):
    return Array(np.cumsum([first, *lengths], dtype=float), "int32")


def _lengths(shape):
    """Of the queries and of the keys. The first sample is the longest, the third has no queries, the fourth no keys."""
    samples, _, queries, keys, _ = shape
    thirds = ((queries, (3, 2, 0, 1)), (keys, (3, 2, 1, 0)))
    return [[most * shares[sample % 4] // 3 for sample in range(samples)] for most, shares in thirds]


def _tensor_shapes(shape, options):
    samples, heads, _, _, depth = shape
    (queries, keys), kv_heads = map(sum, _lengths(shape)), 2 if heads == 4 else heads
    operands = {
        "q": (queries, heads, depth),
        "k": (keys, kv_heads, depth),
        "v": (keys, kv_heads, value_depth_for(depth)),
    }
    return operands | dict.fromkeys(STARTS, (samples + 1,)) | {"sinks": (heads,)}


class _VarlenSpec(Spec):
    def draw(self, rng, shape, *others):
        return super().draw(rng, shape, *others) | dict(zip(STARTS, map(starts_of, _lengths(shape)), strict=True))


def _mask_probe():
    """With equal logits and v the identity, the result is the mask."""
    v = np.tile(np.eye(64)[:, None], (3, 2, 1))
    tensors = {"q": Array(0 * v), "k": Array(0 * v), "v": Array(v)} | dict.fromkeys(STARTS, starts_of([64] * 3))
    return tensors, lambda outputs: outputs[0].values.swapaxes(0, 1) > 0


def _valid_starts(rng, op, known):
    def starts(name):
        tokens, longest = min(known[name][0], 2**31 - 1), known[f"max_{name}"]
        steps = [rng.randint(0, 1), *(rng.randint(0, min(longest, tokens)) for _ in range(known["q_starts"][0] - 1))]
        return np.minimum(np.cumsum(steps), tokens).tolist()

    return {f"{name}_starts": starts(name) for name in "qk"}


VARLEN = _VarlenSpec(
    **{field.name: getattr(SEPARATE, field.name) for field in fields(Spec)}
    | {
        "name": "attention_varlen",
        "reference": _reference,
        "gpu_reference": functools.partial(_reference, on_gpu=True),
        "tensor_shapes": _tensor_shapes,
        "shapes": (SEPARATE.shapes[0], (2, 4, 2, 5, 2), (5, 2, 9, 11, 16), *SEPARATE.shapes[2:]),
        "optional": ("sinks",),
        "constants": dict.fromkeys(STARTS, lambda normal: normal),
        "own_extents": ("k", "v", "q_starts"),
        "broadcasting": (),
        "options": DROPOUT_OPTIONS | {"max_q": 64, "max_k": 64},
        "fit_options": lambda shape, options: {"max_q": shape[2], "max_k": shape[3]},
        "bad_options": SEPARATE.bad_options | {"max_q": (-1,), "max_k": (-1,)},
        "forms": ({},),
        "valid_vectors": _valid_starts,
        "mask_probe": _mask_probe,
        "lower": lambda case: ("attention_varlen", attributes(case)),
    }
)
SPECS = (VARLEN,)


def varlen_case(
    queries, keys=None, *, heads=2, kv_heads=None, depth=32, value_depth=None, dtype="bfloat16", sinks=False,
    stray=(0, 0), **options,
):  # fmt: skip
    """A random call on samples of these lengths, with `stray` tokens of NaN before them and after."""
    keys, value_depth = queries if keys is None else keys, value_depth or depth
    rng = np.random.default_rng(zlib.crc32(repr((queries, keys)).encode()))

    def operand(lengths, heads, width):
        values = random_array(rng, (sum(lengths), heads, width), dtype, 0.25).values
        return Array(np.pad(values, (stray, (0, 0), (0, 0)), constant_values=np.nan), dtype)

    tensors = {"q": operand(queries, heads, depth)}
    tensors |= {name: operand(keys, kv_heads or heads, each) for name, each in (("k", depth), ("v", value_depth))}
    tensors |= {"sinks": random_array(rng, (heads,), "float32", 2.0)} if sinks else {}
    starts = {name: starts_of(lengths, stray[0]) for name, lengths in zip(STARTS, (queries, keys), strict=True)}
    options = {"max_q": max(queries), "max_k": max(keys), "p": 0.0, "seed": 7} | options
    return Case(VARLEN, tensors | starts, options, (operand(queries, heads, value_depth),), tuple(tensors))
