"""optimize(model) on timm's Swin and ResNet, and on torchvision's ResNet."""

import copy

import pytest
import timm
import torch
import torchvision
from timm.layers import BlurPool2d, DropPath
from timm.models import FeatureListNet
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from timm.models.swin_transformer import SwinTransformer

import lightop.torch as ops
from tests.models.torch.family import Family, FamilyChecks, assert_same_results, called_ops, report_of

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


def moved_off_its_initial_size():
    model = swin()
    model.set_input_size((24, 40), window_size=(3, 5))
    return model


VARIANTS = [
    Family(name, make, images(*size), frozenset(called))
    for name, make, size, called in [
        ("se", lambda: resnet(Bottleneck, block_args={"attn_layer": "se"}), (48, 48), BATCH_NORM_OPS),
        ("blurred", lambda: resnet(aa_layer=BlurPool2d, avg_down=True), (64, 64), BATCH_NORM_OPS),
        ("deep-stem", lambda: resnet(stem_type="deep", stem_width=8, replace_stem_pool=True), (48, 48), BATCH_NORM_OPS),
        ("silu", lambda: resnet(act_layer="silu"), (48, 48), BATCH_NORM_OPS),
        ("padded", lambda: swin((22, 38)), (22, 38), SWIN_OPS),
        ("shifted-one-way", lambda: swin((8, 32)), (8, 32), SWIN_OPS),
        ("dynamic", lambda: swin(strict_img_size=False), (26, 44), SWIN_OPS),
        ("resized", moved_off_its_initial_size, (24, 40), SWIN_OPS),
        ("odd-heads", lambda: swin(embed_dim=10, head_dim=7, qkv_bias=False), (32, 32), SWIN_OPS),
    ]
]


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("family", VARIANTS, ids=str)
class TestVariants:
    test_it_is_fused = FamilyChecks.test_it_is_fused
    test_loss_gradients_and_buffers_stay = FamilyChecks.test_loss_gradients_and_buffers_stay


def test_pretrained_resnet18_gives_the_same_outputs(device):
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
    fused, run = ops.optimize(copy.deepcopy(stock)), images(128, 128)
    with torch.no_grad():
        assert "bn_act_eval" in called_ops(lambda: run(fused, device))
        torch.testing.assert_close(run(fused, device), run(stock, device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [RESNET, SWIN], ids=str)
def test_gradient_checkpointing(family, device):
    stock, fused = family.pair(device)
    for model in (stock, fused):
        model.set_grad_checkpointing()
    assert_same_results(family.results(fused, device), family.results(stock, device))
    torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("family", [RESNET, SWIN], ids=str)
def test_features_keep_their_values_and_layout(family, layout, device):
    x = torch.randn(4, 3, *((16, 24) if family is SWIN else (64, 64)), device=device).to(memory_format=layout)

    def features(model):
        model.to(memory_format=layout)
        only = FeatureListNet(model, (0, 1), flatten_sequential=family is SWIN)
        return [*model.forward_intermediates(x, intermediates_only=True), *only(x)]

    want, got = map(features, family.pair(device))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


@pytest.mark.parametrize("family", [RESNET, SWIN], ids=str)
def test_a_later_cast_to_float64_runs_the_stock_code(family, device):
    stock, fused = (model.double() for model in family.pair(device))
    torch.testing.assert_close(family.run(fused, device), family.run(stock, device))


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_backward_keeps_no_more_than_the_stock_models(family, device):
    def saved_bytes(model):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            family.run(model, device)
        return sum(storage.nbytes() for storage in storages.values())

    dtype = torch.bfloat16 if device == "cuda" else torch.float32  # there attention is fused only in 16 bits
    stock, fused = (saved_bytes(model.to(dtype)) for model in family.pair(device))
    assert fused <= stock


@pytest.mark.parametrize("family", [BOTTLENECKS, SWIN], ids=str)
def test_a_step_makes_fewer_calls(family, device):
    def calls(model):
        model.bfloat16()
        family.results(model, device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            family.results(model, device)
        return sum(event.cpu_parent is None for event in profile.events())

    stock, fused = map(calls, family.pair(device))
    assert fused < stock


def test_windows_first_met_in_inference_mode_can_be_trained(device):
    family = Family("swin", lambda: swin((40, 16)), images(40, 16), SWIN_OPS)
    stock, fused = family.pair(device)
    with torch.inference_mode():
        family.run(fused, device)
    assert_same_results(family.results(fused, device), family.results(stock, device))


def test_one_compiled_swin_takes_several_sizes(device):
    stock, fused = Family("swin", lambda: swin(strict_img_size=False), None, SWIN_OPS).pair(device)
    torch.compiler.reset()
    fused.compile(backend="eager", fullgraph=True)
    for run in (images(32, 32), images(26, 44)):
        torch.testing.assert_close(run(fused, device), run(stock, device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rates", [{"attn_drop_rate": 1.0}, {"proj_drop_rate": 1.0}, {"drop_path_rate": 1.0}], ids=str)
@pytest.mark.parametrize("training", [True, False])
def test_swin_drops_where_the_stock_model_does(rates, training, device):
    family = Family("swin", lambda: swin(depths=(2,), num_heads=(2,), **rates), images(32, 32), SWIN_OPS)
    stock, fused = (model.train(training) for model in family.pair(device))
    assert_same_results(family.results(fused, device), family.results(stock, device))


@pytest.mark.parametrize("dropped", ["blocks", "path"])
def test_resnet_drops_where_the_stock_model_does(dropped, device):
    def make():
        model = resnet(drop_block_rate=0.3 if dropped == "blocks" else 0.0)
        model.layer1[1].drop_path = DropPath(1.0) if dropped == "path" else None
        return model

    def results(model):
        torch.manual_seed(0)
        return family.results(model, device)

    family = Family("resnet", make, images(96, 96), BATCH_NORM_OPS)
    assert_same_results(*map(results, reversed(family.pair(device))))


@pytest.mark.parametrize("scale_by_keep", [True, False])
def test_drop_path_zeroes_whole_samples(scale_by_keep, device):
    layer, x = ops.optimize(DropPath(0.25, scale_by_keep)), torch.ones(4000, 3, device=device)
    assert called_ops(lambda: layer(x)) == {"droppath"}
    y = layer(x)
    kept = y[:, 0] != 0
    torch.testing.assert_close(y, x * kept[:, None] / (0.75 if scale_by_keep else 1))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.04)
    assert layer.eval()(x) is x


def test_a_swin_block_with_a_hook_or_a_patch_is_left_and_reported():
    hooked, patched = swin().layers[0].blocks
    hooked.attn.qkv.register_forward_hook(lambda *_: None)
    patched._attn = lambda x: x
    report = report_of(torch.nn.ModuleList([hooked, patched]))
    assert "left: its qkv has a hook" in report
    assert "left: its _attn has been replaced" in report


@pytest.mark.parametrize("family", FAMILIES[:3], ids=str)
def test_torch_fx_still_traces_it(family, device):
    stock, fused = family.pair(device)
    assert_same_results(family.results(torch.fx.symbolic_trace(fused), device), family.results(stock, device))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("family", FAMILIES[:3], ids=str)
def test_torchscript_compiles_the_stock_code(family, device):
    stock, fused = family.pair(device)
    assert_same_results(family.results(torch.jit.script(fused), device), family.results(stock, device))
