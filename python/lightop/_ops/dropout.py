"""The arguments that every random op shares. common_kernels/runtime/dropout.h defines the mask."""

from __future__ import annotations

import math
import struct
from numbers import Integral, Real
from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.declaration import Attr, Check, Input
from lightop._core.stock import Stock

P = Attr("p", "float", training_only=True)
P_IS_A_PROBABILITY = Check((P >= 0) & (P <= 1), "p", "be between 0 and 1", P)

# Drawn on the device from the framework's generator, so that seeding, checkpointing and graph capture
# behave as they do for the framework's own dropout.
SEED = Input("seed", (2,), ("int64",), optional=True)
# Used when there is no seed tensor. An attribute needs no copy to the device.
FIXED_SEED = Attr(
    "fixed_seed",
    "int",
    0,
    varies=True,
    spelling=lambda op: {"seed": op["fixed_seed"] if op["seed"] is None else op["seed"]},
)
SCALE_BY_KEEP = Attr("scale_by_keep", "bool", True)


_INT64_LIMIT = 1 << 63


def mask_arguments(op: str, x: Tensor, p: float, training: bool, seed: int | None) -> tuple[Tensor | None, float, int]:
    """Returns the seed tensor, the probability in force and the fixed seed."""
    if not isinstance(p, (float, Real)):
        raise type_error(op, "p", "a number", p)
    if not training and 0 <= p <= 1:  # any other p goes on to the core, which refuses it
        p = 0.0
    if seed is None:
        if not p > 0:
            return None, p, 0
        backend = backend_of(x)
        if not backend.is_tensor(x):
            raise type_error(op, "x", "a tensor", x)
        return backend.draw_seed(x), p, 0
    if not isinstance(seed, (int, Integral)):
        raise type_error(op, "seed", "an integer or None", seed)
    seed = int(seed)
    if not -_INT64_LIMIT <= seed < 2 * _INT64_LIMIT:
        raise ValueError(f"lightop.{op}: seed must fit in 64 bits, got {seed}")
    return None, p, seed if seed < _INT64_LIMIT else seed - 2 * _INT64_LIMIT


def probability(layer: object, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"lightop.{type(layer).__name__}: {name} must be between 0 and 1, got {value}")
    return value


def dropped(stock: Stock, x: Any, p: float, training: bool, seed: Any) -> Any:
    """Dropout's formula. `seed` is a function's, or the tensor that was drawn for an op."""
    if not training or p == 0:
        return x
    if seed is None or (not isinstance(seed, Integral) and stock.offers("dropout", x)):
        return stock.functional.dropout(x, p)
    return x * stock.cast(_kept(stock, x, p, seed), x.dtype) * (1 / (1 - p) if p < 1 else 0.0)


def dropped_samples(stock: Stock, x: Any, p: float, training: bool, seed: int | None, scale_by_keep: bool) -> Any:
    """Droppath's formula."""
    if not training or p == 0:
        return x
    scales = dropped(stock, x.new_ones([x.shape[0], *[1] * (x.ndim - 1)]), p, training, seed)
    return x * (scales if scale_by_keep else stock.cast(scales > 0, x.dtype))


def _kept(stock: Stock, x: Any, p: float, seed: Any) -> Any:
    """The kernels' mask for x. That of a seed tensor is made on its device, so nothing waits for its value."""
    backend, threshold = backend_of(x), math.floor(struct.unpack("f", struct.pack("f", p))[0] * 65536 + 0.5)
    if isinstance(seed, Integral):
        import numpy as np

        shape = [backend.tracing.constant(extent) for extent in x.shape]
        count = math.prod(shape)
        fields = np.stack(_philox_fields(np.arange(-(-count // 8)), *_halves(int(seed))), 1)
        return backend.tensors.from_numpy((fields.flatten()[:count] >= threshold).reshape(shape), x)
    count = math.prod(x.shape)
    fields = _philox_fields(stock.arange((count + 7) // 8, x), *(_halves(word)[0] for word in seed.unbind()))
    return stock.library.stack([field >= threshold for field in fields], 1).flatten()[:count].reshape(x.shape)


def _halves(words: Any) -> tuple[Any, Any]:
    return words & 0xFFFFFFFF, (words >> 32) & 0xFFFFFFFF


def _philox_fields(blocks: Any, low_seed: Any, high_seed: Any) -> Any:
    """The eight 16-bit fields of Philox4x32-7 with key 0, on the counter (block, seed), in int64 of any library."""
    (c0, c1), c2, c3 = _halves(blocks), blocks * 0 + low_seed, high_seed
    for step in range(7):
        (low0, high0), (low1, high1) = _halves(c0 * 0xD2511F53), _halves(c2 * 0xCD9E8D57)
        key0, key1 = step * 0x9E3779B9 % (1 << 32), step * 0xBB67AE85 % (1 << 32)
        c0, c1, c2, c3 = high1 ^ c1 ^ key0, low1, high0 ^ c3 ^ key1, low0
    return [field for word in (c0, c1, c2, c3) for field in (word & 0xFFFF, word >> 16)]
