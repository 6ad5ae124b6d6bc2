"""Attention and its gradients in float64, with a bound on the error of each step that a kernel may take.

Automatic differentiation would need a [Sq, Sk, D] array for each product, so the gradients are written out.
test_oracle.py compares them with it. A `Bounded` size times ARITHMETIC_ERROR is the error.
"""

import functools

import numpy as np

from tests.oracle.arrays import MANTISSA_BITS, SMALLEST_EXPONENT
from tests.oracle.autodiff import ARITHMETIC_ERROR, Bounded

# Adding a product to a bias this large changes it neither in float32 nor in float64, so no error comes of it.
_ABSORBING = 2.0**100
# The relative error that PTX allows tanh.approx, which a 16-bit kernel may use.
_FAST_TANH_ERROR = 2.0**-11
_FIELDS = ("value", "size")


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


def _kept(x, where):
    return x.rearranged(lambda array: np.where(where, array, 0))


def _with_sinks(logits, visible, sinks):
    """The probabilities of the keys, and the sink's as one more key."""
    column = (*visible.shape[:3], 1)
    sinks = Bounded(np.full(1, -np.inf) if sinks is None else sinks[:, None, None]).broadcast_to(column)
    logits = logits.broadcast_to(visible.shape)
    joined = Bounded(*(np.concatenate([getattr(x, f) for x in (logits, sinks)], -1) for f in _FIELDS))
    both = _probabilities(joined, np.concatenate([visible, sinks.value != -np.inf], -1))
    return both.rearranged(lambda array: array[..., :-1]), both.rearranged(lambda array: array[..., -1:])


def attention(
    q, k, v, dtype, *, narrow_products, mask, p, scale=None, causal=False, window=None, softcap=None, sinks=None,
    key_lengths=None, bias=None, relative_bias=None, masked_out=None,
):  # fmt: skip
    """Returns y, and a function from its gradient to every other, by name. q, k, v and y are [B, H, S, D].

    Backward reads y as it was stored. With `narrow_products`, the probabilities and the logits' gradient are rounded
    to `dtype` too before they enter a product. mask(shape) says what dropout keeps.
    """
    (batch, heads, queries, depth), (_, kv_heads, keys, _) = q.shape, k.shape
    group, shape = heads // max(kv_heads, 1), (batch, heads, queries, keys)
    ends = np.full(batch, keys) if key_lengths is None else key_lengths
    ends = ends.reshape(batch, 1, 1, 1)
    exists = np.arange(keys) < ends
    q, (k, v) = Bounded(q), (_kept(Bounded(x.repeat(group, 1)), exists.swapaxes(2, 3)) for x in (k, v))
    scale = max(depth, 1) ** -0.5 if scale is None else scale
    offsets = np.arange(keys) - np.arange(queries)[:, None] + queries - 1
    distances = offsets + 1 - ends

    def narrowed(x, factor=1.0):
        return _rounded(x, dtype, max(factor, 1.0)) if narrow_products else x

    def over_groups(x):
        grouped = (batch, kv_heads, group, *x.value.shape[2:])
        return _summed(_kept(x, exists.swapaxes(2, 3)), lambda array: array.reshape(grouped).sum(2), group * queries)

    def by_offset(array):
        totals = np.zeros(relative_bias.shape)
        np.add.at(totals, (slice(None), offsets), array.sum(0))
        return totals

    logits = _product(q, _transposed(k)).scaled(scale)
    if softcap is not None:
        squashed = logits.scaled(1 / softcap).apply("tanh")
        if narrow_products and dtype != "float32":
            squashed.size = squashed.size + np.abs(squashed.value) * _FAST_TANH_ERROR / ARITHMETIC_ERROR
        logits = squashed.scaled(softcap)
    for addend in (None if relative_bias is None else relative_bias[:, offsets], bias):
        if addend is not None:
            logits = logits + Bounded(addend, np.abs(addend))  # the two may be added to each other first
    visible = exists & (distances <= (0 if causal else np.inf)) & (np.abs(distances) < (window or np.inf))
    visible = np.broadcast_to(visible if masked_out is None else visible & (masked_out == 0), shape)
    probabilities, of_sink = _with_sinks(logits, visible, sinks)
    rescale = 1 / (1 - p) if p < 1 else 0.0
    multipliers = np.ones(shape) if p == 0 else mask(shape) * rescale
    multipliers = Bounded(multipliers, multipliers * (1 + rescale))  # p reaches a kernel in float32
    weights = narrowed(probabilities * multipliers, rescale)
    y = _product(weights, v)

    def backward(grad_y):
        mean = _row_sums(grad_y * _rounded(y, dtype))
        centred = _product(grad_y, _transposed(v)) * multipliers + mean.scaled(-1)
        grad_logits = grad_scores = _kept(narrowed(narrowed(probabilities) * centred, 1 / abs(scale or 1)), exists)
        if softcap is not None:
            slopes = Bounded(1) + (squashed * squashed).scaled(-1)
            grad_scores = narrowed(grad_logits * slopes, 1 / abs(scale or 1))
        answers = {
            "q": _product(grad_scores, k).scaled(scale),
            "k": over_groups(_product(_transposed(grad_scores), q)).scaled(scale),
            "v": over_groups(_product(_transposed(weights), grad_y)),
        }
        if bias is not None:
            answers["bias"] = _sum_to(grad_logits, bias.shape)
        if relative_bias is not None:
            answers["relative_bias"] = _summed(grad_logits, by_offset, batch * min(queries, keys))
        if sinks is not None:
            answers["sinks"] = _sum_to((of_sink * mean).scaled(-1), (heads, 1, 1)).rearranged(np.ravel)
        if sinks is not None and bias is not None and bias.shape[-1:] in ((), (1,)):  # it may be found as the sink's is
            answers["bias"].size = answers["bias"].size + _sum_to(of_sink * mean, bias.shape).size
        return answers

    return y, backward


