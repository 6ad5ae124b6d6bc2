"""Under autocast, a norm that feeds only matmuls writes 16 bits, and a block's weights are cast together."""

import collections
import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightop.torch as ops

pytestmark = pytest.mark.usefixtures("pytorch")
WIDTH = 16


@pytest.fixture(autouse=True)
def autocast_cache():
    """Weights are cast into it, and an ONNX export that raises leaves it switched off for the process."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    yield
    torch.set_autocast_cache_enabled(was_enabled)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.spare = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.first(x) * self.second(x.view(x.shape))


class Gate(Mixer):
    def forward(self, x):
        return self.first(x) * x


class Passer(Mixer):
    def forward(self, *arguments):
        return self.first(arguments[0]) + arguments[0]


class AsksDtype(Mixer):
    def forward(self, x):
        return self.first(x).to(x.dtype) * 1.001


class InFloat32(Mixer):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.first(x)


class Keeper(Mixer):
    def forward(self, x):
        self.last_input = x
        return self.first(x)


class Block(nn.Module):
    def __init__(self, mixer=Mixer):
        super().__init__()
        self.norm, self.mixer = nn.LayerNorm(WIDTH), mixer()

    def forward(self, x):
        return x * self.mixer(self.norm(x))


class ByFunction(Block):
    def forward(self, x):
        normalised = self.norm(x)
        return F.linear(normalised, self.mixer.first.weight) * (normalised @ self.mixer.second.weight)


class PostNorm(Block):
    def forward(self, x):
        x = self.norm(x + x.tanh())
        return x * self.mixer(x)


class WholeInFloat32(Block):
    def inner(self, x):
        return self.mixer(self.norm(x))

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return self.inner(x)


def step(model, x, run=lambda model, x: model(x), dtype=torch.bfloat16):
    model.zero_grad()
    with torch.autocast(x.device.type, dtype):
        y = run(model, x)
    y.float().square().sum().backward()
    return {"y": y.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def profiled(function, *arguments):
    """How often each operator ran, and how many tensors of each rank were cast."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        function(*arguments)
    events = profile.events()
    casts = [each for each in events if each.name == "aten::_to_copy"]
    ranks = collections.Counter(len(each.input_shapes[0]) for each in casts)
    return collections.Counter(each.name for each in events), ranks


def assert_alike(got, want, tolerance=2**-6):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=tolerance * tensor.abs().max().item(), msg=name)


def pair(model, device):
    torch.manual_seed(0)
    return model.to(device), ops.optimize(copy.deepcopy(model)), torch.randn(2, 5, WIDTH, device=device)


def dtype_of_norm(model, x, autocast=True):
    """As the first matmul to read it gets it."""
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.extend([args[0].dtype] if function is F.linear else [])
            return function(*args, **kwargs or {})

    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast), Spy():
        model(x)
    return seen[0]


@pytest.mark.parametrize("block", [Block, ByFunction])
def test_a_norm_that_only_matmuls_read_writes_16_bits(device, block):
    stock, fused, x = pair(block(), device)
    assert (dtype_of_norm(fused, x), dtype_of_norm(fused, x, autocast=False)) == (torch.bfloat16, torch.float32)
    for dtype in (torch.bfloat16, torch.float16, torch.bfloat16):
        assert_alike(step(fused, x, dtype=dtype), step(stock, x, dtype=dtype))


@pytest.mark.parametrize(
    ("block", "mixer"),
    [(PostNorm, Mixer), (WholeInFloat32, Mixer), *((Block, m) for m in (Gate, Passer, AsksDtype, InFloat32, Keeper))],
)
def test_a_norm_that_anything_else_reads_keeps_its_dtype(device, block, mixer):
    stock, fused, x = pair(block(mixer), device)
    assert dtype_of_norm(fused, x) == torch.float32
    assert_alike(step(fused, x), step(stock, x))


@pytest.mark.parametrize("part", ["norm", "mixer", "mixer.second"])
def test_a_later_hook_sees_float32(device, part):
    _, fused, x = pair(Block(), device)
    step(fused, x)
    seen = []
    fused.get_submodule(part).register_forward_hook(lambda _, given, y: seen.append(y if part == "norm" else given[0]))
    step(fused, x)
    assert [each.dtype for each in seen] == [torch.float32]


class Activated(Mixer):
    def forward(self, x):
        return self.spare(self.first(x)) * self.second(x)


