"""optimize(model) on timm's Swin and ResNet, and on torchvision's ResNet."""

import copy

import pytest
import timm
import torch
import torchvision
from timm.layers import BlurPool2d, DropPath
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.swin_transformer import SwinTransformer

import lightop.torch as ops
from harness.models import Family, FamilyChecks, assert_same_results, called_ops, report_of

BATCH_NORM_OPS = frozenset({"bn_act"})
SWIN_OPS = frozenset({"layernorm", "ln_add_dropout", "bias_gelu", "permute"})


def images(height, width, layout=torch.contiguous_format):
    x = torch.randn(4, 3, height, width, generator=torch.Generator().manual_seed(1), device="cpu")
    return lambda model, device: model(x.to(device, next(model.parameters()).dtype, memory_format=layout))


def resnet(block=BasicBlock, **options):
    return ResNet(block, (2, 1, 1, 1), num_classes=8, channels=(16, 16, 16, 16), **options)


def torchvision_resnet():
    """Its constructor fixes the widths, so the stages are made again."""
    module = torchvision.models.resnet
    model = module.ResNet(module.BasicBlock, (1, 1, 1, 1))
    model.inplanes = 64
    model.layer1 = model._make_layer(module.Bottleneck, 16, 1)
    model.layer2 = model._make_layer(module.BasicBlock, 16, 2, stride=2)
    model.layer3, model.layer4, model.fc = torch.nn.Identity(), torch.nn.Identity(), torch.nn.Linear(16, 8)
    return model


def swin(img_size=(32, 32), **options):
    shape = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4, "patch_size": 2}
    model = SwinTransformer(img_size, **{"num_classes": 8, "drop_path_rate": 0.0, **shape, **options})
    # The initial weights would make attention almost uniform, whatever its bias and its keys.
    for name, parameter in model.named_parameters():
        if name.endswith(("bias_table", "qkv.weight", "proj.weight")):
            torch.nn.init.normal_(parameter, std=1.0 if name.endswith("bias_table") else 0.2)
    return model


RESNET = Family("resnet", resnet, images(48, 48), BATCH_NORM_OPS)
BOTTLENECKS = Family("bottlenecks", lambda: resnet(Bottleneck), images(48, 40, torch.channels_last), BATCH_NORM_OPS)
SWIN = Family("swin", lambda: swin((16, 24)), images(16, 24), SWIN_OPS)
FAMILIES = [RESNET, BOTTLENECKS, Family("torchvision", torchvision_resnet, images(24, 24), BATCH_NORM_OPS), SWIN]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
class TestFamilies(FamilyChecks):
    pass
