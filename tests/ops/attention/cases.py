"""attention and fused_self_attention: their formula and their cases. A shape is (B, H, Sq, Sk, D)."""

import functools
import math
import zlib
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.ops.attention import oracle
from tests.ops.common import BAD_SHARES, DROPOUT_OPTIONS, DROPOUT_VARIANTS, NOT_FINITE
from tests.oracle.arrays import Array, random_array
from tests.oracle.autodiff import Bounded, Variable
from tests.oracle.spec import Case, Spec

LAYOUTS = ("BSHD", "SBHD", "BHSD")
PACKED_LAYOUTS = ("BSHD", "SBHD")
EXTRAS = ("bias", "relative_bias", "sinks", "key_lengths", "masked_out")
CONSTANTS = ("key_lengths", "masked_out")


def to_layout(array, layout):
    return array.transpose(["BHSD".index(axis) for axis in layout])


def from_layout(array, layout):
    return array.transpose([layout.index(axis) for axis in "BHSD"])


def _split_heads(array, heads):
    return array.reshape(*array.shape[:2], heads, array.shape[2] // heads)


def _by_head(qkv, heads):
    """[..., H, 3 * D] from all of q, then k, then v."""
    depth = qkv.shape[-1] if qkv.ndim == 5 else qkv.shape[2] // (3 * heads)
    return qkv.reshape(*qkv.shape[:2], 3, heads, depth).swapaxes(2, 3).reshape(*qkv.shape[:2], heads, 3 * depth)


def _by_part(qkv, shape):
    """The reverse."""
    depth = qkv.shape[3] // 3
    return qkv.reshape(*shape[:2], qkv.shape[2], 3, depth).swapaxes(2, 3).reshape(shape)


def _merge_heads(array):
    return array.reshape(*array.shape[:2], array.shape[2] * array.shape[3])


def oracle_settings(mask, on_gpu, p=0.0, training=True, **arguments):
    """A call's tensors, and its other arguments as the oracle takes them."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Variable)}
    options = {name: value for name, value in arguments.items() if name not in tensors}
    return tensors, options | {"narrow_products": on_gpu, "p": p if training else 0, "mask": mask}


def _reference(mask, *, layout, on_gpu=False, num_heads=None, by_head=True, **arguments):
    """The declared op takes a packed projection with its heads on an axis of their own, and the function without."""
    tensors, settings = oracle_settings(mask, on_gpu, **arguments)
    values, main = {name: tensor.data.value for name, tensor in tensors.items()}, next(iter(tensors.values()))
    is_merged = len(main.shape) == 3

    def unpacked(array):
        return from_layout(_split_heads(array, num_heads) if is_merged else array, layout)

    def as_given(array):
        return _merge_heads(to_layout(array, layout)) if is_merged else to_layout(array, layout)

    if not num_heads:
        operands = [unpacked(values[name]) for name in "qkv"]
    else:
        qkv = unpacked(values["qkv"]) if by_head else from_layout(_by_head(values["qkv"], num_heads), layout)
        operands = np.split(qkv, 3, -1)

    def as_operand(array):
        return as_given(array) if by_head else _by_part(to_layout(array, layout), main.shape)

    y, backward = oracle.attention(*operands, main.dtype, **settings, **{name: values.get(name) for name in EXTRAS})

    @functools.cache
    def gradients(incoming):
        grads = backward(incoming.rearranged(unpacked))
        if num_heads:
            parts = [grads.pop(name) for name in "qkv"]
            grads["qkv"] = Bounded(*(np.concatenate([getattr(x, f) for x in parts], -1) for f in ("value", "size")))
        return {name: grad if name in EXTRAS else grad.rearranged(as_operand) for name, grad in grads.items()}

    parents = [(tensors[name], lambda g, name=name: gradients(g)[name]) for name in tensors if name not in CONSTANTS]
    return [(Variable(y.rearranged(as_given), parents), main.dtype)]


def _with_an_axis_of_heads(case):
    def split(array):
        is_merged = len(array.shape) == 3
        return replace(array, values=_split_heads(array.values, case.options["num_heads"])) if is_merged else array

    qkv, heads = case.tensors["qkv"], case.options["num_heads"]
    if not case.options.get("by_head", True) and len(qkv.shape) == 3:
        qkv = replace(qkv, values=qkv.values.reshape(*qkv.shape[:2], 3, heads, qkv.shape[2] // (3 * heads)))
    return replace(case.with_tensors(qkv=split(qkv)), grads=tuple(map(split, case.grads)))


def attributes(case):
    options = {name: value for name, value in case.options.items() if name not in ("layout", "num_heads", "by_head")}
    options = {name: value for name, value in options.items() if value is not None or name == "seed"}
    return options | ({"has_scale": True} if "scale" in options else {})


def _lower(case):
    name = case.spec.name.removeprefix("fused_") if case.options.get("by_head", True) else "joined_attention"
    return f"{name}_{case.options['layout'].lower()}", attributes(case)


def value_depth_for(depth):
    """Two of the generic shapes give v a head size of its own."""
    return {20: 12, 7: 40}.get(depth, depth)


def _as_shares(normal):
    """The first sample has all the keys, and others a half, a third and so on."""
    return Array(1 / np.arange(1.0, normal.values.size + 1))


class _PaddedSpec(Spec):
    def draw(self, rng, shape, *others):
        tensors = super().draw(rng, shape, *others)
        if "key_lengths" in tensors:
            tensors["key_lengths"] = Array(np.floor(tensors["key_lengths"].values * shape[3]), "int32")
        return tensors


def _tensor_shapes(shape, options):
    """The mask lacks the axis of heads, and the bias that of the batch. Four heads make two groups."""
    batch, heads, queries, keys, depth = shape

    def operand(*extents):
        return tuple(extents["BHSD".index(axis)] for axis in options["layout"])

    if "num_heads" in options:
        operands = {"qkv": (*operand(batch, heads, queries, depth)[:2], heads * 3 * depth)}
    else:
        kv_heads = 2 if heads == 4 else heads
        k, v = (operand(batch, kv_heads, keys, each) for each in (depth, value_depth_for(depth)))
        operands = {"q": operand(batch, heads, queries, depth), "k": k, "v": v}
    extras = (1, heads, queries, keys), (heads, max(queries + keys - 1, 0)), (heads,), (batch,), (batch, 1, 1, keys)
    return operands | dict(zip(EXTRAS, extras, strict=True))


def _shape_like(shape):
    *leading, rows, width = shape
    return math.prod(leading), 2, min(rows, 70), min(width, 70), 32


def _square(shape):
    batch, heads, _, keys, depth = shape
    return batch, heads, keys, keys, depth


def _mask_probe(packed):
    """With equal logits and v the identity, the result is the mask."""
    v = np.tile(np.eye(64)[:, None], (3, 1, 2, 1))
    parts = [np.zeros(v.shape), np.zeros(v.shape), v]
    tensors = {"qkv": _merge_heads(np.concatenate(parts, -1))} if packed else dict(zip("qkv", parts, strict=True))

    def read_mask(outputs):
        return from_layout(outputs[0].values.reshape(v.shape), "BSHD") > 0

    return {name: Array(values) for name, values in tensors.items()}, read_mask


def _meet_checks(drawer, known):
    if "kv_heads" in known:
        known["heads"] = (known["kv_heads"][0] * drawer.rng.choice([1, 1, 2, 3]),)
    elif "width" in known:
        known["width"] = (3 * known["width"][0],)


def _valid_lengths(rng, op, known):
    if "key_lengths" not in known:
        return {}
    keys = known.get("k", known.get("qkv"))[3 - op.switches["batch_axis"] - op.switches["head_axis"]]
    return {"key_lengths": [rng.randint(0, min(keys, 2**31 - 1)) for _ in range(known["key_lengths"][0])]}


# The GPU has patches of 32 queries by 32 keys, and kernels for head sizes of 32, 64 and 128.
_SHAPES = (
    *((2, 2, 19, 24, 32), (1, 4, 5, 9, 8), (2, 3, 21, 35, 32), (1, 1, 1, 1, 1), (3, 2, 16, 16, 64)),
    *((1, 4, 13, 18, 20), (2, 3, 27, 27, 7), (1, 2, 9, 33, 128)),
)
_EMPTY_SHAPES = (
    (2, 2, 5, 0, 32),
    (0, 2, 5, 6, 32),
    (2, 2, 0, 6, 32),
    (2, 2, 0, 0, 32),
    (2, 2, 5, 6, 0),
    (2, 0, 5, 6, 32),
)
_LARGE_SHAPES = {
    "cpu": ((2, 2, 130, 200, 64),),
    "cuda": ((4, 4, 300, 512, 64), (1, 2, 777, 1031, 128), (9, 3, 200, 197, 32)),
}
_LENGTHS = st.integers(1, 40)
_SHAPE_STRATEGY = st.tuples(st.integers(1, 2), st.integers(1, 4), _LENGTHS, _LENGTHS, st.sampled_from([32, 64, 5, 40]))

SEPARATE = _PaddedSpec(
    name="attention",
    reference=_reference,
    tensor_shapes=_tensor_shapes,
    shapes=_SHAPES,
    empty_shapes=_EMPTY_SHAPES,
    large_shapes=_LARGE_SHAPES,
    shape_strategy=_SHAPE_STRATEGY,
    shape_like=_shape_like,
    optional=EXTRAS,
    constants={
        "masked_out": lambda normal: Array(np.where(normal.values > 1, 1.0, 0.0), "bool"),
        "key_lengths": _as_shares,
    },
    same_dtype=("q", "k", "v"),
    own_extents=("k", "v"),
    broadcasting=("bias", "masked_out"),
    broadcast_shape=lambda shape: shape[:4],
    options=DROPOUT_OPTIONS | {"layout": "BSHD"},
    variants=(
        *DROPOUT_VARIANTS,
        {"scale": 1.0},
        {"scale": 0.0},
        {"scale": -0.5},
        {"causal": True},
        {"window": 3},
        {"softcap": 1.5},
        {"causal": True, "window": 7, "softcap": 0.5},
    ),
    forms=tuple({"layout": layout} for layout in LAYOUTS),
    bad_options={"p": BAD_SHARES, "scale": NOT_FINITE, "window": (-1,), "softcap": (-1.5, *NOT_FINITE)},
    activations_kept=4.125,  # q, k, v, the result, and 8 bytes for each query
    split_axes=None,
    mask_probe=functools.partial(_mask_probe, packed=False),
    gpu_dtypes=("bfloat16", "float16"),
    gpu_reference=functools.partial(_reference, on_gpu=True),
    lower=_lower,
    meet_checks=_meet_checks,
    valid_vectors=_valid_lengths,
)
PACKED = replace(
    SEPARATE,
    name="fused_self_attention",
    shapes=tuple(map(_square, _SHAPES)),
    empty_shapes=((0, 2, 5, 5, 32), (2, 2, 0, 0, 32)),
    large_shapes={device: tuple(map(_square, shapes)) for device, shapes in _LARGE_SHAPES.items()},
    shape_strategy=_SHAPE_STRATEGY.map(_square),
    shape_like=lambda shape: _square(_shape_like(shape)),
    same_dtype=(),
    options=SEPARATE.options | {"num_heads": 2},
    forms=tuple({"layout": layout, "by_head": by_head} for by_head in (True, False) for layout in PACKED_LAYOUTS),
    fit_options=lambda shape, options: {"num_heads": shape[1]},
    activations_kept=4.125 / 3,
    mask_probe=functools.partial(_mask_probe, packed=True),
    as_declared=_with_an_axis_of_heads,
)
SPECS = SEPARATE, PACKED


def case(
    shape, dtype="bfloat16", *, kv_heads=None, value_depth=None, packed=False, bias=None, mask=None, relative=False,
    sinks=False, key_lengths=None, **options,
):  # fmt: skip
    """A random call with just the extras that are named.

    `bias` and `mask` spell their axes: "1HQK" is [1, H, Sq, Sk]. `bias_dtype` is that of both biases and the sinks.
    The rows of k and v past `key_lengths` hold NaN.
    """
    batch, heads, queries, keys, depth = shape
    rng = np.random.default_rng(zlib.crc32(repr(shape).encode()))
    extents = {"B": batch, "H": heads, "Q": queries, "K": keys, "1": 1}
    bias_dtype, value_depth = options.pop("bias_dtype", dtype), value_depth or depth
    options = {"layout": "BSHD", "p": 0.0, "seed": 7} | options

    def operand(heads, length, width):
        values = to_layout(random_array(rng, (batch, heads, length, width), dtype, 0.25).values, options["layout"])
        return Array(_merge_heads(values) if packed else values, dtype)

    if packed:
        assert queries == keys
        tensors, options = {"qkv": operand(heads, keys, 3 * depth)}, options | {"num_heads": heads}
    else:
        tensors = {"q": operand(heads, queries, depth)}
        tensors |= {name: operand(kv_heads or heads, keys, each) for name, each in (("k", depth), ("v", value_depth))}
        for name in "kv" if key_lengths else "":
            for rows, length in zip(from_layout(tensors[name].values, options["layout"]), key_lengths, strict=True):
                rows[:, length:] = np.nan
    if bias is not None:
        tensors["bias"] = random_array(rng, [extents[axis] for axis in bias], bias_dtype)
    if relative:
        tensors["relative_bias"] = random_array(rng, (heads, max(queries + keys - 1, 0)), bias_dtype)
    if sinks:
        tensors["sinks"] = random_array(rng, (heads,), bias_dtype, 2.0)
    wanted = tuple(tensors)
    if key_lengths:
        tensors["key_lengths"] = Array(np.array(key_lengths, float), "int32")
    if mask is not None:
        tensors["masked_out"] = Array(np.array(rng.random([extents[axis] for axis in mask]) < 0.3, float), "bool")
    return Case(PACKED if packed else SEPARATE, tensors, options, (operand(heads, queries, value_depth),), wanted)