def test_a_hook_that_a_hook_adds_sees_float32(device):
    def add_hook(*_):
        fused.mixer.second.register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))

    (_, fused, x), seen = pair(Block(Activated), device), []
    assert dtype_of_norm(fused, x) == torch.bfloat16
    fused.mixer.spare.register_forward_hook(add_hook)
    step(fused, x)
    assert seen == [torch.float32]


def test_weights_are_cast_together_and_the_unused_get_no_gradient(device):
    stock, fused, x = pair(PostNorm(), device)
    first = step(fused, x)
    counts, casts = profiled(step, fused, x)
    assert (counts["lightop::cast_together"], casts[1], casts[2]) == (1, 0, 0)
    assert_alike(step(fused, x), first, tolerance=0)
    assert_alike(first, step(stock, x))


class Separable(nn.Module):
    def __init__(self):
        super().__init__()
        self.depthwise, self.pointwise = nn.Conv2d(8, 8, 3, groups=8, bias=False), nn.Conv2d(8, 8, 1, bias=False)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        return self.pointwise(torch.relu(self.norm(self.depthwise(x))))


def test_channels_last_weights_are_cast_together_and_keep_their_strides(device):
    stock = Separable().to(device, memory_format=torch.channels_last)
    fused, x = ops.optimize(copy.deepcopy(stock)), torch.randn(2, 8, 6, 6, device=device)

    def train(model):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        y.float().square().sum().backward()
        return y, model.depthwise.weight.grad, model.pointwise.weight.grad

    train(fused)
    assert profiled(train, fused)[0]["lightop::cast_together"] == 1
    for got, want in zip(train(fused), train(stock), strict=True):
        assert got.stride() == want.stride()
        torch.testing.assert_close(got, want, rtol=0, atol=2**-5 * want.abs().max().item())


def frozen(model):
    model.mixer.first.weight.requires_grad_(False)


def clipped_by_a_hook(model):
    model.mixer.second.register_forward_pre_hook(lambda layer, _: layer.weight.data.clamp_(-0.1, 0.1) is None or None)


def clipped_by_an_earlier_part(model):
    model.mixer.first.register_forward_hook(lambda *_: model.mixer.second.weight.data.mul_(0.5) is None or None)


def replaced(model):
    model.mixer.first = nn.Identity()


def left_unused(model):
    model.mixer.second.forward = lambda x: x


@pytest.mark.parametrize("change", [frozen, clipped_by_a_hook, clipped_by_an_earlier_part, replaced, left_unused])
def test_a_change_after_the_first_step(device, change):
    stock, fused, x = pair(PostNorm(), device)
    step(fused, x)
    change(stock), change(fused)
    for _ in range(2):
        assert_alike(step(fused, x), step(stock, x))


class Clipper(Mixer):
    def forward(self, x):
        self.first.weight.data.mul_(0.5)
        return self.first(x) * self.second(x)


class InFloat16(Mixer):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16):
            y = self.first(x)
        return y * self.second(x)


def twice_in_one_region(model, x):
    model(x).float().sum().backward()
    return model(x)


@pytest.mark.parametrize(
    ("mixer", "run"),
    [
        (Clipper, nn.Module.__call__),
        (InFloat16, nn.Module.__call__),
        (Mixer, twice_in_one_region),
        (Mixer, lambda model, x: checkpoint(model, x, use_reentrant=False)),
        (Mixer, lambda model, x: checkpoint(model, x.detach().requires_grad_(), use_reentrant=True)),
    ],
)
def test_casting_ahead_changes_no_result(device, mixer, run):
    stock, fused, x = pair(PostNorm(mixer), device)
    for _ in range(3):
        assert_alike(step(fused, x, run), step(stock, x, run))


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_a_language_model_casts_neither_a_norm_s_result_nor_a_lone_weight(device, model_type):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=40, num_hidden_layers=2, head_dim=8, **sizes)
    stock, fused, _ = pair(transformers.AutoModel.from_config(config), device)
    ids, weights = torch.arange(2, 36, device=device).view(2, 17), torch.randn(32, device=device)

    def run(model, ids):
        return model(ids, use_cache=False).last_hidden_state * weights

    def forward(model):
        with torch.autocast(device, torch.bfloat16):
            run(model, ids)

    assert_alike(step(fused, ids, run), step(stock, ids, run), tolerance=2**-5)
    (counts, casts), (_, stock_casts) = profiled(forward, fused), profiled(forward, stock)
    assert counts["lightop::cast_together"] >= 1
    assert stock_casts[3] - casts[3] >= 2 * 5
    assert stock_casts[2] - casts[2] >= 2 * 4
