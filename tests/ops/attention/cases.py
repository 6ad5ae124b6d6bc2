"""Calls of attention and fused_self_attention, which fit none of the generic shapes, and their comparison."""

import zlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from tests.ops.attention import oracle as attention_oracle
from tests.oracle.arrays import Array, random_array
from tests.oracle.autodiff import Bounded
from tests.oracle.comparison import Case, assert_matches

LAYOUTS = ("BSHD", "SBHD", "BHSD")
PACKED_LAYOUTS = ("BSHD", "SBHD")
OP_NAMES = {f"attention_{layout.lower()}" for layout in LAYOUTS} | {
    f"self_attention_{layout.lower()}" for layout in PACKED_LAYOUTS
}


def _lower(case):
    options = {name: value for name, value in case.options.items() if name not in ("layout", "num_heads")}
    scale = options.pop("scale", None)
    options |= {} if scale is None else {"scale": scale, "has_scale": True}
    return f"{case.spec.name.removeprefix('fused_')}_{case.options['layout'].lower()}", options


SEPARATE, PACKED = (
    SimpleNamespace(name=name, optional=(), updated=(), lower=_lower) for name in ("attention", "fused_self_attention")
)


def to_layout(array, layout):
    return array.transpose(["BHSD".index(axis) for axis in layout])


def from_layout(array, layout):
    return array.transpose([layout.index(axis) for axis in "BHSD"])


def _split_heads(array, heads):
    return array.reshape(*array.shape[:2], heads, array.shape[2] // heads)


def _merge_heads(array):
    return array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])


def case(shape, dtype="bfloat16", *, kv_heads=None, packed=False, bias=None, mask=None, relative=False, **options):
    """A random call. `shape` is (B, H, Sq, Sk, D).

    `bias` and `mask` spell their axes: "1HQK" is [1, H, Sq, Sk]. `bias_dtype` is that of both biases.
    """
    batch, heads, queries, keys, depth = shape
    rng = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    extents = {"B": batch, "H": heads, "Q": queries, "K": keys, "1": 1}
    bias_dtype = options.pop("bias_dtype", dtype)
    options = {"layout": "BSHD", "p": 0.0, "seed": 7} | options

    def operand(heads, length, width):
        values = to_layout(random_array(rng, (batch, heads, length, width), dtype, 0.25).values, options["layout"])
        return Array(_merge_heads(values) if packed else values, dtype)

    if packed:
        assert queries == keys
        tensors, options = {"qkv": operand(heads, keys, 3 * depth)}, options | {"num_heads": heads}
    else:
        tensors = {"q": operand(heads, queries, depth)}
        tensors |= {name: operand(kv_heads or heads, keys, depth) for name in "kv"}
    if bias is not None:
        tensors["bias"] = random_array(rng, [extents[axis] for axis in bias], bias_dtype)
    if relative:
        tensors["relative_bias"] = random_array(rng, (heads, max(queries + keys - 1, 0)), bias_dtype)
    wanted = tuple(tensors)
    if mask is not None:
        tensors["masked_out"] = Array(np.array(rng.random([extents[axis] for axis in mask]) < 0.3, float), "bool")
    return Case(PACKED if packed else SEPARATE, tensors, options, (operand(heads, queries, depth),), wanted)


def expected(case, narrow_products=False, kept=None):
    """The oracle's (value with its bound, dtype), named as in Result.named."""
    values, options = {name: array.values for name, array in case.tensors.items()}, case.options
    layout, heads, dtype = options["layout"], options.get("num_heads"), case.tensors[case.main].dtype

    def unpacked(array):
        return from_layout(_split_heads(array, heads) if heads else array, layout)

    def as_given(array):
        return _merge_heads(to_layout(array, layout)) if heads else to_layout(array, layout)

    operands = np.split(unpacked(values["qkv"]), 3, -1) if heads else [unpacked(values[name]) for name in "qkv"]
    with np.errstate(all="ignore"):
        answers = attention_oracle.attention(
            *operands,
            unpacked(case.grads[0].values),
            dtype,
            narrow_products=narrow_products,
            **{name: values.get(name) for name in ("bias", "relative_bias", "masked_out")},
            **{name: options.get(name) for name in ("scale", "causal", "seed")},
            p=options["p"] if options.get("training", True) else 0,
            kept=kept,
        )
    parts = [answers[name] for name in "qkv"]
    answers["qkv"] = heads and Bounded(*(np.concatenate([getattr(x, f) for x in parts], -1) for f in ("value", "size")))
    answers = {n: x if n.endswith("bias") else x.rearranged(as_given) for n, x in answers.items() if x}
    grads = {f"grad {name}": (answers[name], case.tensors[name].dtype) for name in case.wanted}
    return {"output 0": (answers["y"], dtype)} | grads


def run(driver, case, **settings):
    """The C ABI takes a packed projection with its heads on an axis of their own."""
    heads = case.options.get("num_heads")
    if driver.framework != "c" or not heads:
        return driver.run(case, **settings)

    def reshaped(array, how, *arguments):
        return replace(array, values=how(array.values, *arguments))

    split = case.with_tensors(qkv=reshaped(case.tensors["qkv"], _split_heads, heads))
    result = driver.run(replace(split, grads=(reshaped(case.grads[0], _split_heads, heads),)), **settings)
    result.outputs = [reshaped(result.outputs[0], _merge_heads)]
    result.grads |= {name: reshaped(grad, _merge_heads) for name, grad in result.grads.items() if name == "qkv"}
    return result


def check(driver, case, kept=None, **settings):
    """Runs the case and compares its output and gradients with the oracle."""
    result = run(driver, case, **settings)
    tensors = {name: (array.shape, array.dtype, array.layout) for name, array in case.tensors.items()}
    answers = expected(case, narrow_products=driver.device != "cpu", kept=kept)
    assert_matches(result, answers, f"{case.spec.name} with {tensors} and {case.options}")
    return result
