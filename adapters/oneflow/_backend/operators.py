"""OneFlow's own operators, for formulas and for the calls that no kernel takes."""

from collections.abc import Sequence

import oneflow as flow
import oneflow.nn.functional as F

from lightop._core.stock import Stock, activations_of
from lightop._ops.common import scaled_and_shifted
from lightop._ops.conv.options import ConvAttributes

from . import views
from .calls import Tensor, placed_like, wants_gradient

_EVERYWHERE, _ON_CUDA = ("layer_norm", "batch_norm"), ("rms_norm", "group_norm")
_NARROW = (flow.float16, flow.bfloat16)


class OneFlowStock(Stock):
    library, functional, survives_kernel_errors = flow, F, False
    activations = activations_of(flow) | {"relu6": lambda x, _: F.hardtanh(x, 0.0, 6.0)}

    def has(self, operator: str, x: Tensor) -> bool:
        return operator in _EVERYWHERE or (operator in _ON_CUDA and x.is_cuda)

    def computes_in(self, x: Tensor) -> bool:
        return bool(x.dtype not in _NARROW or x.is_cuda)

    def zeros(self, shape: Sequence[int], beside: Tensor) -> Tensor:
        return flow.zeros(shape, **placed_like(beside))

    def arange(self, count: int, beside: Tensor) -> Tensor:
        return flow.arange(count, **placed_like(beside))

    def viewable(self, x: Tensor) -> Tensor:
        return views.viewable(x)

    def with_viewable_gradient(self, result: Tensor) -> Tensor:
        return views.with_viewable_gradient(result)

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        return flow._C.matmul(a, b, transpose_b=transpose_b)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
        x = x if attrs.channel_axis == 1 else views.viewable(x).permute(0, 3, 1, 2)
        top, bottom = attrs.pads(0, x.shape[2], weight.shape[2])
        left, right = attrs.pads(1, x.shape[3], weight.shape[3])
        if top != bottom or left != right:
            x, top, left = F.pad(x, (left, right, top, bottom)), 0, 0
        y = F.conv2d(x, weight, bias, attrs.strides, [top, left], attrs.dilations, attrs.groups)
        return y if attrs.channel_axis == 1 else y.permute(0, 2, 3, 1)

    def laid_out(self, y: Tensor, attrs: ConvAttributes) -> Tensor:
        return y.contiguous() if attrs.channel_axis == 1 else views.with_viewable_gradient(y.contiguous())

    def may_need_gradient(self, tensors: Sequence[Tensor | None]) -> bool:
        return any(map(wants_gradient, tensors))

    def gradients(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        # The engine runs a node once for each root that it is, so each root gets a node of its own.
        roots = [output.clone() for output in outputs] if len(outputs) > 1 else list(outputs)
        return list(flow.autograd.grad(roots, list(inputs), list(incoming)))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if weight is None or bias is None:  # it would ignore the other
            return scaled_and_shifted(F.layer_norm(x, (x.shape[-1],), None, None, eps), weight, bias)
        return F.layer_norm(x, (x.shape[-1],), weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return flow._C.rms_norm(x, weight, (x.shape[-1],), eps)

    def group_norm(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return flow._C.group_norm(x, weight, bias, True, groups, eps)

    def batch_norm(self, x: Tensor, vectors: Sequence[Tensor], training: bool, momentum: float, eps: float) -> Tensor:
        return flow._C.normalization(x, *vectors, 1, eps, momentum, training)


stock = OneFlowStock()
