"""The quantised ops: random calls, and the shapes that reach each path of the kernels."""

import functools
import itertools
import math
import zlib
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tests.ops.quant_gemm import oracle
from tests.ops.quant_gemm.weights import Kind, Weights
from tests.oracle.arrays import FP8, Array, random_array
from tests.oracle.autodiff import Variable
from tests.oracle.spec import Case, Layer, Spec


class Product(NamedTuple):
    tokens: int
    depth: int
    channels: int


class Routed(NamedTuple):
    """For fused_experts, `depth` is the hidden size and `channels` the inner one."""

    tokens: int
    top_k: int
    experts: int
    depth: int
    channels: int


class Form(NamedTuple):
    activation_bits: int
    kind: Kind

    @property
    def scheme(self):
        return "fp8" if self.kind.fp8 else f"w{self.kind.bits}a{self.activation_bits}"

    def __str__(self):
        kind = self.kind
        words = [f"g{kind.group}"] * bool(kind.group) + ["zeros"] * kind.has_zeros + ["order"] * kind.shuffled
        return "-".join([self.scheme, *words, kind.scale_dtype])


ROW_SHAPES = ((5, 48), (1, 1), (3, 7), (2, 3, 129), (33,), (9, 1000), (3, 4096), (2, 8200), (70, 64))
LARGE_ROW_SHAPES = {"cpu": ((700, 300), (3, 40_001)), "cuda": ((70_000, 8), (700, 4096), (37, 14336), (3, 140_001))}

# The CPU has slabs of 16 channels, tiles of up to 12 rows, blocks of 96 and batches of 192.
PRODUCTS = tuple(
    itertools.starmap(
        Product,
        [(5, 48, 24), (1, 33, 17), (1, 1, 1), (2, 384, 32), (3, 400, 19), (17, 129, 130), (33, 256, 40), (70, 144, 9)],
    )
)
# The GPU has tiles of 128 channels by 16 to 256 rows and steps of 128, and its copy engine wants depths in 16s.
LARGE_PRODUCTS = {
    "cpu": (*(Product(rows, 300, 35) for rows in range(1, 14)), Product(97, 1030, 50), Product(400, 130, 200)),
    "cuda": (
        *(Product(1, 8192, 256), Product(16, 4112, 384), Product(33, 2048, 130), Product(64, 1040, 1000)),  # splits
        *(Product(129, 1024, 256), Product(250, 8192, 520), Product(257, 384, 2100), Product(300, 4099, 200)),
        *(Product(2200, 272, 520), Product(1100, 256, 3584)),  # panels, pairs, and more tiles than blocks
        Product(70_000, 16, 8),
    ),
}

ROUTED = tuple(
    itertools.starmap(
        Routed,
        [(5, 2, 3, 160, 24), (1, 1, 1, 1, 1), (1, 3, 4, 384, 17), (7, 1, 9, 33, 130), (20, 2, 2, 130, 9)],
    )
)
# The GPU routes up to 4,096 slots in one block.
LARGE_ROUTED = {
    "cpu": (
        *(Routed(1, 2, 3, 8400, 20), Routed(40, 2, 13, 260, 33), Routed(150, 3, 2, 140, 40)),
        Routed(300, 2, 300, 40, 5),
    ),
    "cuda": (
        *(Routed(1, 2, 3, 4096, 256), Routed(12, 2, 4, 2080, 136), Routed(70, 4, 6, 512, 256)),  # splits
        *(Routed(450, 2, 3, 384, 250), Routed(2300, 1, 1, 144, 256), Routed(280, 2, 4, 130, 2100)),  # pairs and panels
        *(Routed(2048, 2, 5, 48, 40), Routed(1366, 3, 60, 160, 24), Routed(90, 8, 1100, 40, 8)),
        Routed(33_000, 2, 7, 16, 3),
    ),
}

