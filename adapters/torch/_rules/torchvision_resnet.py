"""torchvision's ResNet, ResNeXt and Wide ResNet."""

from typing import Any

from torch import Tensor
from torch.nn import Module
from torchvision.models import resnet

from .common.parts import objection_to
from .common.residual_blocks import BLOCK_FUSION, STEM_FUSION, end_block
from .common.rule import rule
from .torch_batch_norms import ACTIVATION, BATCH_NORM, normalise_and_activate


def _objection(block: Module) -> str | None:
    return objection_to(block, bn1=BATCH_NORM, relu=ACTIVATION)


@rule(BLOCK_FUSION, digests="fabf5e1d")
class BasicBlock(resnet.BasicBlock):
    objection = _objection

    def forward(self, x: Tensor) -> Any:
        y = normalise_and_activate(self.bn1, self.relu, self.conv1(x))
        return end_block(self, self.bn2, self.relu, self.conv2(y), x)


@rule(BLOCK_FUSION, digests="fbd4e834")
class Bottleneck(resnet.Bottleneck):
    objection = _objection

    def forward(self, x: Tensor) -> Any:
        y = normalise_and_activate(self.bn1, self.relu, self.conv1(x))
        y = normalise_and_activate(self.bn2, self.relu, self.conv2(y))
        return end_block(self, self.bn3, self.relu, self.conv3(y), x)


@rule(STEM_FUSION, digests="80652e51", methods="_forward_impl")
class ResNet(resnet.ResNet):
    objection = _objection

    def _forward_impl(self, x: Tensor) -> Any:
        x = self.maxpool(normalise_and_activate(self.bn1, self.relu, self.conv1(x)))
        for stage in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = stage(x)
        return self.fc(self.avgpool(x).flatten(1))
