"""optimize on flowvision's models, and cancel_transposes."""

import flowvision.models
import oneflow as flow
import pytest
from flowvision.models.resnet import BasicBlock, Bottleneck
from flowvision.models.vision_transformer import Block
from oneflow import nn

import lightop.oneflow as ops
from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor, twins
from tests.models.pickles import through_pickle


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    flow.manual_seed(0)
    blocks.fuse_at_any_size(ops, monkeypatch)


def residual_blocks():
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8))
    return nn.Sequential(BasicBlock(4, 4), Bottleneck(4, 2, downsample=shortcut))


@pytest.mark.filterwarnings("ignore:nn.RMSLayerNorm has been deprecated")
@pytest.mark.parametrize("make", [lambda: nn.GroupNorm(2, 4), lambda: nn.LayerNorm(4), lambda: nn.RMSLayerNorm(4)])
def test_norms_that_are_cast_to_float64_run_the_stock_code(make):
    class Graph(nn.Graph):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def build(self, x):
            return self.model(x)

    stock, model = (each.double() for each in twins(ops, flow, lambda: nn.Sequential(make(), nn.SiLU())))
    assert type(model[0]) is not type(stock[0])
    x = random_tensor(flow, (2, 4, 3, 4)).double()
    for form in (model, through_pickle(model), Graph(model)):
        assert flow.allclose(form(x), stock(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("make", "shape", "result", "wanted"),
    [
        (residual_blocks, (4, 4, 6, 6), (4, 8, 6, 6), {"bn_act": 3, "bn_add_relu": 2}),
        (
            lambda: Block(16, 2),
            (3, 5, 16),
            (3, 5, 16),
            {"layernorm": 1, "ln_add_dropout_bias": 1, "bias_gelu": 1, "bias_dropout_add": 1},
        ),
    ],
    ids=["resnet", "vit"],
)
def test_flowvision_blocks_train_as_the_stock_ones(make, shape, result, wanted, traced):
    stock, model = twins(ops, flow, make)
    with counted_ops(ops) as counts:
        blocks.assert_trains_alike(
            flow, stock, model, traced, random_tensor(flow, result, 2), random_tensor(flow, shape)
        )
    assert counts == {op: count * (1 if traced else 50) for op, count in wanted.items()}


def test_a_whole_resnet_and_its_pickle():
    stock, model = twins(ops, flow, flowvision.models.resnet18)
    stock.eval(), model.eval()
    x = random_tensor(flow, (1, 3, 32, 32))
    with counted_ops(ops) as counts:
        assert_close(through_pickle(model)(x), stock(x))
    assert counts == {"bn_act": 9, "bn_add_relu": 8}


def test_a_part_with_graph_settings_is_still_called():
    stock, model = twins(ops, flow, lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU()))
    graph, x = blocks.runner(flow, model, True), random_tensor(flow, (3, 4))
    graph.model[1].to(nn.graph.GraphModule).activation_checkpointing = True
    with counted_ops(ops) as counts:
        assert_close(graph(x), stock(x))
    assert not counts


def there_and_back(x):
    return x.permute(1, 2, 0).permute(2, 0, 1)


def shared_middle(x):
    middle = (x * 2).permute(1, 2, 0)
    return middle.permute(2, 0, 1).sin(), middle.cos()


def returned_middle(x):
    middle = (x * 2).permute(1, 2, 0)
    return middle, middle.permute(2, 0, 1)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (there_and_back(x).sin(),), 0),
        (lambda x: (there_and_back(x), x), 0),
        (lambda x: (there_and_back(there_and_back(x)) + x,), 0),
        (lambda x: (x.permute(1, 2, 0).permute(1, 2, 0).permute(1, 2, 0).sin(),), 0),
        (lambda x: (x.permute(1, 2, 0).permute(1, 2, 0).sin(),), 2),
        (shared_middle, 1),
        (returned_middle, 1),
    ],
)
def test_inverse_transposes_cancel(function, left):
    graph, x = ops.cancel_transposes(blocks.runner(flow, function, True)), random_tensor(flow, (3, 3, 3))
    for got, want in zip(graph(x), function(x), strict=True):
        assert_close(got, want)
    assert blocks.op_types(graph)["transpose"] == left


def test_they_cancel_in_a_training_graph():
    blocks.check_transposes_cancel_in_training(ops, flow, lambda model: model, random_tensor(flow, (4, 4, 4)))


def test_another_version_is_declined(monkeypatch):
    monkeypatch.setattr(flow, "__version__", "1.0.0")
    graph, x = blocks.runner(flow, there_and_back, True), random_tensor(flow, (2, 3, 4))
    with pytest.warns(UserWarning, match=r"private method of OneFlow 0\.9\.0, and this is 1\.0\.0"):
        assert ops.cancel_transposes(graph) is graph
    assert_close(graph(x), x)
    assert blocks.op_types(graph)["transpose"] == 2


def test_bad_calls():
    with pytest.raises(TypeError, match=r"graph must be a oneflow\.nn\.Graph, got Linear"):
        ops.cancel_transposes(nn.Linear(2, 2))
    graph = blocks.runner(flow, there_and_back, True)
    graph(flow.ones(2, 2, 2))
    with pytest.raises(RuntimeError, match="already compiled"):
        ops.cancel_transposes(graph)
