"""Attention and its gradients in float64, with a bound on the error of each step that a kernel may take.

Automatic differentiation would need a [Sq, Sk, D] array for each product, so the gradients are written out.
test_oracle.py compares them with it. A `Bounded` size times ARITHMETIC_ERROR is the error.
"""

import numpy as np

from tests.oracle.arrays import MANTISSA_BITS, SMALLEST_EXPONENT
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded

# Adding a product to a bias this large changes it neither in float32 nor in float64, so no error comes of it.
_ABSORBING = 2.0**100


def _product(a, b):
    """The terms may be added in any order, and each sum may be truncated, as on tensor cores."""
    first, second = np.abs(a.value), np.abs(b.value)
    own = (a.value.shape[-1] + 1) * first
    return Bounded(a.value @ b.value, (own + a.size) @ second + first @ b.size)


def _transposed(x):
    return x.rearranged(lambda array: array.swapaxes(-1, -2))


def _summed(x, total, terms):
    """`total` adds up `terms` elements for each of its results, in any order."""
    return Bounded(total(x.value), total(x.size + terms * np.abs(x.value)))


def _row_sums(x):
    return _summed(x, lambda array: array.sum(-1, keepdims=True), x.value.shape[-1])


def _rounded(x, dtype, factor=1.0):
    """As stored in `dtype`, before or after it is multiplied by up to `factor`, which matters among subnormals."""
    if dtype == "float64":
        return x
    bits = MANTISSA_BITS[dtype] + 1
    magnitude = np.abs(x.value) + ARITHMETIC_ERROR * x.size
    error = np.maximum(magnitude * 2.0**-bits, np.minimum(magnitude, factor * 2.0 ** (SMALLEST_EXPONENT[dtype] - bits)))
    return Bounded(x.value, x.size + error / ARITHMETIC_ERROR)


def _probabilities(logits, kept):
    values = np.where(kept, logits.value, -np.inf)
    is_exact = ~np.isfinite(values) | (np.abs(values) > _ABSORBING)
    maximum = values.max(-1, keepdims=True, initial=np.finfo(np.float32).min)
    # A kernel may change to base 2 before it subtracts the maximum, and rescales as often as that grows.
    size = np.where(is_exact, 0, logits.size + 2 * np.abs(values))
    shifted = values - maximum
    exponentials = Bounded(shifted, size + np.where(shifted > -1000, 2 * np.abs(shifted), 0)).apply("exp")
    exponentials = Bounded(exponentials.value, np.where(kept, exponentials.size, 0))
    total = _row_sums(exponentials)
    return exponentials * Bounded(np.where(total.value == 0, 1, total.value), total.size).power(-1)


def _sum_to(x, shape):
    padded = (1,) * (4 - len(shape)) + shape
    axes = tuple(axis for axis in range(4) if padded[axis] == 1)
    terms = np.prod([x.value.shape[axis] for axis in axes])
    return _summed(x, lambda array: array.sum(axes).reshape(shape), terms)


def attention(q, k, v, dtype, *, narrow_products, scale, bias, relative_bias, masked_out, causal, p, mask):
    """Returns y, and a function from its gradient to every other, by name. q, k, v and y are [B, H, S, D].

    Backward reads y as it was stored. With `narrow_products`, the probabilities and the logits' gradient are rounded
    to `dtype` too before they enter a product. mask(shape) says what dropout keeps.
    """
    (batch, heads, queries, depth), (_, kv_heads, keys, _) = q.shape, k.shape
    group, shape = heads // max(kv_heads, 1), (batch, heads, queries, keys)
    q, k, v = Bounded(q), Bounded(k.repeat(group, 1)), Bounded(v.repeat(group, 1))
    scale = max(depth, 1) ** -0.5 if scale is None else scale
    offsets = np.arange(keys) - np.arange(queries)[:, None] + queries - 1

    def narrowed(x, factor=1.0):
        return _rounded(x, dtype, max(factor, 1.0)) if narrow_products else x

    def over_groups(x):
        return _summed(x, lambda array: array.reshape(batch, kv_heads, group, keys, depth).sum(2), group * queries)

    def by_offset(array):
        totals = np.zeros(relative_bias.shape)
        np.add.at(totals, (slice(None), offsets), array.sum(0))
        return totals

    logits = _product(q, _transposed(k)).scaled(scale)
    for addend in (None if relative_bias is None else relative_bias[:, offsets], bias):
        if addend is not None:
            logits = logits + Bounded(addend, np.abs(addend))  # the two may be added to each other first
    visible = np.broadcast_to(True if masked_out is None else masked_out == 0, shape)
    probabilities = _probabilities(logits, np.tril(visible, keys - queries) if causal else visible)
    rescale = 1 / (1 - p) if p < 1 else 0.0
    multipliers = np.ones(shape) if p == 0 else mask(shape) * rescale
    multipliers = Bounded(multipliers, multipliers * (1 + rescale))  # p reaches a kernel in float32
    weights = narrowed(probabilities * multipliers, rescale)
    y = _product(weights, v)

    def backward(grad_y):
        mean = _row_sums(grad_y * _rounded(y, dtype))
        centred = _product(grad_y, _transposed(v)) * multipliers + mean.scaled(-1)
        grad_logits = narrowed(narrowed(probabilities) * centred, 1 / abs(scale or 1))
        answers = {
            "q": _product(grad_logits, k).scaled(scale),
            "k": over_groups(_product(_transposed(grad_logits), q)).scaled(scale),
            "v": over_groups(_product(_transposed(weights), grad_y)),
        }
        if bias is not None:
            answers["bias"] = _sum_to(grad_logits, bias.shape)
        if relative_bias is not None:
            answers["relative_bias"] = _summed(grad_logits, by_offset, batch * min(queries, keys))
        return answers

    return y, backward
