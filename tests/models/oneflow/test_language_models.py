"""optimize on OneFlow's fused operators and on T5's attention, with global tensors."""

import copy
import functools

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops
from lightop._fuse.layers import has_rules_class
from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor
from tests.models.oneflow import language_models as models
from tests.models.oneflow.language_models import PLACE, WIDTH, BatchFirstAttention, SequenceFirstAttention


def twins(make):
    flow.manual_seed(0)
    stock = make()
    flow.manual_seed(0)
    return stock, ops.optimize(make())


def states(*shape, seed=1):
    return random_tensor(flow, (*shape, WIDTH), seed).to_global(**PLACE)


def mask(queries, keys):
    """With a query that sees no key, as padding is."""
    visible = np.random.default_rng(0).random((3, 1, queries, keys)) < 0.7
    visible[1, 0, -1] = False
    return flow.tensor(visible, **PLACE)


def train(model, traced, *inputs):
    step = blocks.training_step(flow, model, traced, rate=0.2)
    return [step(inputs[0] * 0.5, *inputs).numpy().item() for _ in range(4)]


def assert_trains_alike(stock, model, traced, *inputs):
    """Gives the ops of one step."""
    with pytest.MonkeyPatch.context() as patch:
        for name, formula in models.GPU_OPERATORS.items():
            patch.setattr(flow._C, name, formula)
        wanted = train(stock, False, *inputs)
    with counted_ops(ops) as counts:
        np.testing.assert_allclose(train(model, traced, *inputs), wanted, rtol=1e-4)
    assert wanted[-1] < wanted[0]
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(got, want)
    return {op: count / (1 if traced else len(wanted)) for op, count in counts.items()}


@pytest.mark.parametrize("traced", [False, True])
def test_berts_fused_operators(traced):
    counts = assert_trains_alike(*twins(models.BertBlock), traced, states(3, 5))
    assert counts == {"layernorm": 1, "ln_add_dropout_bias": 1, "bias_gelu": 2, "bias_dropout_add": 1}


def test_a_norms_check_of_a_fused_sum_still_raises():
    model = twins(models.BertBlock)[1]
    model.norm2.extents = (WIDTH + 1,)
    with pytest.raises(AssertionError, match="another width"):
        model(states(3, 5))


def test_a_fused_bias_and_dropout_drops_in_evaluation_too():
    model, x = twins(models.BertBlock)[1].eval(), states(3, 5)
    model.first.rate = model.second.rate = 1.0
    assert_close(model(x), x)


@pytest.mark.parametrize(
    ("attention", "traced"), [(BatchFirstAttention, False), (BatchFirstAttention, True), (SequenceFirstAttention, True)]
)
def test_t5(attention, traced):
    layout = "bshd" if attention is BatchFirstAttention else "sbhd"
    x, memory = (states(3, length) if layout == "bshd" else states(length, 3) for length in (5, 7))
    counts = assert_trains_alike(*twins(lambda: models.T5Decoder(attention)), traced, x, memory, mask(5, 5), mask(5, 7))
    assert counts == {
        f"self_attention_{layout}": 2,
        f"attention_{layout}": 2,
        "rmsnorm": 2,
        "rn_add_dropout": 4,
        "geglu": 2,
    }


@pytest.mark.parametrize("attention", [BatchFirstAttention, SequenceFirstAttention])
@pytest.mark.parametrize("training", [False, True])
def test_attention_drops_when_the_stock_code_does(attention, training):
    results = []
    for layer in twins(attention):
        layer.train(training).dropout.p = layer.attention_dropout_prob = 1.0
        results.append(layer(states(3, 3), attention_mask=mask(3, 3))[0])
    assert_close(*results)


def test_a_masked_key_has_no_weight_however_high_its_score():
    stock, model = twins(BatchFirstAttention)
    scales = flow.tensor([1.0, 1.0, 1.0, 1.0, 1e6], **PLACE).reshape(5, 1)
    x, visible = states(3, 5) * scales, (scales < 2).reshape(1, 1, 1, 5)
    assert_close(*(layer(x, None, visible)[0][:, :4] for layer in (model, stock)))


def test_other_calls_of_attention_run_the_stock_code():
    stock, model = twins(BatchFirstAttention)
    x, visible = states(3, 5), mask(5, 5)
    with counted_ops(ops) as counts:
        assert_close(*(layer(x, None, visible.to(flow.int64) * 2)[0] for layer in (model, stock)))
        assert_close(*(layer(x, None, visible, use_cache=True)[0][1][0] for layer in (model, stock)))
        assert_close(*(layer(x[:1], None, visible)[0] for layer in (model, stock)))
        for layer in (model, stock):
            layer.query_key_value.register_forward_hook(lambda *_, layer=layer: setattr(layer.dropout, "p", 1.0))
        assert_close(*(layer(x, None, visible)[0] for layer in (model, stock)))
        for layer in (model, stock):
            layer.query_key_value._forward_hooks.clear()
            layer.dropout.p = 0.0
            layer.dropout.register_forward_hook(lambda _, __, weights: 2 * weights)
        assert_close(*(layer(x, None, visible)[0] for layer in (model, stock)))
    assert not counts


def test_a_projection_that_sets_the_rate_of_dropout():
    class Setting(flow.nn.Module):
        def forward(self, x):
            self.dropouts[0].p = 1.0
            return self.inner(x)

    layers, x, visible = twins(BatchFirstAttention), states(3, 5), mask(5, 5)
    for layer in layers:
        layer.query_key_value = blocks.block(Setting, inner=layer.query_key_value, dropouts=[layer.dropout])
    with counted_ops(ops) as counts:
        assert_close(*(layer(x, None, visible)[0] for layer in layers))
    assert counts


def test_attention_is_copied_restored_and_patched(monkeypatch):
    stock, model = twins(BatchFirstAttention)
    x, visible = states(3, 5), mask(1, 5)
    with counted_ops(ops) as counts:
        assert_close(*(layer(x, None, visible)[0] for layer in (copy.copy(model), stock)))
    assert counts == {"self_attention_bshd": 1}
    forward = BatchFirstAttention.forward
    monkeypatch.setattr(BatchFirstAttention, "forward", functools.wraps(forward)(lambda *_: "patched"))
    assert model(x, None, visible) == "patched"
    assert [(entry.fused, entry.detail) for entry in ops.explain(model)] == [(False, "its forward has a decorator")]
    assert type(ops.restore(model)) is BatchFirstAttention


@pytest.mark.filterwarnings("ignore:lightop.optimize found nothing")
@pytest.mark.parametrize(
    "softmax",
    [
        lambda x, dim: flow._C.softmax(x * 0.9, dim),
        lambda x, dim: flow._C.softmax(x, dim) * (x > -5000),
        lambda x, dim: flow._C.softmax(x, dim).detach(),
    ],
    ids=["scaled", "zeros where no key is seen", "no gradient"],
)
def test_attention_that_computes_something_else_is_left(softmax, monkeypatch):
    monkeypatch.setattr(flow, "softmax", softmax)
    model = ops.optimize(BatchFirstAttention())
    assert not has_rules_class(model)
    assert [entry.detail for entry in ops.explain(model) if not entry.fused] == [
        "it computes something else than its rule"
    ]
