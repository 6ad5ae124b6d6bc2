"""Runs the loops of `linear_cross_entropy` in eager mode."""

from collections.abc import Sequence
from typing import Any

import oneflow as flow

from lightop._core.chunking import Chunking, Schedule

from .calls import Dtype, Tensor, wants_gradient
from .operators import stock


class OneFlowChunking(Chunking):
    def can_loop(self, tensors: Sequence[Any]) -> bool:
        return not flow._oneflow_internal.lazy_mode.is_enabled()

    def can_wait(self, tensor: Tensor) -> bool:
        return True

    def differentiated(self, schedule: Schedule, tensors: Sequence[Any]) -> Tensor:
        wanted = [wants_gradient(tensor) for tensor in tensors[:3]]
        trained = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=False) if is_wanted]
        with flow.no_grad():
            result, held = schedule.forward(tensors, wanted)

        class Loop(flow.autograd.Function):  # type: ignore[misc]
            """A function takes only tensors, so this one is made for its call."""

            @staticmethod
            def forward(ctx: Any, *inputs: Tensor) -> Tensor:
                return result.clone()

            @staticmethod
            def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
                if flow.is_grad_enabled():
                    raise RuntimeError(_NO_SECOND_DERIVATIVE)
                return tuple(
                    each for each in schedule.backward(tensors, wanted, result, held, grad) if each is not None
                )

        return Loop.apply(*trained) if trained else result

    def empty(self, shape: Sequence[int], dtype: Dtype, beside: Tensor) -> Tensor:
        return flow.empty(*shape, dtype=dtype, device=beside.device)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if 0 in x.shape[:-1]:  # its matmul would leave the weight's gradient unwritten
            return x[..., :1] * (weight.sum(1) if bias is None else weight.sum(1) + bias)
        return (
            super().linear(x, weight, bias) if x.ndim > 1 else super().linear(x.unsqueeze(0), weight, bias).squeeze(0)
        )

    def matmul(self, a: Tensor, b: Tensor, transpose_a: bool) -> Tensor:
        return flow._C.matmul(a, b, transpose_a=transpose_a)


_NO_SECOND_DERIVATIVE = "lightop.linear_cross_entropy has no second derivative: double backward is not supported"
chunking = OneFlowChunking(stock)
