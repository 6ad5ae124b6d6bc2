"""What works on a stock model works on its optimised copy, with the same result."""

import copy
import functools
import io
import runpy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import lightop.torch as ops
from tests.models.torch.family import called_ops
from tests.models.torch.test_huggingface import FAMILIES, logits

pytestmark = pytest.mark.cpu


def twins(stock):
    return stock.eval(), ops.optimize(copy.deepcopy(stock))


def dense():
    torch.manual_seed(0)
    return twins(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSNorm(8), nn.Linear(8, 1)))


def convolutional():
    torch.manual_seed(0)
    return twins(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()))


def distorted(function):
    @functools.wraps(function)
    def patch(*arguments, **options):
        return function(*arguments, **options).abs() ** 0.5

    return patch


@pytest.mark.parametrize("first", ["patch", "optimize"])
@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("llama", LlamaMLP, "forward"),
        ("llama", F, "silu"),
        ("llama", torch, "rsqrt"),
        ("gpt2", F, "layer_norm"),
        ("gpt2", nn.LayerNorm, "forward"),
        ("gpt2", nn.Dropout, "forward"),
        ("gpt2", torch, "addmm"),
    ],
)
def test_a_patch_takes_effect(device, monkeypatch, family, owner, name, first):
    stock, fused = FAMILIES[family].pair(device)
    unpatched = logits(stock, device)
    monkeypatch.setattr(owner, name, distorted(getattr(owner, name)))
    if first == "patch":
        fused = ops.optimize(copy.deepcopy(stock))
    want = logits(stock, device)
    assert not torch.allclose(want, unpatched, atol=1e-4)
    assert_close(logits(fused, device), want, rtol=1e-4, atol=1e-4)
    monkeypatch.undo()
    assert_close(logits(fused, device), unpatched, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "forward"), (F, "linear")])
def test_a_patch_of_a_linear_layer_takes_effect(device, monkeypatch, owner, name):
    (stock, fused), x = dense(), torch.randn(3, 8)
    monkeypatch.setattr(owner, name, distorted(getattr(owner, name)))
    assert_close(fused(x), stock(x))


def test_a_reassigned_activation_takes_effect(device):
    pair = FAMILIES["bert"].pair(device)
    for model in pair:
        model.bert.encoder.layer[0].intermediate.intermediate_act_fn.act = torch.sin
    assert_close(*(logits(model, device) for model in pair), rtol=1e-4, atol=1e-4)


def test_a_hook_on_every_layer_sees_every_call(device):
    def calls(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(type(layer).__name__)):
            logits(model, device)
        return seen

    stock, fused = FAMILIES["llama"].pair(device)
    assert calls(fused) == calls(stock)


def test_a_layer_is_fused_again_once_its_hook_is_gone(device):
    (_, fused), x = dense(), torch.randn(3, 8)
    with fused[1].register_forward_hook(lambda *_: None):
        assert "bias_gelu" not in called_ops(lambda: fused(x))
    assert "bias_gelu" in called_ops(lambda: fused(x))


def test_a_model_that_is_cast_later_is_still_fused(device):
    fused = FAMILIES["t5"].pair(device)[1].bfloat16()
    assert "rmsnorm" in called_ops(lambda: logits(fused, device))


def test_t5_stays_fused_after_giving_its_hidden_states(device):
    fused = FAMILIES["t5"].pair(device)[1]
    before = called_ops(lambda: logits(fused, device))
    logits(fused, device, output_hidden_states=True)
    assert called_ops(lambda: logits(fused, device)) == before


@pytest.mark.parametrize("first", ["hooks", "optimize"])
def test_accelerates_hooks(device, first):
    from accelerate import hooks

    stock, fused = FAMILIES["llama"].pair(device)
    model = fused if first == "optimize" else copy.deepcopy(stock)
    hooks.attach_align_device_hook_on_blocks(
        model, execution_device=device, offload=True, weights_map=stock.state_dict()
    )
    if first == "hooks":
        ops.optimize(model)
    assert "rmsnorm" in called_ops(lambda: assert_close(logits(model, device), logits(stock, device)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: torch.func.jvp(model, (x,), (x,)),
        lambda model, x: torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x),
        lambda model, x: torch.jit.trace(model, x)(x + 1),
        lambda model, x: torch.jit.script(model)(x),
        lambda model, x: torch.fx.symbolic_trace(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
    ],
    ids=["vmap", "jvp", "per-sample gradients", "trace", "script", "fx", "export"],
)
def test_transforms(device, transform):
    (stock, fused), x = dense(), torch.randn(3, 8)
    parts = list(fused.modules())
    assert_close(transform(fused, x), transform(stock, x), rtol=1e-4, atol=1e-5)
    assert list(fused.modules()) == parts
    assert "bias_gelu" in called_ops(lambda: fused(x))