_NARROW_KINDS = (
    *(Kind(4, 128, True, False, "float16"), Kind(4, 32, False, True, "bfloat16"), Kind(4, 0, False, False, "float32")),
    *(Kind(4, 64, True, True, "float32"), Kind(4, 0, True, False, "float16"), Kind(4, 32, True, False, "bfloat16")),
    *(Kind(4, 64, False, False, "float16"), Kind(4, 128, False, True, "float32")),
)
_WIDE_KINDS = Kind(8), Kind(8, scale_dtype="bfloat16"), Kind(8, scale_dtype="float16")
# For each op, every group size with and without zero points, and every dtype of scale.
FORMS = {
    "w8a8": tuple(Form(8, kind) for kind in _WIDE_KINDS),
    "w4a8": tuple(Form(8, kind) for kind in _NARROW_KINDS),
    "w4a16": tuple(Form(16, kind) for kind in _NARROW_KINDS),
    "fp8": tuple(
        Form(8, kind._replace(group=group, fp8=True)) for kind, group in zip(_WIDE_KINDS, (128, 0, 128), strict=True)
    ),
}


def _values(variable):
    return None if variable is None else variable.data.value


def _quantize(mask, x, dtype="int8"):
    quanta, scale = oracle.quantize(_values(x), dtype == FP8)
    return [(Variable(quanta), dtype), (Variable(scale), "float32")]


def _dense(mask, a, b, scale_a, scale_b, out_dtype, bias=None):
    return [(Variable(oracle.dense(*map(_values, (a, b, scale_a, scale_b, bias)))), out_dtype)]


def _linear(mask, b, **others):
    return _dense(mask, b=Variable(_values(b).T), **others)


def _int8_rows(mask, a, scale_a, experts, topk_ids, out_dtype, topk_weights=None):
    y = oracle.routed(a.data, scale_a.data, experts, _values(topk_ids), _values(topk_weights))
    return [(Variable(y), out_dtype)]


def _float_rows(mask, x, experts, topk_ids, topk_weights=None):
    return [(Variable(oracle.routed(x.data, None, experts, _values(topk_ids), _values(topk_weights))), x.dtype)]


def _fp8_rows(mask, x, experts, topk_ids, topk_weights=None, on_gpu=False):
    y = oracle.routed(*oracle.quantize(_values(x), True), experts, _values(topk_ids), _values(topk_weights), on_gpu)
    return [(Variable(y), x.dtype)]


def _packed_linear(mask, x, weight, activation_bits, bias=None, on_gpu=False):
    y = oracle.linear(_values(x), x.dtype, weight, _values(bias), activation_bits, on_gpu)
    to_x = functools.partial(oracle.linear_gradient, weights=weight, weight_dtype=x.dtype if on_gpu else "float32")
    return [(Variable(y, [(x, to_x)]), x.dtype)]


def _packed_gemm(mask, a, scale_a, weight, out_dtype, bias=None, on_gpu=False):
    return [(Variable(oracle.dense_packed(a.data, scale_a.data, weight, _values(bias), on_gpu)), out_dtype)]


def _block(mask, x, w1, w2, topk_weights, topk_ids, activation_bits, on_gpu=False):
    y = oracle.block(_values(x), x.dtype, w1, w2, _values(topk_weights), _values(topk_ids), activation_bits, on_gpu)
    return [(Variable(y), x.dtype)]


def _lower(case):
    arguments = {}
    for name, value in case.options.items():
        prefix = "" if name in ("experts", "weight") else f"{name}_"
        arguments |= value.lowered(prefix) if isinstance(value, Weights) else {name: value}
    has_fp8 = any(isinstance(each, Weights) and each.kind.fp8 for each in case.options.values())
    if has_fp8 and not case.spec.name.endswith("_fp8"):
        arguments["fp8"] = True
    return case.spec.name, arguments


_LIKELY = {"activation_bits": (8, 16), "bits": (4, 4, 8), "group_size": (0, 32, 64, 128), "scale_dtype": (1, 2, 3)}
_LIKELY |= {"pack_version": (1,)}


