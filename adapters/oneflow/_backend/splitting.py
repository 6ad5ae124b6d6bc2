"""Global tensors, for the functions that place their own work. Only eager mode can take a rank's part."""

import math
from typing import Any

import oneflow as flow

from lightop._core.splitting import SUMMED, UNSPLIT, Layout, Splitting

from .calls import Tensor


def _sbp(layout: Layout) -> list[Any]:
    others = {UNSPLIT: flow.sbp.broadcast, SUMMED: flow.sbp.partial_sum}
    return [others[axis] if axis < 0 else flow.sbp.split(axis) for axis in layout]


def _converted(tensor: Tensor, forward: Any, backward: Any) -> Tensor:
    """OneFlow's own conversions give a gradient the SBP of its tensor, which is wrong for a sum."""

    class Conversion(flow.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, value: Tensor) -> Tensor:
            return forward(value).clone()

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Tensor:
            return backward(grad)

    return Conversion.apply(tensor)


class OneFlowSplitting(Splitting):
    def layout(self, tensor: Tensor) -> Layout:
        if tensor.is_local:
            return ()
        axes = {flow.sbp.split(axis): axis for axis in range(min(tensor.ndim, _MOST_SPLIT_AXES))}
        return tuple(next((axis for split, axis in axes.items() if split == sbp), UNSPLIT) for sbp in tensor.sbp)

    def mesh_shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(tensor.placement.ranks.shape)

    def parts(self, tensor: Tensor, axis: int) -> int:
        """An op's signature must suit every level of the mesh."""
        return math.prod(self.mesh_shape(tensor)) if super().parts(tensor, axis) > 1 else 1

    def placed(self, tensor: Tensor, layout: Layout) -> Tensor:
        """OneFlow would rather move one large input of an op than several small ones."""
        return tensor.to_global(tensor.placement, _sbp(layout))

    def part(self, tensor: Tensor, layout: Layout, gradient: Layout, beside: Tensor) -> Tensor:
        placement = beside.placement
        if tensor.is_local:
            raise TypeError("lightop: every tensor of a call must be global, if one is")
        tensor = tensor.to_global(placement, _sbp(layout))
        if not tensor.requires_grad or gradient == layout:
            return tensor.to_local()
        return _converted(tensor, lambda x: x.to_local(), lambda grad: grad.to_global(placement, _sbp(gradient)))

    def whole(self, part: Tensor, shape: tuple[int, ...], layout: Layout, beside: Tensor) -> Tensor:
        placement, gradient = beside.placement, _sbp(tuple(max(axis, UNSPLIT) for axis in layout))
        return _converted(
            part,
            lambda x: x.to_global(placement, _sbp(layout)),
            lambda grad: grad.to_global(placement, gradient).to_local(),
        )


_MOST_SPLIT_AXES = 6
splitting = OneFlowSplitting()