def attention_varlen(q, k, v, q_starts, k_starts, dtype, *, max_k, mask, **settings):
    """The same for each sample of [tokens, H, D]. Dropout's mask is that of [H, tokens, the most keys]."""
    shapes = {"y": (*q.shape[:2], v.shape[2]), "q": q.shape, "k": k.shape, "v": v.shape}
    kept = functools.cache(lambda: mask((q.shape[1], len(q), min(max_k, len(k)))))
    samples = [
        [slice(*map(int, starts[i : i + 2])) for starts in (q_starts, k_starts)] for i in range(len(q_starts) - 1)
    ]

    def of_sample(array, tokens):
        return array[tokens].swapaxes(0, 1)[None]

    def joined(name, parts):
        whole = Bounded(np.zeros(shapes[name]))
        for part, (queries, keys) in zip(parts, samples, strict=True):
            tokens, part = keys if name in "kv" else queries, part.rearranged(lambda array: array[0].swapaxes(0, 1))
            whole.value[tokens], whole.size[tokens] = part.value, part.size
        return whole

    def attend(queries, keys):
        operands = of_sample(q, queries), of_sample(k, keys), of_sample(v, keys)
        return attention(*operands, dtype, mask=lambda shape: kept()[None, :, queries, : shape[3]], **settings)

    results = [attend(*sample) for sample in samples]

    def backward(grad_y):
        grads = [
            pull_back(grad_y.rearranged(functools.partial(of_sample, tokens=queries)))
            for (_, pull_back), (queries, _) in zip(results, samples, strict=True)
        ]
        answers = {name: joined(name, [each[name] for each in grads]) for name in "qkv"}
        if settings["sinks"] is not None:
            parts = (np.reshape([getattr(g["sinks"], f) for g in grads], (len(grads), q.shape[1])) for f in _FIELDS)
            answers["sinks"] = _summed(Bounded(*parts), lambda array: array.sum(0), len(q))
        return answers

    return joined("y", [y for y, _ in results]), backward
