"""Moves an image's tokens into shifted windows and back, with one copy each way."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

_WIDEST = torch.complex128


def window_orders(x: Tensor, size: Sequence[int], window: Sequence[int], shift: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The order that takes the tokens of `x` into windows, and its inverse.

    `x` is [B, H, W, C], padded from `size` to whole windows. Without a shift the new order is by window and then by
    place in it. With one it is by place and then by window.
    """
    # A traced or captured graph must own the tensors that it reads.
    is_eager = not is_compiling() and type(x) is Tensor and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    return (_cached_orders if is_eager else _orders)((*x.shape[1:3], *size, *window, *shift), x.device)


def _orders(geometry: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    padded_height, padded_width, height, width, rows, columns, up, left = geometry
    places = torch.arange(padded_height * padded_width, device=device)
    grid = places.view(padded_height, padded_width).clone()
    grid[:height, :width] = grid[:height, :width].roll((-up, -left), (0, 1))
    grid = grid.view(padded_height // rows, rows, padded_width // columns, columns)
    order = grid.permute((1, 3, 0, 2) if up or left else (0, 2, 1, 3)).flatten()
    return order, places.scatter(0, order, places)


_cached_orders = functools.lru_cache(maxsize=64)(_orders)


def reorder(x: Tensor, order: Tensor, inverse: Tensor, shape: Sequence[int]) -> Tensor:
    """Each sample's tokens in this order, as `shape`. The last axis of both is the channels."""
    if is_compiling():
        return x.reshape(-1, order.shape[0], x.shape[-1]).index_select(1, order).view(shape)
    y: Tensor = _Reorder.apply(x, order, inverse, shape)
    return y


class _Reorder(torch.autograd.Function):
    """Its gradient is another gather, where that of `index_select` fills with zeros and adds atomically."""

    @staticmethod
    def forward(context: Any, x: Tensor, order: Tensor, inverse: Tensor, shape: Sequence[int]) -> Tensor:
        context.way, context.way_back = (order, inverse, shape), (inverse, order, x.shape)
        return _gather(x, order, shape)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse, order, shape = context.way_back
        is_recorded = torch.is_grad_enabled() or is_compiling()
        return reorder(grad, inverse, order, shape) if is_recorded else _gather(grad, inverse, shape), None, None, None

    @staticmethod
    def jvp(context: Any, tangent: Tensor, *_: Any) -> Tensor:
        return reorder(tangent, *context.way)


def _gather(x: Tensor, order: Tensor, shape: Sequence[int]) -> Tensor:
    tokens = x.reshape(-1, order.shape[0], x.shape[-1])
    # A GPU thread moves one element, so wide ones are much faster.
    group = _WIDEST.itemsize // x.itemsize
    if tokens.is_contiguous() and tokens.shape[2] % group == 0 and tokens.storage_offset() % group == 0:
        tokens = tokens.view(_WIDEST)
    return tokens.index_select(1, order).view(x.dtype).view(shape)