def _meet_checks_of_experts(drawer, known):
    (depth,) = known["depth"]
    if "bits" in known:
        known |= {"in_channels": depth, "own_slots": drawer.rng.choice([(), known.get("top_k")])}
    else:
        known |= {"w1_in_channels": depth, "w2_out_channels": depth, "w1_out_channels": 2 * known["w2_in_channels"]}
    is_fp8 = known.get("fp8") or drawer.forward.switches.get("fp8")
    for prefix in ("", "w1_", "w2_"):
        if f"{prefix}bits" in known and (is_fp8 or known[f"{prefix}bits"] == 8):
            group_size = drawer.rng.choice([0, 128]) if is_fp8 else 0
            known |= {
                f"{prefix}bits": 8,
                f"{prefix}group_size": group_size,
                f"{prefix}has_zero_points": False,
                "activation_bits": 8,
            }


# The functions below make the calls.
_spec = functools.partial(Spec, tensor_shapes=None, generic=False, lower=_lower)


def _experts_spec(name, reference, layer):
    has_own_errors = reference not in (_int8_rows, _float_rows)
    gpu_reference = functools.partial(reference, on_gpu=True) if has_own_errors else None
    hints = {"likely_attributes": _LIKELY, "meet_checks": _meet_checks_of_experts}
    return _spec(name, reference, gpu_reference=gpu_reference, layers=(Layer(layer),), **hints)


QUANTIZE, GEMM = _spec("quantize_per_token", _quantize), _spec("gemm_w8a8", _dense)
LINEAR = _spec("linear_w8a8", _linear, layers=(Layer("W8A8Linear"),))
PACKED_LINEAR = _experts_spec("quantized_linear", _packed_linear, "QuantizedLinear")
BLOCK = _experts_spec("fused_experts", _block, "FusedExperts")
MOE = {
    name: _experts_spec(f"moe_gemm_{name}", {"w4a16": _float_rows, "fp8": _fp8_rows}.get(name, _int8_rows), "MoEGemm")
    for name in FORMS
}
PACKED_GEMM = _experts_spec("quantized_gemm", _packed_gemm, "QuantizedLinear")
PACKED_GEMM_FP8 = replace(PACKED_GEMM, name="quantized_gemm_fp8", called="quantized_gemm")
SPECS = QUANTIZE, GEMM, LINEAR, PACKED_LINEAR, PACKED_GEMM, PACKED_GEMM_FP8, *MOE.values(), BLOCK


def _generator(*seeds):
    return np.random.default_rng(zlib.crc32(repr(seeds).encode()))


def _int8(rng, shape, layout="dense"):
    return Array(rng.integers(-128, 128, shape, np.int8), "int8", layout)


def _scales(rng, shape, size, dtype):
    return Array.of(rng.uniform(0.5, 2, shape) * size, dtype)


