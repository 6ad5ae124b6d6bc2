"""On Paddle and OneFlow, optimize fuses the runs that a Sequential or a block's own code proves."""

import copy
import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor, runner, twins

pytestmark = pytest.mark.cpu
MODELS = ["residual", "encoder", "sequence"]


@pytest.fixture
def host(paddle_or_oneflow, monkeypatch):
    paddle_or_oneflow.seed(0)
    blocks.fuse_at_any_size(paddle_or_oneflow.api, monkeypatch)
    return paddle_or_oneflow


def pair_and_input(host, name, *options):
    make, shape, _ = blocks.user_models(host.library)[name]
    return *twins(host.api, host.library, lambda: make(*options)), random_tensor(host.library, shape)


@pytest.mark.parametrize("name", MODELS)
def test_training_and_then_inference_follow_the_stock_model(host, name):
    stock, model, x = pair_and_input(host, name)
    with counted_ops(host.api) as counts:
        blocks.assert_trains_alike(host.library, stock, model, host.traced, x * 0.5, x)
    calls = 1 if host.traced else 50
    assert counts == {op: count * calls for op, count in blocks.user_models(host.library)[name][2].items()}
    stock.eval(), model.eval()
    assert_close(runner(host.library, model, host.traced)(x), stock(x))


@pytest.mark.parametrize("name", MODELS)
def test_parameters_stay_and_copies_and_second_calls_change_nothing(host, name, capsys):
    make, shape, ops = blocks.user_models(host.library)[name]
    model, x = make(), random_tensor(host.library, shape)
    parameters, stock_class, want = list(model.parameters()), type(model), model(x)
    host.api.optimize(model, verbose=True)
    assert "(the model)  fused: " in capsys.readouterr().out
    assert isinstance(model, stock_class)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))

    fused_class = type(model)
    assert type(host.api.optimize(model)) is fused_class
    if name != "encoder" or host.framework == "paddle":  # OneFlow cannot copy its own Dropout's generator
        with counted_ops(host.api) as counts:
            assert_close(copy.deepcopy(model)(x), want)
        assert counts == ops


def test_dropout_is_drawn_anew_at_its_rate(host):
    nn = blocks.layers_of(host.library)

    class Dropped(nn.Module):
        def forward(self, x):
            return x + self.dropout(x)

    model = host.api.optimize(blocks.block(Dropped, dropout=nn.Dropout(0.25)))
    x, run = host.library.ones([100, 100]), runner(host.library, model, host.traced)
    with counted_ops(host.api) as counts:
        first, second = (np.array(run(x).numpy()) for _ in range(2))
    assert set(counts) == {"add_dropout"}
    np.testing.assert_allclose(np.unique(first), [1, 1 + 1 / 0.75], rtol=1e-6)
    assert 0.22 < (first == 1).mean() < 0.28
    assert (first != second).any()
    model.eval()
    assert (model(x).numpy() == 2).all()


def test_hooks_and_subclasses_are_reported_and_take_effect_later_too(host):
    nn, make = blocks.layers_of(host.library), blocks.user_models(host.library)["residual"][0]

    class Halved(nn.ReLU):
        def forward(self, x):
            return x * 0.5

    def hook(model):
        register = "register_forward_post_hook" if host.framework == "paddle" else "register_forward_hook"
        getattr(model.bn2, register)(lambda layer, inputs, y: y * 2)

    def subclass(model):
        model.relu = Halved()

    warnings.filterwarnings("ignore", "lightop.optimize found nothing")
    for change, reason in (
        (hook, "it has a hook or another forward, so the layer round it must call it"),
        (subclass, "no pattern matches it together with what is next to it"),
    ):
        left = make()
        left.eval()
        change(left)
        assert [
            (entry.fused, entry.detail) for entry in host.api.explain(host.api.optimize(left)) if entry.name == "bn2"
        ] == [(False, reason)]

        stock, model, x = pair_and_input(host, "residual")
        change(stock), change(model)
        assert_close(*(runner(host.library, each, host.traced)(x) for each in (model, stock)))


def test_sums_that_broadcast_and_float64_run_the_stock_layers(host):
    stock, model, x = pair_and_input(host, "residual")
    pool = "AdaptiveAvgPool2D" if host.framework == "paddle" else "AdaptiveAvgPool2d"
    for each in (stock, model):
        each.shortcut = getattr(host.library.nn, pool)(1)
    with counted_ops(host.api) as counts:
        assert_close(runner(host.library, model, host.traced)(x), stock(x))
        for each in (stock, model):
            each.to(dtype=host.library.float64)
        assert_close(model(x.to(host.library.float64)), stock(x.to(host.library.float64)))
    assert counts == {"bn_act": 1}
