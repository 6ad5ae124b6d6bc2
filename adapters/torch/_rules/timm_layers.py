"""The layers that timm's models share."""

from typing import Any

import torch
from timm.layers import drop, mlp
from torch import Tensor

from lightop.torch import functional

from .common.parts import has_kernels, linear_and_gelu, objection_to
from .common.rule import rule


@rule("", digests="1c39bc23", reads=(drop.drop_path,))
class DropPath(drop.DropPath):
    def forward(self, x: Tensor) -> Any:
        # The op's result is dense, so a `channels_last` tensor would lose its layout.
        if self.training and self.drop_prob and has_kernels(x) and x.is_contiguous():
            return functional.droppath(x, p=self.drop_prob, scale_by_keep=self.scale_by_keep)
        return super().forward(x)


@rule("bias + GELU", digests="c565edca")
class Mlp(mlp.Mlp):
    def objection(self) -> str | None:
        return objection_to(self, fc1=(torch.nn.Linear,), act=(torch.nn.GELU,))

    def forward(self, x: Tensor) -> Any:
        if self.objection() or not has_kernels(x):
            return super().forward(x)
        return self.drop2(self.fc2(self.norm(self.drop1(linear_and_gelu(self.fc1, self.act, x)))))
