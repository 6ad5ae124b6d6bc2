"""The feed-forward blocks in NumPy float64, with bounds that allow for each value that is kept in 16 bits."""

import math

import numpy as np

from tests.ops.common import act_param_of
from tests.oracle import formulas
from tests.oracle.arrays import last_place, round_to
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded, Variable


def _product(a, b):
    """With the bound that Bounded gives products and their pairwise sum."""
    depth = 1 + math.log2(max(a.value.shape[1], 1))
    size = (a.size + depth * np.abs(a.value)) @ np.abs(b.value) + np.abs(a.value) @ b.size
    return Bounded(a.value @ b.value, size)


def _transposed(matrix):
    return matrix.rearranged(np.transpose)


def _matmul(a, b):
    to_a, to_b = lambda g: _product(g, _transposed(b.data)), lambda g: _product(_transposed(a.data), g)
    return Variable(_product(a.data, b.data), [(a, to_a), (b, to_b)])


def _affine(rows, weight, bias, layout):
    product = _matmul(rows, weight if layout == "in_out" else weight.moveaxis(0, 1))
    return product if bias is None else product + bias


def _within_a_place(data, dtype):
    if dtype not in ("float16", "bfloat16"):
        return data
    return Bounded(data.value, data.size + last_place(data.value, dtype) / ARITHMETIC_ERROR)


def _stored(x, dtype):
    """It and its gradient may each be rounded to the dtype, twice at most."""
    return Variable(_within_a_place(x.data, dtype), [(x, lambda g: _within_a_place(g, dtype))])


def _as_operand(tensor, dtype):
    return tensor if tensor is None or tensor.dtype == dtype else _stored(tensor, dtype)


def _linear(rows, weight, bias, dtype, layout):
    product = _stored(_affine(rows, weight, None, layout), dtype)
    return product if bias is None else _stored(product + bias, dtype)


def _as_rows(x):
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _like(rows, x):
    return [(rows.reshape((*x.shape[:-1], rows.shape[-1])), x.dtype)]


def _activated(x, options):
    return formulas.activation(x, options["act"], act_param_of(options))


def mlp(mask, x, w1, w2, b1=None, b2=None, *, weight_layout, **options):
    w1, w2, b2 = (_as_operand(each, x.dtype) for each in (w1, w2, b2))
    hidden = _activated(_linear(_as_rows(x), w1, b1, x.dtype, weight_layout), options)
    return _like(_linear(_stored(hidden, x.dtype), w2, b2, x.dtype, weight_layout), x)


def gated_mlp(mask, x, gate, up, down, *, weight_layout, **options):
    gate, up, down = (_as_operand(each, x.dtype) for each in (gate, up, down))
    gate, up = (
        _linear(_stored_gradient(_as_rows(x), x.dtype), each, None, x.dtype, weight_layout) for each in (gate, up)
    )
    return _like(_linear(_stored(_activated(gate, options) * up, x.dtype), down, None, x.dtype, weight_layout), x)


def _layers(tensors):
    return [(tensors[f"w{at}"], tensors.get(f"b{at}")) for at in (1, 2, 3) if f"w{at}" in tensors]


def linears(mask, x, *, weight_layout, **tensors):
    def result(weight, bias):
        rows = _stored_gradient(_as_rows(x), x.dtype)
        return _linear(rows, _as_operand(weight, x.dtype), _as_operand(bias, x.dtype), x.dtype, weight_layout)

    return [_like(result(*layer), x)[0] for layer in _layers(tensors)]


def _stored_gradient(x, dtype):
    return Variable(x.data, [(x, lambda g: _within_a_place(g, dtype))])


def _placed(rows, places, count):
    def spread(array):
        whole = np.zeros((count, array.shape[1]))
        whole[places] = array
        return whole

    return Variable(rows.data.rearranged(spread), [(rows, lambda g: g.rearranged(lambda array: array[places]))])


def _clamped(x, low, high):
    """As in PyTorch, what is clamped gets a gradient of zero, even from one that is not finite."""
    clipped = x.clip(low, high, closed=True)
    is_cut = (clipped.data.value != x.data.value) & ~np.isnan(x.data.value) & (clipped.data.size == 0)
    return Variable(clipped.data, [(clipped, lambda g: g.rearranged(lambda array: np.where(is_cut, 0, array)))])


