"""A parameter that does not reach the loss gets no gradient, so weight decay and momentum leave it alone."""

import gc

import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu
WIDTH = 8


def models(library):
    nn = blocks.layers_of(library)

    class Both(nn.Module):
        def forward(self, x):
            total = x + self.mix(x)
            return self.norm(total), total

    class Joined(nn.Module):
        def forward(self, x):
            total = x + self.mix(x)
            y = total + self.mix(self.norm(total))
            return y, y * 2

    class Second(nn.Module):
        def forward(self, x):
            return self.part(x)[1]

    def make(cls):
        part = blocks.block(cls, mix=nn.Linear(WIDTH, WIDTH), norm=nn.LayerNorm(WIDTH))
        part.padding = nn.Sequential(*[nn.Identity() for _ in range(12)])  # too large to be read with its caller
        return blocks.block(Second, part=part)

    return {cls.__name__: lambda cls=cls: make(cls) for cls in (Both, Joined)}


def decayed(library, model, traced, x):
    """Its parameters after two steps."""
    if is_paddle(library):
        optimiser = library.optimizer.SGD(0.1, model.parameters(), weight_decay=0.5)
    else:
        optimiser = library.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)
    step = blocks.training_step(library, model, traced, optimiser=optimiser)
    for _ in range(2):
        step(x * 0.5, x)
    del step
    gc.collect()  # see docs/paddle.md on to_static
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("name", ["Both", "Joined"])
def test_weight_decay_moves_only_what_it_moves_in_the_stock_model(paddle_or_oneflow, monkeypatch, name):
    library, api, traced = paddle_or_oneflow.library, paddle_or_oneflow.api, paddle_or_oneflow.traced
    blocks.fuse_at_any_size(api, monkeypatch)
    stock, model = blocks.twins(api, library, models(library)[name])
    x = random_tensor(library, (4, WIDTH))
    with counted_ops(api) as counts:
        for got, want in zip(*(decayed(library, each, traced, x) for each in (model, stock)), strict=True):
            assert_close(got, want)
    assert set(counts) == {"ln_add_dropout_bias" if name == "Joined" else "layernorm"}
