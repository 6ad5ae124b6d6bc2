"""optimize finds activations, gates, scales and shifts in their usual spellings, and leaves their near misses."""

import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu


@pytest.fixture
def host(eager_framework, monkeypatch):
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)
    return eager_framework


def spellings(library):
    """Each name's forward, and the lightop ops of one call."""
    F, found = library.nn.functional, {}
    is_torch = library.__name__ == "torch"

    def runs(*ops):
        return lambda forward: found.setdefault(forward.__name__, (forward, set(ops)))

    @runs("bias_relu")
    def relu(self, x, c):
        return F.relu(self.up(x))

    @runs("bias_act")
    def leaky_relu(self, x, c):
        return F.leaky_relu(self.up(x), 0.3)

    @runs("bias_act")
    def mish(self, x, c):
        return F.mish(self.up(x))

    @runs("bias_act")
    def squared_relu(self, x, c):
        return library.square(F.relu(x))

    @runs("bias_act")
    def quick_gelu(self, x, c):
        return x * F.sigmoid(1.702 * x)

    @runs("glu")
    def another_steepness(self, x, c):
        return x * F.sigmoid(1.7 * x)

    @runs("bias_act")
    def lone_gelu(self, x, c):
        return F.gelu(x) + x

    @runs("bias_act")
    def lone_mish(self, x, c):
        return F.mish(x)

    @runs("bias_act")
    def softplus(self, x, c):
        return F.softplus(x + self.mix.bias)

    @runs("bias_act")
    def lone_elu(self, x, c):
        return F.elu(x, 0.5)

    @runs("bias_act")
    def soft_cap(self, x, c):
        return 2.0 * library.tanh(x / 2.0)

    @runs("l2_normalize_columns")
    def normalize(self, x, c):
        return F.normalize(x)

    @runs("l2_normalize")
    def normalize_written_out(self, x, c):
        return x * (3.0 / x.norm(2, -1, True).clip(min=2.5))

    @runs()
    def length_with_a_ceiling(self, x, c):
        return x / x.norm(2, -1, True).clip(min=1.0, max=2.5)

    @runs(*["bias_act"] * is_torch)
    def lone_silu(self, x, c):
        return F.silu(x)

    @runs(*["bias_glu"] * is_torch)
    def lone_glu_of_channels(self, x, c):
        return F.glu(x, 1)

    @runs()
    def tanh_which_keeps_its_result(self, x, c):
        return library.tanh(self.up(x))

    @runs("glu")
    def gated_relu(self, x, c):
        return F.relu(self.mix(x)) * x

    @runs("bias_swiglu")
    def halves(self, x, c):
        gate, up = self.up(x).chunk(2, -1)
        return up * F.silu(gate)

    @runs("bias_glu")
    def gate_in_the_second_half(self, x, c):
        up, gate = library.chunk(self.up(x), 2, 2)
        return up * F.gelu(gate)

    @runs("swiglu")
    def halves_of_another_axis(self, x, c):
        gate, up = x.chunk(2, 1)
        return F.silu(gate) * up

    @runs("swiglu")
    def half_that_is_read_again(self, x, c):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up + up

    @runs("bias_glu")
    def frameworks_glu(self, x, c):
        return F.glu(self.up(x))

    @runs("rmsnorm")
    def gemma(self, x, c):
        return x * library.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + self.mix.bias)

    @runs("rn_add_dropout")
    def gemma_after_a_residual(self, x, c):
        x = x + library.tanh(x)
        return (self.mix.bias + 1) * (x * library.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    @runs("rmsnorm")
    def weight_of_a_norm_before_a_sum(self, x, c):
        return x + self.mix.bias * (x * library.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    @runs("scale_add")
    def layer_scale(self, x, c):
        return x + library.tanh(x) * self.mix.bias

    @runs("scale_add", "layernorm")
    def layer_scale_and_norm(self, x, c):
        x = x + self.mix.bias * library.tanh(x)
        return self.norm(x) - x

    @runs("gate_add")
    def gate(self, x, c):
        return x + self.mix(c).unsqueeze(1) * library.tanh(x)

    @runs("gate_add")
    def gate_from_a_branch(self, x, c):
        if c.ndim == 3:
            gate = self.mix(c)
        else:
            gate, _, _, _ = self.wide(c).unsqueeze(1).chunk(4, -1)
        return x + gate * library.tanh(x)

    @runs()
    def gate_of_each_token_from_a_branch(self, x, c):
        if c.ndim == 2:
            gate = self.mix(x)
        else:
            gate, _, _, _ = self.wide(c).unsqueeze(1).chunk(4, -1)
        return x + gate * library.tanh(x)

    @runs()
    def gate_of_one_channel(self, x, c):
        return x + library.tanh(x) * self.mix(c)[:, :1].unsqueeze(1)

    @runs("layernorm", "modulate")
    def modulation(self, x, c):
        scale, shift = self.up(c).chunk(2, 1)
        return self.norm(x) * (1 + scale[:, None]) + shift[:, None]

    @runs("layernorm")
    def modulation_of_each_token(self, x, c):
        scale, shift = self.up(x).chunk(2, -1)
        return self.norm(x) * (1 + scale) + shift

    @runs("gate_add", "layernorm", "modulate")
    def diffusion_block(self, x, c):
        gate, scale, shift, _ = self.wide(c).unsqueeze(1).chunk(4, -1)
        x = x + gate * library.tanh(x)
        return (shift + (scale + 1) * self.bare_norm(x)) - x

    return found


def model_of(library, forward):
    nn = blocks.layers_of(library)
    bare = {"weight_attr": False, "bias_attr": False} if is_paddle(library) else {"elementwise_affine": False}
    linears = {"mix": nn.Linear(8, 8), "up": nn.Linear(8, 16), "wide": nn.Linear(8, 32)}
    cls = type(forward.__name__, (nn.Module,), {"forward": forward})
    return blocks.block(cls, **linears, norm=nn.LayerNorm(8), bare_norm=nn.LayerNorm(8, **bare))


def step(library, model, samples):
    """The result, and the gradients of the inputs and of the parameters that have one."""
    inputs = random_tensor(library, (samples, 6, 8)), random_tensor(library, (samples, 8), 2)
    for each in inputs:
        setattr(each, *(("stop_gradient", False) if is_paddle(library) else ("requires_grad", True)))
    y = model(*inputs)
    (y * random_tensor(library, tuple(y.shape), 3)).sum().backward()
    return [y.detach(), *(each.grad for each in (*inputs, *model.parameters()) if each.grad is not None)]


def ops_of_an_equal_step(host, name, samples):
    forward, _ = spellings(host.library)[name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found nothing")
        stock, model = blocks.twins(host.api, host.library, lambda: model_of(host.library, forward))
    with counted_ops(host.api) as counts:
        results = step(host.library, model, samples)
    for got, want in zip(results, step(host.library, stock, samples), strict=True):
        assert_close(got, want)
    return set(counts)


@pytest.mark.parametrize("name", spellings(blocks.Anything()))
def test_a_spelling_runs_its_ops_and_changes_no_result(host, name):
    assert ops_of_an_equal_step(host, name, 3) == spellings(host.library)[name][1]


def test_a_tensor_without_axes_gives_the_stock_result(host):
    library, F = host.library, host.library.nn.functional

    def forward(self, x, c):
        alone = F.softplus(x), F.silu(x), F.gelu(x), x * F.sigmoid(1.702 * x), 2.0 * library.tanh(x / 2.0)
        return (*alone, F.silu(x) * c, library.square(F.relu(x)), c + F.dropout(x, 1.0, training=True))

    stock, model = blocks.twins(host.api, library, lambda: model_of(library, forward))
    x = random_tensor(library, (3,)).sum()
    for got, want in zip(model(x, x * 2), stock(x, x * 2), strict=True):
        assert list(got.shape) == list(want.shape)
        assert_close(got, want)


def test_one_samples_scale_and_shift_are_the_norms_parameters(host):
    assert ops_of_an_equal_step(host, "diffusion_block", 1) == {"gate_add", "layernorm"}


@pytest.mark.parametrize("name", ["relu", "gate_in_the_second_half", "gemma", "layer_scale", "diffusion_block"])
def test_the_steps_compile_whole(pytorch, name):
    torch = pytorch.library
    stock, model = blocks.twins(pytorch.api, torch, lambda: model_of(torch, spellings(torch)[name][0]))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for got, want in zip(step(torch, compiled, 3), step(torch, stock, 3), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("scaled", "op"), [(True, "scale_add"), (False, "add_droppath")])
def test_drop_path_joins_the_sum(pytorch, scaled, op):
    torch = pytorch.library

    class Branch(torch.nn.Module):
        def forward(self, x, branch):
            branch = branch * self.gamma if self.scaled else branch
            kept = branch.new_empty((branch.shape[0],) + (1,) * (branch.ndim - 1)).bernoulli_(self.keep)
            return x + branch * kept.div_(self.keep)

    model = pytorch.api.optimize(
        blocks.block(Branch, gamma=torch.nn.Parameter(torch.ones(2)), scaled=scaled, keep=0.75)
    )
    with counted_ops(pytorch.api) as counts:
        y = model(torch.ones(4000, 3, 2), torch.full((4000, 3, 2), 3.0)).detach().reshape(4000, -1).numpy()
    assert set(counts) == {op}
    np.testing.assert_allclose(np.unique(y), [1, 5], rtol=1e-6)
    assert (y == y[:, :1]).all()
    assert 0.21 < (y == 1).mean() < 0.29


def test_a_fused_relu_keeps_no_more_than_the_stock_one(pytorch):
    torch, nn = pytorch.library, pytorch.library.nn

    def kept_bytes(model):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(torch.ones(64, 8))
        return sum(storages.values())

    stock, model = blocks.twins(
        pytorch.api, torch, lambda: nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
    )
    with counted_ops(pytorch.api) as counts:
        assert kept_bytes(model) == kept_bytes(stock)
    assert set(counts) == {"bias_relu"}
