"""A static cache: the keys and values of transformers' own cache, moved into buffers with room for more.

The stock cache stays true, as views of those buffers. So the stock model can take any step, and the caller gets the
kind of cache that `model.generate` returns.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation import GenerateDecoderOnlyOutput

# The name of the argument and of the result, which differs between releases.
CACHE = (
    "cache" if "cache" in {each.name for each in dataclasses.fields(GenerateDecoderOnlyOutput)} else "past_key_values"
)
_ATTRIBUTES = {*vars(DynamicCache()), "_is_user_defined"}
_ALIGNMENT = 64  # tokens


class Uncovered(Exception):
    """The model does something that this way of stepping cannot stand for."""


def is_plain(cache: Any) -> bool:
    if type(cache) is not DynamicCache or cache.offloading or not vars(cache).keys() <= _ATTRIBUTES:
        return False
    kinds = DynamicLayer, DynamicSlidingWindowLayer
    return all(type(layer) in kinds and not getattr(layer, "record_past", False) for layer in cache.layers)


def is_the_callers(stock: Any) -> bool:
    return bool(getattr(stock, "_is_user_defined", False))


def compact(stock: Any) -> None:
    """For a cache that outlives the call, which should not keep its buffers' spare room."""
    for layer in filter(_holds_tokens, stock.layers):
        layer.keys, layer.values = (x.clone(memory_format=torch.contiguous_format) for x in (layer.keys, layer.values))


class Buffers:
    """One layer's, [B, H, slots, D]. Slot 0 has the token at `offset`, since a window drops the earlier ones."""

    def __init__(self, layer: Any, room: int) -> None:
        self._layer, self.window = layer, layer.sliding_window if layer.is_sliding else None
        held, length = layer.keys.shape[2], layer.get_seq_length()
        self.offset, self.slots = length - held, -(-(held + room) // _ALIGNMENT) * _ALIGNMENT
        self.keys, self.values = (
            torch.nn.functional.pad(each, (0, 0, 0, self.slots - held)) for each in (layer.keys, layer.values)
        )
        self.show(length)

    def show(self, length: int) -> None:
        """Makes the stock layer hold what it would after that many tokens."""
        layer = self._layer
        layer.keys, layer.values = self._shown = self.between(self.first_seen_by(length), length)
        if self.window is not None:
            layer.cumulative_length = length

    def is_shown(self) -> bool:
        return self._layer.keys is self._shown[0] and self._layer.values is self._shown[1]

    def first_seen_by(self, token: int) -> int:
        return self.offset if self.window is None else max(self.offset, token - self.window + 1)

    def between(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        start, count = first - self.offset, end - first
        return self.keys.narrow(2, start, count), self.values.narrow(2, start, count)

    def require_one_token(self, keys: Tensor, values: Tensor) -> None:
        for new, old in ((keys, self.keys), (values, self.values)):
            if new.dtype != old.dtype or new.shape != (*old.shape[:2], 1, old.shape[3]):
                raise Uncovered("a step adds something else to the cache than one token like the others")


class StaticCache(DynamicCache):
    """To a model it is the stock cache, with the same layers, but a token is added without a copy of the rest."""

    def __init__(self, stock: Any, room: int) -> None:
        if not is_plain(stock) or not stock.layers or not all(_holds_tokens(layer) for layer in stock.layers):
            raise Uncovered("some layer of the cache holds no keys and values")
        if len({layer.get_seq_length() for layer in stock.layers}) != 1:
            raise Uncovered("the layers of the cache have different lengths")
        self.__dict__.update(vars(stock))
        self.stock, self.length, self.end = stock, stock.get_seq_length(), stock.get_seq_length() + room
        self.buffers = [Buffers(layer, room) for layer in stock.layers]
        self._is_behind = False

    def has_room_in(self, stock: Any) -> bool:
        return stock is self.stock and self.length < self.end and all(each.is_shown() for each in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        buffers, token = self.buffers[layer_idx], self.length
        buffers.require_one_token(key_states, value_states)
        if self.layers[layer_idx].get_seq_length() != token:
            raise Uncovered("a step adds to a layer of the cache twice")
        for slot, new in zip(buffers.between(token, token + 1), (key_states, value_states), strict=True):
            slot.copy_(new)
        buffers.show(token + 1)
        return buffers.between(buffers.first_seen_by(token), token + 1)

    def end_eager_step(self) -> None:
        if not all(each.is_shown() for each in self.buffers):
            raise Uncovered("a step changes the cache by itself")
        if any(layer.get_seq_length() != self.length + 1 for layer in self.layers):
            raise Uncovered("a step leaves out a layer of the cache")
        self.length += 1

    def show(self, length: int) -> None:
        self.length, self._is_behind = length, False
        for each in self.buffers:
            each.show(length)

    def count_unseen(self) -> None:
        """A token that a graph has added. Showing it would take the host about as long as the step takes a GPU."""
        self.length, self._is_behind = self.length + 1, True

    def catch_up(self) -> None:
        if self._is_behind:
            self.show(self.length)


def _holds_tokens(layer: Any) -> bool:
    tensors = layer.keys, layer.values
    return all(type(each) is Tensor and each.ndim == 4 and each.shape[2] == layer.keys.shape[2] for each in tensors)
