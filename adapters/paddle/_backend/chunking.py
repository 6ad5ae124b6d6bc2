"""Runs the loops of `linear_cross_entropy` in dygraph."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core

from lightop._core.chunking import Chunking, Schedule

from .calls import Dtype, Tensor, wants_gradient
from .operators import stock
from .tensors import transpose_to_spare_a_copy


class _Loop(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, schedule: Schedule, wanted: Sequence[bool], *tensors: Tensor | None) -> Tensor:
        with paddle.amp.auto_cast(False):
            result, ctx.held = schedule.forward(tensors, wanted)
        ctx.schedule, ctx.wanted, ctx.present = schedule, wanted, [tensor is not None for tensor in tensors]
        ctx.save_for_backward(result.detach(), *(tensor for tensor in tensors if tensor is not None))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if paddle.is_grad_enabled() and not grad.stop_gradient:
            raise RuntimeError(
                "lightop.linear_cross_entropy has no second derivative: double backward is not supported"
            )
        result, *saved = ctx.saved_tensor()
        tensors = [saved.pop(0) if is_present else None for is_present in ctx.present]
        with paddle.no_grad(), paddle.amp.auto_cast(False):
            grads = [*ctx.schedule.backward(tensors, ctx.wanted, result, ctx.held, grad), None, None]
        return tuple(each for each, is_present in zip(grads, ctx.present, strict=True) if is_present)


def _operand(matrix: Tensor, is_transposed: bool) -> tuple[Tensor, bool]:
    source = transpose_to_spare_a_copy(matrix)
    return (matrix, is_transposed) if source is None else (source, not is_transposed)


def _matmul(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    b, transpose_b = _operand(b, transpose_b)
    return paddle.matmul(a, b, transpose_a, transpose_b)


class PaddleChunking(Chunking):
    def can_loop(self, tensors: Sequence[Any]) -> bool:
        return bool(paddle.in_dynamic_mode())

    def can_wait(self, tensor: Tensor) -> bool:
        return not core.is_cuda_graph_capturing()

    def differentiated(self, schedule: Schedule, tensors: Sequence[Any]) -> Tensor:
        return _Loop.apply(schedule, [wants_gradient(tensor) for tensor in tensors[:3]], *tensors)

    def rows_at(self, x: Tensor, rows: Tensor) -> Tensor:
        return paddle.index_select(x, rows, 0)

    def empty(self, shape: Sequence[int], dtype: Dtype, beside: Tensor) -> Tensor:
        return paddle.empty(shape, dtype, device=beside.place)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _matmul(x, weight, False, True)
        return y if bias is None else y + bias

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool) -> Tensor:
        return _matmul(a, b, transpose_a, False)


chunking = PaddleChunking(stock)
