"""timm's ResNet, and the ResNeXt, SE and anti-aliased models that are made of its blocks."""

from typing import Any

import torch
from timm.models import checkpoint_seq, resnet
from torch import Tensor
from torch.nn import Module

from .common.parts import is_plain, objection_to
from .common.residual_blocks import BLOCK_FUSION, STEM_FUSION, end_block
from .common.rule import rule
from .torch_batch_norms import ACTIVATION, BATCH_NORM, normalise_and_activate


def _objection(block: Module) -> str | None:
    return objection_to(block, bn1=BATCH_NORM, act1=ACTIVATION)


def _normalise_drop_and_activate(norm: Module, drop: Module, activation: Module, x: Tensor) -> Any:
    if type(drop) is torch.nn.Identity and is_plain(drop):
        return normalise_and_activate(norm, activation, x)
    return activation(drop(norm(x)))


@rule(BLOCK_FUSION, digests="8af2012c")
class BasicBlock(resnet.BasicBlock):
    objection = _objection

    def forward(self, x: Tensor) -> Any:
        y = _normalise_drop_and_activate(self.bn1, self.drop_block, self.act1, self.conv1(x))
        return end_block(self, self.bn2, self.act2, self.conv2(self.aa(y)), x, self.se, self.drop_path)


@rule(BLOCK_FUSION, digests="42de14ef")
class Bottleneck(resnet.Bottleneck):
    objection = _objection

    def forward(self, x: Tensor) -> Any:
        y = normalise_and_activate(self.bn1, self.act1, self.conv1(x))
        y = _normalise_drop_and_activate(self.bn2, self.drop_block, self.act2, self.conv2(y))
        return end_block(self, self.bn3, self.act3, self.conv3(self.aa(y)), x, self.se, self.drop_path)


@rule(STEM_FUSION, digests="481c89cf", methods="forward_features")
class ResNet(resnet.ResNet):
    objection = _objection

    def forward_features(self, x: Tensor) -> Any:
        x = self.maxpool(normalise_and_activate(self.bn1, self.act1, self.conv1(x)))
        stages = [self.layer1, self.layer2, self.layer3, self.layer4]
        if self.grad_checkpointing:
            return checkpoint_seq(stages, x, flatten=True)
        for stage in stages:
            x = stage(x)
        return x