def _routing(rng, problem, id_dtype, weight_dtype):
    """About one slot in ten has no expert, if there are ten."""
    shape = problem.tokens, problem.top_k
    ids = rng.integers(0, problem.experts, shape) if problem.experts else np.full(shape, oracle.NO_EXPERT)
    ids.flat[rng.integers(0, max(ids.size, 1), ids.size // 10)] = oracle.NO_EXPERT
    tensors = {"topk_ids": Array.of(ids, id_dtype)}
    return tensors | ({"topk_weights": _scales(rng, shape, 0.5, weight_dtype)} if weight_dtype else {})


def quantize_case(shape=ROW_SHAPES[0], dtype="float32"):
    rng = _generator(shape)
    x = rng.standard_normal(shape) * 2.0 ** rng.integers(-8, 8, (*shape[:-1], 1))
    return Case(QUANTIZE, {"x": Array.of(x, dtype)}, {}, (None, None), ())


def dense_case(problem=PRODUCTS[0], dtype="float32", scale_dtype="float32", bias_dtype="float32", scale_shapes=None):
    """`b` is the view weight.T. There is no bias if its dtype is None."""
    rng, (tokens, depth, channels) = _generator(problem), problem
    shape_a, shape_b = scale_shapes or ((tokens, 1), (1, channels))
    tensors = {
        "a": _int8(rng, (tokens, depth)),
        "b": _int8(rng, (depth, channels), "transposed"),
        "scale_a": _scales(rng, shape_a, 1 / 64, scale_dtype),
        "scale_b": _scales(rng, shape_b, 1 / 64 / math.sqrt(depth + 1), scale_dtype),
    }
    bias = {"bias": random_array(rng, (channels,), bias_dtype)} if bias_dtype else {}
    return Case(GEMM, tensors | bias, {"out_dtype": dtype}, (None,), ())


def as_linear(case):
    return replace(case.with_tensors(b=Array(case.tensors["b"].values.T, "int8")), spec=LINEAR)


def linear_case(form, problem=PRODUCTS[0], dtype="float32", bias_dtype="float32", leading=None):
    """`leading` is the axes that stand for the tokens. There is no bias if its dtype is None."""
    rng, (tokens, depth, channels) = _generator(problem, form), problem
    leading = (tokens,) if leading is None else leading
    options = {"weight": Weights.random(rng, (1, channels, depth), form.kind), "activation_bits": form.activation_bits}
    tensors = {"x": random_array(rng, (*leading, depth), dtype)}
    tensors |= {"bias": random_array(rng, (channels,), bias_dtype)} if bias_dtype else {}
    return Case(PACKED_LINEAR, tensors, options, (random_array(rng, (*leading, channels), dtype),), ("x",))


def packed_gemm_case(form, problem=PRODUCTS[0], dtype="float32", bias_dtype="float32", leading=None):
    """As linear_case, of rows that are quantised already."""
    linear = linear_case(form, problem, dtype, bias_dtype, leading)
    tensors, fp8 = dict(linear.tensors), form.kind.fp8
    codes, scale = oracle.quantize(tensors.pop("x").values, fp8)
    rows = {"a": Array(np.float64(codes.value), FP8 if fp8 else "int8"), "scale_a": Array.of(scale.value)}
    options = {"weight": linear.options["weight"], "out_dtype": dtype}
    return Case(PACKED_GEMM_FP8 if fp8 else PACKED_GEMM, rows | tensors, options, (None,), ())


def moe_case(form, problem=ROUTED[0], dtype="float32", own_rows=False, id_dtype="int32", weight_dtype="float32"):
    """With `own_rows` each slot has a row. There are no topk_weights if their dtype is None."""
    rng = _generator(problem, form)
    options = {"experts": Weights.random(rng, (problem.experts, problem.channels, problem.depth), form.kind)}
    leading = problem[: 2 if own_rows else 1]
    if form.activation_bits == 8 and not form.kind.fp8:
        scale_a = _scales(rng, (*leading, 1), 1 / 64, weight_dtype or "float32")
        tensors, options["out_dtype"] = {"a": _int8(rng, (*leading, problem.depth)), "scale_a": scale_a}, dtype
    else:
        tensors = {"x": Array.of(rng.standard_normal((*leading, problem.depth)), dtype)}
    spec = MOE[form.scheme]
    return Case(spec, tensors | _routing(rng, problem, id_dtype, weight_dtype), options, (None,), ())


def block_case(form, problem=ROUTED[0], dtype="float32", second=None, id_dtype="int32", weight_dtype="float32"):
    """`second` is the Kind of w2, if it differs."""
    rng, (tokens, _, experts, hidden, inner) = _generator(problem, form), problem
    options = {
        "w1": Weights.random(rng, (experts, 2 * inner, hidden), form.kind),
        "w2": Weights.random(rng, (experts, hidden, inner), second or form.kind),
        "activation_bits": form.activation_bits,
    }
    x = Array.of(rng.standard_normal((tokens, hidden)), dtype)
    return Case(BLOCK, {"x": x} | _routing(rng, problem, id_dtype, weight_dtype), options, (None,), ())


def with_values(case, **values):
    """Each replaces a tensor's values, and is broadcast to its shape."""
    changed = {
        name: Array.of(np.broadcast_to(value, case.tensors[name].shape), case.tensors[name].dtype)
        for name, value in values.items()
    }
    return case.with_tensors(**{name: array.laid_out(case.tensors[name].layout) for name, array in changed.items()})


def laid_out(case, layout):
    return case.with_tensors(**{name: array.laid_out(layout) for name, array in case.tensors.items()})
