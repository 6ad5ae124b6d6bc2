"""What a captured step is given in place of its cache and its padding.

A graph has fixed shapes, so the true length is only on the device. Code that took it from a shape, as ALiBi does, would
be wrong and raise nothing. So keys, values and masks are sealed: the model can only pass them on to `attention.py`, and
any other use ends the dry step.
"""

import types
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from .cache import Buffers, StaticCache, Uncovered
from .late_rotation import LateRotation


class Sealed:
    WHAT = ""

    def to(self, *arguments: Any, **options: Any) -> Any:
        if not all(isinstance(each, torch.device) or each is torch.bool for each in (*arguments, *options.values())):
            self._refuse()
        return self

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise Uncovered(f"the model's own code reads {cls.WHAT}")

    __getattr__ = __getitem__ = __torch_function__ = __bool__ = _refuse


class Stored(Sealed):
    """A layer's keys or its values."""

    WHAT = "the cached keys or values"

    def __init__(self, tensor: Tensor, buffers: Buffers, key_lengths: Tensor) -> None:
        self.tensor, self.buffers, self.key_lengths = tensor, buffers, key_lengths


class Padding(Sealed):
    """`kept` is [B, every token that the cache has room for], or None if all are."""

    WHAT, ndim = "the attention mask", 2

    def __init__(self, batch: int, kept: Tensor | None) -> None:
        self._batch, self.kept = batch, kept

    def view(self, *shape: int) -> "Padding":
        return self if shape == (self._batch, -1) else self._refuse()


class SealedCache(Cache):
    """For one step. `length` is on the device, and counts the tokens before it."""

    def __init__(self, cache: StaticCache, length: Tensor, rotation: LateRotation) -> None:
        kinds: Any = [types.SimpleNamespace(is_sliding=layer.is_sliding, is_compileable=True) for layer in cache.layers]
        super().__init__(layers=kinds)
        self._buffers, self._length, self._rotation = cache.buffers, length, rotation
        self._places: dict[int, tuple[Tensor, Tensor]] = {}  # the new token's slot and the key lengths, by offset
        self.updated: set[int] = set()

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        buffers = self._buffers[layer_idx]
        buffers.require_one_token(key_states, value_states)
        if buffers.offset not in self._places:
            slot = self._length.view(1) - buffers.offset
            self._places[buffers.offset] = slot, slot.expand(len(key_states)).int() + 1
        slot, key_lengths = self._places[buffers.offset]
        self._rotation.append(key_states, value_states, buffers, slot)
        self.updated.add(layer_idx)
        return Stored(buffers.keys, buffers, key_lengths), Stored(buffers.values, buffers, key_lengths)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._length + int(layer_idx in self.updated)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._buffers[layer_idx].slots, self._buffers[layer_idx].offset
