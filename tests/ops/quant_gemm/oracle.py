"""The quantised ops in float64, whose sums of integers are exact, with bounds on what float32 may add."""

import math

import numpy as np

from tests.oracle.arrays import FP8_MAGNITUDES, last_place, round_to
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded

NO_EXPERT = -1
LARGEST_QUANTUM = 127
STEEPEST_SILU = 1.1
MOST_ROWS_ON_EXACT_WEIGHTS = 128
FP8_LAST_PLACE, FP8_INSTRUCTION_DEPTH, FP8_STEP = 2.0**-13, 32, 128


def _quanta(ratios):
    return np.rint(np.clip(ratios, -LARGEST_QUANTUM, LARGEST_QUANTUM))


def nearest_fp8(ratios):
    """A tie goes to the even code."""
    middles, magnitudes = (FP8_MAGNITUDES[1:] + FP8_MAGNITUDES[:-1]) / 2, np.abs(ratios)
    lower, upper = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    return np.copysign(FP8_MAGNITUDES[np.where(lower % 2, upper, lower)], ratios)


def _grid(fp8):
    return (FP8_MAGNITUDES[-1], nearest_fp8) if fp8 else (LARGEST_QUANTUM, _quanta)


def quantize(x, fp8=False):
    """In float32, whose divisions every device rounds alike, so that the result is exact."""
    x, (limit, rounded) = np.float32(x), _grid(fp8)
    largest = np.abs(x).max(-1, initial=0, keepdims=True)
    scale = np.where(np.isfinite(largest), largest / np.float32(limit), np.float32(np.nan))
    return Bounded(np.where(scale > 0, rounded(x / scale), 0)), Bounded(scale)


def dense(a, b, scale_a, scale_b, bias):
    product = Bounded.rounded(a @ b, 0) * Bounded(scale_b) * Bounded(scale_a)
    return product if bias is None else product + Bounded(bias)


def _lost_by_hopper(a, b):
    """A bound on what Hopper's FP8 product cuts off a @ b, as the DeepSeek-V3 report describes it in section 3.5.2.

    An instruction aligns 32 products and the running sum to the largest of them, and truncates each to 14 bits of that.
    It truncates its result to 14 bits too. The kernel begins a new sum after four. Within such a step this is the worst
    case, except that the products' 2-norm stands for their largest. The steps' errors have either sign, so they add in
    squares.
    """
    squares = 0
    for step in range(0, len(b), FP8_STEP):
        total = places = 0
        for first in range(step, min(step + FP8_STEP, len(b)), FP8_INSTRUCTION_DEPTH):
            left, right = a[:, first : first + FP8_INSTRUCTION_DEPTH], b[first : first + FP8_INSTRUCTION_DEPTH]
            largest = np.maximum(np.sqrt(left**2 @ right**2), np.abs(total))
            total = total + left @ right
            places = places + (len(right) - (first == step)) * largest + np.abs(total)  # the largest loses nothing
        squares = squares + places**2
    return FP8_LAST_PLACE * np.sqrt(squares)


def routed(rows, scale_a, weights, ids, topk_weights, on_gpu=False):
    """`rows` is Bounded, [M, K] or [M, top_k, K]. It holds integers or FP8s unless `scale_a` is None."""
    experts, channels, depth = weights.values.shape
    is_exact = scale_a is not None and not weights.kind.group and not weights.kind.fp8

    def by_slot(array):
        array = np.broadcast_to(array, (*rows.value.shape[:-1], np.shape(array)[-1] if np.ndim(array) else 1))
        return np.broadcast_to(array[:, None] if array.ndim == 2 else array, (*ids.shape, array.shape[-1]))

    factors = Bounded(1 if topk_weights is None else topk_weights[..., None])
    factors = (factors if scale_a is None else factors * scale_a.rearranged(by_slot)).broadcast_to((*ids.shape, 1))
    rows = rows.rearranged(by_slot)
    y = Bounded(np.where(ids == NO_EXPERT, 0, np.nan)[..., None].repeat(channels, -1))
    for expert in np.unique(ids[(ids >= 0) & (ids < experts)]):
        chosen = ids == expert
        matrix, channel_scales = weights.matrix(int(expert))
        values, sizes = rows.value[chosen], rows.size[chosen]
        if not is_exact:  # two roundings of each term, and then a sum with the bound of a pairwise one
            sizes = sizes + (2 + math.log2(depth)) * np.abs(values)
        sums = Bounded.rounded(values @ matrix.T, sizes @ np.abs(matrix.T) if sizes.any() else 0)
        if weights.kind.fp8 and on_gpu:
            sums = Bounded(sums.value, sums.size + _lost_by_hopper(values, matrix.T) / ARITHMETIC_ERROR)
        result = sums * Bounded(channel_scales) * Bounded(factors.value[chosen], factors.size[chosen])
        y.value[chosen], y.size[chosen] = result.value, result.size
    return y