def test_a_traced_model_holds_only_stock_operators(device):
    traced = torch.jit.trace(dense()[1], torch.randn(3, 8))
    torch.jit.save(traced, io.BytesIO())
    assert "lightop" not in str(traced.inlined_graph).replace("/lightop/", "")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantisation_still_folds_batch_norms(device):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    (stock, fused), x = convolutional(), torch.randn(2, 3, 5, 5)
    for fold in (lambda model: quantization.fuse_modules(model, ["0", "1", "2"]), quantize_fx.fuse_fx):
        folded = fold(copy.deepcopy(fused))
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
        assert_close(folded(x), stock(x), rtol=1e-4, atol=1e-5)


def test_a_registry_of_subclasses_is_not_told(device):
    class Registered(nn.Module):
        seen = ()

        def __init_subclass__(cls):
            Registered.seen += (cls,)

    class Norm(Registered):
        def forward(self, x):
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)

    fused = ops.optimize(Norm())
    assert called_ops(lambda: copy.deepcopy(fused)(torch.randn(2, 8))) == {"rmsnorm"}
    assert Registered.seen == (Norm,)


def test_a_whole_models_forward_is_fused(device, tmp_path):
    class Model(transformers.PreTrainedModel):
        config_class = transformers.BertConfig

        def __init__(self, config):
            super().__init__(config)
            self.up = nn.Linear(8, 8)
            self.post_init()

        def forward(self, x):
            return F.gelu(self.up(x))

    (stock, fused), x = twins(Model(transformers.BertConfig())), torch.randn(3, 8)
    assert called_ops(lambda: assert_close(fused(x), stock(x))) == {"bias_gelu"}
    fused.save_pretrained(tmp_path)
    assert_close(Model.from_pretrained(tmp_path)(x), stock(x))


def test_diffusers_finds_a_fused_block_in_its_registry(device):
    from diffusers.hooks._helpers import TransformerBlockRegistry
    from diffusers.models.attention import BasicTransformerBlock
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    for cls in (BasicTransformerBlock, FluxTransformerBlock):
        block = ops.optimize(cls(8, 2, 4))
        assert type(block) is not cls
        assert TransformerBlockRegistry.get(block.__class__) is TransformerBlockRegistry.get(cls)


def test_a_norms_input_may_be_overwritten_where_the_stock_code_kept_a_copy(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = LlamaRMSNorm(8)

        def forward(self, x):
            x = x * 2
            x += self.norm(x)
            return x

    x = torch.randn(3, 8, dtype=torch.bfloat16, requires_grad=True)
    gradients = [torch.autograd.grad(model.bfloat16()(x).square().sum(), x) for model in twins(Block())]
    assert_close(*gradients, rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("breaks_graph", [False, True])
def test_each_class_has_its_own_allowance_of_compiled_graphs(device, tmp_path, breaks_graph):
    source = """
class Layer{0}(torch.nn.Module):
    def forward(self, x):
        if {1}:
            torch._dynamo.graph_break()
        return self.norm(x + x.sin()) * {0}
"""
    count = torch._dynamo.config.recompile_limit + 2
    (tmp_path / "layers.py").write_text("import torch" + "".join(source.format(n, breaks_graph) for n in range(count)))
    classes, x, fused = runpy.run_path(str(tmp_path / "layers.py")), torch.randn(2, 8, device=device), []
    torch.compiler.reset()
    for number in range(count):
        layer = classes[f"Layer{number}"]()
        layer.norm = torch.nn.LayerNorm(8, device=device)
        run = torch.compile(
            ops.optimize(layer), backend=lambda graph, _: fused.append("lightop" in graph.code) or graph
        )
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            run(x)
    assert sum(fused) == count
