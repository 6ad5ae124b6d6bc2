"""Attention within each of several samples that lie end to end, with no padding."""

from __future__ import annotations

import functools
import math
from typing import Any

from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.autocast import as_matmul_operands
from lightop._ops.dropout import dropped, mask_arguments
from lightop._ops.softmax.ops import masked_softmax

from .arguments import refuse_bad_starts, require_tensors, require_tensors_or_none, scale_attributes, window_and_softcap
from .formula import attend, outside_band, zeros_that_depend_on

__all__ = ["attention_varlen"]


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_starts: Tensor,
    k_starts: Tensor,
    *,
    max_q: int,
    max_k: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`attention` within each sample of q, k and v, which are [tokens, H, D].

    Sample `i` has the queries from `q_starts[i]` up to `q_starts[i + 1]`, and likewise its keys. The starts are int32,
    on q's device. No sample may have more than `max_q` queries or `max_k` keys, and any may be empty. A token that
    is in no sample gives zeros.
    """
    name = "attention_varlen"
    require_tensors(name, q=q, k=k, v=v, q_starts=q_starts, k_starts=k_starts)
    require_tensors_or_none(name, q, sinks=sinks)
    backend = backend_of(q)
    if not backend.stock.survives_kernel_errors:
        refuse_bad_starts(name, "q", q_starts, max_q, q)
        refuse_bad_starts(name, "k", k_starts, max_k, k)
    seed_tensor, p, fixed_seed = mask_arguments(name, q, p, training, seed)
    options = p, fixed_seed, *scale_attributes(name, scale), causal, *window_and_softcap(name, window, softcap)
    tensors = *as_matmul_operands((q, k, v)), q_starts, k_starts, sinks, seed_tensor
    y: Tensor = backend.call(name, *tensors, max_q, max_k, *options)[0]
    return y


class _Padding:
    """Between tokens, and samples that are padded to one length."""

    def __init__(self, stock: Stock, starts: Any, tokens: Any, longest: int) -> None:
        self.stock, self.tokens = stock, tokens
        is_traced = backend_of(starts).is_tensor(tokens)
        self.length = tokens.clip(max=longest) if is_traced else min(longest, tokens)
        self.starts = stock.cast(stock.viewable(starts), stock.library.int64)
        self.lengths = self.starts[1:] - self.starts[:-1]
        self.is_padding = stock.arange(self.length, starts) >= self.lengths.unsqueeze(1)

    def padded(self, x: Any) -> Any:
        """[samples, length, ...] from [tokens, ...]."""
        token = self.starts[:-1].unsqueeze(1) + self.stock.arange(self.length, x)
        return self._rows(x, token, self.is_padding)

    def packed(self, x: Any) -> Any:
        library, token = self.stock.library, self.stock.arange(self.tokens, x)
        sample = self.stock.cast(token.unsqueeze(1) >= self.starts[1:], library.int64).sum(1)
        is_outside = library.logical_or(token < self.starts[:1], token >= self.starts[-1:])
        return self._rows(x.flatten(0, 1), sample * self.length + token - self.starts[sample], is_outside)

    @staticmethod
    def _rows(x: Any, index: Any, is_zero: Any) -> Any:
        return x[index.masked_fill(is_zero, 0)].masked_fill(is_zero.unsqueeze(-1).unsqueeze(-1), 0.0)


def _attend_padded(
    stock: Stock, q: Any, k: Any, v: Any, q_starts: Any, k_starts: Any, max_q: int, max_k: int, **options: Any
) -> Any:
    """`attend`, on samples that are padded to the longest."""
    tokens, heads, _ = q.shape
    constant = backend_of(q).tracing.constant
    if any([constant(n == 0) for n in (tokens, heads, k.shape[0], q_starts.shape[0] - 1, max_q, max_k)]):
        return zeros_that_depend_on(stock, [tokens, heads, v.shape[2]], q, k, v, options["sinks"])
    queries, keys = _Padding(stock, q_starts, tokens, max_q), _Padding(stock, k_starts, k.shape[0], max_k)
    query_counts, key_counts = (each.lengths.reshape([-1, 1, 1, 1]) for each in (queries, keys))
    band = options.pop("causal"), options.pop("window")
    hidden = outside_band(stock, queries.length, keys.length, key_counts - query_counts, key_counts, *band, q)

    def softmax(stock: Stock, scores: Any, p: float, training: bool, seed: Any, **others: Any) -> Any:
        """The kernels' dropout mask is that of [heads, tokens, keys]."""
        weights = masked_softmax(stock, scores, p=0.0, training=False, seed=None, **others)
        if not training or p == 0:
            return weights
        ones = stock.cast(stock.zeros([heads, tokens, keys.length], scores) + 1, weights.dtype)
        multipliers = stock.permuted(dropped(stock, ones, p, training, seed), [1, 0, 2])
        return weights * stock.permuted(queries.padded(multipliers), [0, 2, 1, 3])

    q, k, v = queries.padded(q), keys.padded(k), keys.padded(v)
    absent = dict.fromkeys(("bias", "relative_bias", "window", "key_lengths"))
    y = attend(stock, q, k, v, layout="BSHD", softmax=softmax, masked_out=hidden, causal=False, **absent, **options)
    return queries.packed(y)


def _arguments(make: Maker, shape: Extents) -> Arguments:
    """At BxHxSxD, with samples that grow from an empty one to S tokens."""
    batch, heads, longest, depth = shape
    lengths = [math.ceil(longest * sample / batch) for sample in range(batch + 1)]
    q, k, v = (make.normal((sum(lengths), heads, depth)) for _ in range(3))
    starts = [make.integers((1,), start, start + 1) for start in (sum(lengths[:i]) for i in range(batch + 2))]
    both = dict.fromkeys(("q_starts", "k_starts"), make.stock.library.concat(starts))
    return {"q": q, "k": k, "v": v, **both, "max_q": longest, "max_k": longest, "causal": True}


_example = functools.partial(Example, ranks=(4, 4), dtypes=ON_TENSOR_CORES, often_composed=("attention",))
FORMULAS = (
    Formula(attention_varlen, _attend_padded, _example(_arguments, (2, 3, 72, 64), (4, 12, 512, 64)), results=("q",)),
)