def _stepped(function, value, error):
    """A rising step function, which errs only where a step is within `error` of the value."""
    result = function(value)
    farthest = np.maximum(function(value + error) - result, result - function(value - error))
    return Bounded(result, farthest / ARITHMETIC_ERROR)


def _rounded_to(bounded, dtype):
    if dtype == "float32":
        return bounded
    return _stepped(lambda value: round_to(value, dtype), bounded.value, ARITHMETIC_ERROR * bounded.size)


def _swiglu(halves):
    """An operand that may round either way is off by too much for a bound of the first order."""
    (gate, up), (gate_size, up_size) = np.split(halves.value, 2, -1), np.split(halves.size, 2, -1)
    silu = Bounded(gate) * Bounded(gate).apply("sigmoid")
    inherited = STEEPEST_SILU * gate_size * (np.abs(up) + ARITHMETIC_ERROR * up_size) + np.abs(silu.value) * up_size
    product = silu * Bounded(up)
    return Bounded(product.value, product.size + inherited)


def _quantize_inexact(rows, fp8):
    limit, rounded = _grid(fp8)
    magnitudes, errors = np.abs(rows.value), ARITHMETIC_ERROR * rows.size
    largest = _stepped(lambda value: value.max(-1, initial=0, keepdims=True), magnitudes, errors)
    scale = Bounded(np.where(np.isfinite(largest.value), largest.value, np.nan), largest.size)
    scale = scale.scaled(1 / limit)
    scale_error, divides = ARITHMETIC_ERROR * scale.size, scale.value > 0
    ratios = np.where(divides, rows.value / scale.value, 0)
    spread = (errors + np.abs(ratios) * scale_error) / np.abs(scale.value - scale_error)
    quanta = _stepped(rounded, ratios, np.where(divides, spread + ARITHMETIC_ERROR * np.abs(ratios), 0))
    # The scale's error also multiplies that of the quanta.
    return Bounded(quanta.value, quanta.size * np.where(divides, 1 + scale_error / scale.value, 1)), scale


def quantize_result(result, dtype, fp8):
    """Of another op, whose Bounded result would be rounded to `dtype`."""
    return _quantize_inexact(_rounded_to(result, dtype), fp8)


def block(x, dtype, w1, w2, topk_weights, ids, activation_bits, on_gpu=False):
    rows = quantize(x, w1.kind.fp8) if activation_bits == 8 else (Bounded(x), None)
    gated = _swiglu(_rounded_to(routed(*rows, w1, ids, None, on_gpu), dtype))
    rows = _quantize_inexact(gated, w2.kind.fp8) if activation_bits == 8 else (_rounded_to(gated, dtype), None)
    results = _rounded_to(routed(*rows, w2, ids, topk_weights, on_gpu), dtype)
    return Bounded(results.value.sum(1), (results.size + ids.shape[1] * np.abs(results.value)).sum(1))


def linear(x, dtype, weights, bias, activation_bits, on_gpu):
    """With many rows, a GPU may multiply by the weights as rounded to the dtype that x and the scales share."""
    rows, scale = quantize(x, weights.kind.fp8) if activation_bits == 8 else (Bounded(x), None)
    y = dense_packed(rows, scale, weights, bias, on_gpu)
    has_many_rows = math.prod(x.shape[:-1]) > MOST_ROWS_ON_EXACT_WEIGHTS
    if on_gpu and activation_bits == 16 and has_many_rows and weights.kind.scale_dtype == dtype != "float32":
        matrix = weights.dequantized()[0]
        return Bounded(y.value, y.size + np.abs(x @ (round_to(matrix, dtype) - matrix).T) / ARITHMETIC_ERROR)
    return y


def dense_packed(rows, scale, weights, bias, on_gpu):
    leading = rows.value.shape[:-1]
    rows, scale = (each and each.rearranged(lambda a: a.reshape(-1, a.shape[-1])) for each in (rows, scale))
    y = routed(rows, scale, weights, np.zeros((len(rows.value), 1), int), None, on_gpu)
    y = y.rearranged(lambda array: array.reshape(*leading, array.shape[-1]))
    return y if bias is None else y + Bounded(bias)


def linear_gradient(incoming, weights, weight_dtype):
    """The scaled weights are rounded to float32, and then to `weight_dtype`."""
    matrix = weights.dequantized()[0]
    sizes = (2 + math.log2(len(matrix))) * np.abs(matrix)
    if weight_dtype != "float32":
        sizes = sizes + last_place(np.abs(matrix), weight_dtype) / 2 / ARITHMETIC_ERROR
    return Bounded.rounded(incoming.value @ matrix, np.abs(incoming.value) @ sizes)
