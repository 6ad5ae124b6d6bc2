"""optimize on what follows a convolution: its bias, frozen batch norms, and sums with a ReLU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import lightop.torch as ops
from tests.models.torch.family import Family, FamilyChecks, called_ops
from tests.models.torch.test_sequences import noise


class Frozen(nn.Module):
    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean"):
            self.register_buffer(name, torch.randn(channels))
        self.register_buffer("running_var", torch.rand(channels) + 0.5)

    def forward(self, x):
        weight, bias = self.weight.reshape(1, -1, 1, 1), self.bias.reshape(1, -1, 1, 1)
        scale = weight * (self.running_var.reshape(1, -1, 1, 1) + 1e-5).rsqrt()
        return x * scale + (bias - self.running_mean.reshape(1, -1, 1, 1) * scale)


class ShapedLast(Frozen):
    def forward(self, x):
        scale = self.weight / torch.sqrt(self.running_var + 0.1)
        return x * scale[:, None, None] + (self.bias - scale * self.running_mean)[:, None, None]


class AddsItsMean(Frozen):
    def forward(self, x):
        scale = self.weight / torch.sqrt(self.running_var + 0.1)
        return x * scale[:, None, None] + (self.bias + scale * self.running_mean)[:, None, None]


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        y = self.layers(x)
        y += x.tanh()
        return F.relu(y, inplace=True)


class Excitation(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(4, 2, 1), nn.SiLU(), nn.Conv2d(2, 4, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


def network():
    return nn.Sequential(
        *(conv(), nn.ReLU(inplace=True), Excitation(), Residual(conv(bias=False), Frozen(4))),
        *(Residual(conv(), nn.BatchNorm2d(4)), nn.GroupNorm(2, 4), nn.LeakyReLU(0.2), conv(), nn.GELU()),
    )


OPS = frozenset({"channel_affine_relu", "channel_bias_act", "bn_add_relu", "gn_act"})
NETWORK = Family("network", network, lambda model, device: model(noise(model, device, 3, 4, 6, 5)), OPS, rate=1e-2)


@pytest.mark.parametrize("family", [NETWORK], ids=str)
class TestFamilies(FamilyChecks):
    pass


def thawed():
    norm = Frozen(4)
    norm.weight = nn.Parameter(norm.weight)
    return norm


IMAGES = (3, 4, 6, 5)
RUNS = {
    "1-D": (lambda: [nn.Conv1d(4, 4, 3), nn.Hardswish()], (3, 4, 9), {"channel_bias_act"}),
    "3-D": (lambda: [nn.Conv3d(4, 4, 1), nn.ReLU()], (2, 4, 3, 3, 3), {"channel_affine_relu"}),
    "reflected": (lambda: [conv(padding_mode="reflect"), nn.Softplus()], IMAGES, {"channel_bias_act"}),
    "residual": (lambda: [Residual(conv())], IMAGES, {"channel_affine_relu"}),
    "one image": (lambda: [conv(), nn.ReLU()], (4, 4, 4), set()),
    "frozen": (lambda: [ShapedLast(4), nn.ReLU()], IMAGES, {"channel_affine_relu"}),
    "frozen and SiLU": (lambda: [Frozen(4), nn.SiLU()], IMAGES, {"bn_act_eval"}),
    "frozen, of one image": (lambda: [ShapedLast(4), nn.ReLU()], (4, 4, 4), set()),
    "frozen, of one channel": (lambda: [Frozen(1), nn.ReLU()], IMAGES, set()),
    "not frozen": (lambda: [thawed(), nn.ReLU()], IMAGES, set()),
    "another formula": (lambda: [AddsItsMean(4), nn.ReLU()], IMAGES, set()),
}


@pytest.mark.filterwarnings("ignore:lightop.optimize found nothing")
@pytest.mark.parametrize("name", RUNS)
def test_a_run_or_its_near_miss(name, device):
    make, shape, wanted = RUNS[name]
    stock, x = nn.Sequential(*make()).to(device), torch.randn(shape, device=device, requires_grad=True)
    fused = ops.optimize(copy.deepcopy(stock))

    def step(model):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            y = model(x)
            return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])

    assert called_ops(lambda: fused(x)) == wanted
    assert_close(step(fused), step(stock), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("norm", [nn.Identity(), Frozen(4), nn.BatchNorm2d(4)], ids=lambda norm: type(norm).__name__)
def test_backward_keeps_no_more_images_than_the_stock_codes(norm, device):
    stock = nn.Sequential(Residual(conv(), copy.deepcopy(norm)), conv()).to(device)

    def kept_images(model):
        x, kept = torch.randn(IMAGES, device=device, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            model(x)
        return len({t.data_ptr() for t in kept if t.shape == IMAGES})

    assert kept_images(ops.optimize(copy.deepcopy(stock))) == kept_images(stock)


def test_the_gradient_is_that_of_an_evaluation_which_training_follows(device):
    """PyTorch's own is not: its backward reads the statistics that training has changed since."""
    stock = nn.Sequential(nn.BatchNorm2d(4, momentum=0.5), nn.SiLU()).to(device)
    x, direction = torch.randn(2, *IMAGES, device=device).unbind()

    def loss(model, x):
        y = model.eval()(x)
        model.train()(x.detach() * 3)
        return y.square().sum()

    ahead, behind = (loss(copy.deepcopy(stock).double(), x.double() + step * direction) for step in (1e-4, -1e-4))
    (gradient,) = torch.autograd.grad(loss(ops.optimize(copy.deepcopy(stock)), x.requires_grad_()), x)
    assert_close((gradient * direction).sum().double(), (ahead - behind) / 2e-4, rtol=1e-4, atol=1e-3)


class ScaledBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.gamma = conv(), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.branch(x).mul(self.gamma.reshape(1, -1, 1, 1)) + x


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_layer_scale_over_channels_is_fused_where_they_come_last(device, layout):
    stock, x = ScaledBranch().to(device), torch.randn(2, 4, 5, 3, device=device).contiguous(memory_format=layout)
    fused = ops.optimize(copy.deepcopy(stock))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = fused(x)
    assert any(event.name == "lightop::scale_add" for event in profile.events()) == (layout == torch.channels_last)
    want = stock(x)
    assert got.stride() == want.stride()
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), model.gamma) for y, model in ((got, fused), (want, stock))))
