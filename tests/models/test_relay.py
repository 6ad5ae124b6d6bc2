"""The sum that ends one layer of a loop runs in the next layer's first norm, unless something could see it."""

import numpy as np
import pytest

from tests.models import blocks

WIDTH, LAYERS = 16, 3


def stack_of(library, loop):
    nn = library.nn
    is_paddle = blocks.is_paddle(library)
    Layer, List = (nn.Layer, nn.LayerList) if is_paddle else (nn.Module, nn.ModuleList)

    def linear():
        return nn.Linear(WIDTH, WIDTH, **{"bias_attr" if is_paddle else "bias": False})

    class Block(Layer):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(WIDTH), linear()
            self.unused = List([nn.Identity() for _ in range(12)])  # too large to be read as part of the loop

        def forward(self, x, gain=1.0):
            residual = x
            x = self.mix(self.norm(x)).tanh() * gain
            x = residual + x
            return x

    class Stack(Layer):
        def __init__(self):
            super().__init__()
            self.layers = List([Block() for _ in range(LAYERS)])

        forward = loop

    return Stack()


def plain(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


def with_arguments(self, x):
    for index in range(len(self.layers)):
        x = self.layers[index](x, gain=index + 0.5)
    return x * 2


def collecting(self, x):
    seen = []
    for layer in self.layers:
        x = layer(x)
        seen.append(x)
    return sum(seen)


def naming_it_twice(self, x):
    for layer in self.layers:
        x = layer(x, x)
    return x


def observed(library, model, x):
    x = x.detach()
    setattr(x, *(("stop_gradient", False) if blocks.is_paddle(library) else ("requires_grad", True)))
    y = model(x)
    (y * y).sum().backward()
    grads = [each.grad for each in (x, *model.parameters())]
    results = [np.array(each.detach().numpy()) for each in (y, *grads)]
    model.clear_gradients() if blocks.is_paddle(library) else model.zero_grad()
    return results


def sums_in_norms(framework, monkeypatch, loop, change=lambda model: None):
    library, api = framework.library, framework.api
    if framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)
    model, x = stack_of(library, loop), blocks.random_tensor(library, (2, 5, WIDTH))
    want = observed(library, model, x)
    api.optimize(model)
    change(model)
    with blocks.counted_ops(api) as counts:
        got = observed(library, model, x)
    for own, stock in zip(got, want, strict=True):
        np.testing.assert_allclose(own, stock, rtol=0, atol=1e-5 * np.abs(stock).max())
    return counts["ln_add_dropout"]


@pytest.mark.parametrize(("loop", "count"), [(plain, 2), (with_arguments, 2), (collecting, 0), (naming_it_twice, 0)])
@pytest.mark.unsampled
def test_a_loop(eager_framework, monkeypatch, loop, count):
    assert sums_in_norms(eager_framework, monkeypatch, loop) == count


@pytest.mark.parametrize(("hooked", "count"), [(0, 1), (1, 0), (2, 1)])
@pytest.mark.unsampled
def test_a_hook_gets_the_whole_sum(eager_framework, monkeypatch, hooked, count):
    shapes = []

    def hook(model):
        model.layers[hooked].register_forward_pre_hook(lambda _, given: shapes.extend(list(x.shape) for x in given))

    assert sums_in_norms(eager_framework, monkeypatch, plain, hook) == count
    assert shapes == [[2, 5, WIDTH]]