def _gated(pre, options):
    width, limit = pre.shape[1] // 2, options.get("limit")
    gate, up = (pre[:, ::2], pre[:, 1::2]) if options.get("interleaved") else (pre[:, :width], pre[:, width:])
    if limit is not None:
        gate, up = _clamped(gate, -np.inf, limit), _clamped(up, -limit, limit)
    return _activated(gate, options) * (up + options.get("up_offset", 0.0))


def _sum_over_slots(x, topk_weights, topk_ids, outer, of_expert):
    """`of_expert(expert, rows, weights)` gives the weighted results of an expert's slots."""
    (tokens, top_k), ids = topk_ids.shape, topk_ids.data.value.reshape(-1)
    by_slot = _as_rows(x.reshape((tokens, 1, x.shape[1])) + np.zeros((tokens, top_k, 1)))
    weights, results = topk_weights.reshape((ids.size, 1)), Variable(np.zeros((ids.size, outer)))
    for expert in np.unique(ids[ids >= 0]).astype(int):
        (slots,) = np.nonzero(ids == expert)
        results = results + _placed(of_expert(expert, by_slot[slots], weights[slots]), slots, ids.size)
    return [(results.reshape((tokens, top_k, outer)).sum(1).reshape((tokens, outer)), x.dtype)]


def fused_experts(mask, x, w1, w2, topk_weights, topk_ids, b1=None, b2=None, *, weight_layout, **options):
    dtype = x.dtype
    w1, w2, b1, b2 = (_as_operand(each, dtype) for each in (w1, w2, b1, b2))

    def of_expert(expert, rows, weights):
        pre = _linear(_stored_gradient(rows, dtype), w1[expert], b1 and b1[expert], dtype, weight_layout)
        result = _linear(_stored(_gated(pre, options), dtype), w2[expert], b2 and b2[expert], dtype, weight_layout)
        return _stored(result * weights, dtype)

    return _sum_over_slots(x, topk_weights, topk_ids, w2.shape[2 if weight_layout == "in_out" else 1], of_expert)


# The bounds above suit any order of rounding, and so add up to several places. The formulas below round just where
# the CPU's kernels do, for tensors of one dtype, which leaves a doubt only near ties.


def _rounded(data, dtype):
    error = ARITHMETIC_ERROR * data.size
    low, value, high = (round_to(data.value + shift, dtype) for shift in (-error, 0, error))
    return Bounded(value, np.maximum(high - value, value - low) / ARITHMETIC_ERROR)


def _kept(x, dtype):
    """It and its gradient are each rounded once."""
    return Variable(_rounded(x.data, dtype), [(x, lambda g: _rounded(g, dtype))])


def mlp_on_cpu(mask, x, w1, w2, b1=None, b2=None, *, weight_layout, **options):
    pre = _kept(_affine(_as_rows(x), w1, b1, weight_layout), x.dtype)
    return _like(_affine(_kept(_activated(pre, options), x.dtype), w2, b2, weight_layout), x)


def linears_on_cpu(mask, x, *, weight_layout, **tensors):
    return [_like(_affine(_as_rows(x), *layer, weight_layout), x)[0] for layer in _layers(tensors)]


def gated_mlp_on_cpu(mask, x, gate, up, down, *, weight_layout, **options):
    gate, up = (_kept(_affine(_as_rows(x), each, None, weight_layout), x.dtype) for each in (gate, up))
    return _like(_affine(_kept(_activated(gate, options) * up, x.dtype), down, None, weight_layout), x)


def fused_experts_on_cpu(mask, x, w1, w2, topk_weights, topk_ids, b1=None, b2=None, *, weight_layout, **options):
    def of_expert(expert, rows, weights):
        """Forward applies the slots' weights after the second product, and backward before it."""
        pre = _kept(_affine(_kept(rows, x.dtype), w1[expert], b1 and b1[expert], weight_layout), x.dtype)
        hidden, bias = _gated(pre, options), b2 and b2[expert]
        forward = _kept(_affine(_kept(hidden, x.dtype), w2[expert], bias, weight_layout), x.dtype) * weights
        backward = _affine(_kept(hidden * weights, x.dtype), w2[expert], bias and bias * weights, weight_layout)
        return backward.with_data(forward.data)

    return _sum_over_slots(x, topk_weights, topk_ids, w2.shape[2 if weight_layout == "in_out" else 1], of_expert)
