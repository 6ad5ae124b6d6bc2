"""Norms that use lightop's kernels where that pays, and else Paddle's.

`unified` makes to_static's bytecode translator take a layer as one operator, as it does Paddle's own.
"""

import paddle

from lightop._fuse.swap import Swap, become, qualified_name, stand_in
from lightop.paddle import nn
from lightop.paddle._backend.calls import Tensor

from .payoff import has_kernels, pays


def _does_not_pay(layer: paddle.nn.Layer, x: Tensor) -> bool:
    return not (pays("row_norm", layer, x) and has_kernels(x))


@paddle.jit.marker.unified
class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        fuses = pays("group_norm", self, input) and has_kernels(input)
        return (nn.GroupNorm if fuses else paddle.nn.GroupNorm).forward(self, input)


SWAPS = {
    qualified_name(paddle.nn.LayerNorm): stand_in(paddle.jit.marker.unified(nn.LayerNorm), _does_not_pay),
    qualified_name(paddle.nn.GroupNorm): Swap(become(GroupNorm)),
}
