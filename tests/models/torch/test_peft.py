"""PEFT's LoRA layers are fused whenever they come, and all else of PEFT's works as it does on the stock model."""

import copy

import peft
import pytest
import torch
import transformers

import lightop.torch as ops
from tests.models.pickles import through_pickle

pytestmark = pytest.mark.usefixtures("pytorch")
LINEARS = 7


def base_model(device, dtype=torch.float32, layers=1):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=40, num_hidden_layers=layers, use_cache=False, **sizes)
    return transformers.Qwen2ForCausalLM(config).to(device, dtype)


def adapted(model, **options):
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(**defaults | options)).train()


def step(model, autocast=False, **options):
    """The logits, and each gradient."""
    device = next(model.parameters()).device
    ids = torch.arange(2, 36, device=device).view(2, 17)
    model.zero_grad()
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        logits = model(input_ids=ids, **options).logits
    if logits.requires_grad:
        logits.float().square().sum().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def adapters_in(model, run=step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(model)
    return sum(event.count for event in profile.key_averages() if event.key == "lightop::lora")


def assert_near(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=tolerance * tensor.abs().max().item(), msg=name)


ORDERS = {
    "adapters first": lambda model: ops.optimize(adapted(model)),
    "optimize first": lambda model: adapted(ops.optimize(model)),
    "on a copy": lambda model: adapted(copy.deepcopy(ops.optimize(model))),
    "unpickled": lambda model: through_pickle(ops.optimize(adapted(model))),
}


@pytest.mark.parametrize("order", ORDERS)
def test_either_may_come_first(device, order):
    stock, model = adapted(base_model(device, torch.bfloat16)), ORDERS[order](base_model(device, torch.bfloat16))
    assert adapters_in(model) == LINEARS
    assert list(model.state_dict()) == list(stock.state_dict())
    for autocast in (False, True):
        assert_near(step(model, autocast), step(stock, autocast), 2**-4)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, LINEARS),
        ({"use_rslora": True, "bias": "all", "target_modules": ["q_proj", "up_proj"]}, 2),
        ({"use_dora": True}, 0),
        ({"lora_bias": True, "target_modules": ["q_proj"]}, 0),
    ],
    ids=str,
)
def test_options(device, options, fused):
    stock, model = adapted(base_model(device), **options), adapted(ops.optimize(base_model(device)), **options)
    assert adapters_in(model) == fused
    assert_near(step(model), step(stock))


@pytest.mark.cpu
def test_switching_merging_and_hooks_take_effect(device):
    def observed(model):
        torch.manual_seed(2)
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
        seen = [step(model)]
        with model.disable_adapter():
            seen.append(step(model))
        model.eval()
        seen.append(step(model, adapter_names=["second", "__base__"]))
        attention = model.base_model.model.model.layers[0].self_attn
        attention.q_proj.lora_A["default"].register_forward_hook(lambda layer, x, y: y * 2)
        attention.k_proj.base_layer.register_forward_hook(lambda layer, x, y: y * 2)
        seen.append(step(model))
        model.merge_adapter()
        return [*seen, step(model), step(model.merge_and_unload())]

    stock, model = adapted(base_model(device)), ops.optimize(adapted(base_model(device)))
    for got, want in zip(observed(model), observed(stock), strict=True):
        assert_near(got, want)


@pytest.mark.cpu
def test_exclude_and_restore_hold_for_later_adapters(device):
    assert adapters_in(adapted(ops.optimize(base_model(device), exclude=["*.mlp", "*.q_proj"]))) == 3
    assert adapters_in(adapted(ops.restore(ops.optimize(base_model(device))))) == 0
    assert adapters_in(ops.restore(adapted(ops.optimize(base_model(device))))) == 0


def test_no_float32_activation_or_mask_is_kept(device):
    model = ops.optimize(adapted(base_model(device, torch.bfloat16), lora_dropout=0.25))
    layer, saved = model.base_model.model.model.layers[0].mlp.up_proj, []
    x = torch.ones(64, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        first, second = layer(x), layer(x)
    assert {tensor.data_ptr() for tensor in saved if tensor.shape == x.shape} == {x.data_ptr()}
    assert not torch.equal(first, second)
    assert torch.equal(layer.eval()(x), layer(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(device, reentrant):
    def gradients(checkpoints):
        model = ops.optimize(adapted(base_model(device), lora_dropout=0.25).half())
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        torch.manual_seed(3)
        return step(model)

    assert_near(gradients(True), gradients(False), 2**-6)


@pytest.mark.cpu
def test_it_compiles_whole_without_an_eager_step(device):
    stock, model = adapted(base_model(device)), adapted(ops.optimize(base_model(device)))
    torch.compiler.reset()
    model.base_model.model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_near(step(model), step(stock))
    assert adapters_in(model) == LINEARS
