"""The losses' layers pass on each of their options."""

import copy

import pytest

from tests.ops.lattice.cases import LOSS_LAYERS
from tests.ops.lattice.ragged import assert_same, loss_and_gradient, ragged_batch


@pytest.mark.parametrize(
    ("layer_name", "arguments", "options"),
    [
        ("CTCLoss", (), {"blank": 0}),
        ("CTCLoss", (3, 0, "sum", False), {"blank": 3, "reduction": "sum", "time_major": False}),
        ("RNNTLoss", (), {"blank": 0}),
        (
            "RNNTLoss",
            (-1, 0.125, "none"),
            {"blank": -1, "clamp": 0.125, "reduction": "none", "fastemit_lambda": 0.5},
        ),
    ],
)
def test_a_layer_is_its_function(eager_framework, layer_name, arguments, options):
    name = LOSS_LAYERS[layer_name]
    batch = ragged_batch(name, blank=options["blank"])
    if "time_major" in options:
        batch, options = batch.batch_major(), options | {"zero_infinity": True}
        batch.logit_lengths[0] = 1  # too few for its target
    keywords = {name: options[name] for name in ("zero_infinity", "fastemit_lambda") if name in options}
    layer = copy.deepcopy(getattr(eager_framework.api.nn, layer_name)(*arguments, **keywords))
    tensors = batch.on(eager_framework)
    want = loss_and_gradient(eager_framework, getattr(eager_framework.api, name), *tensors, **options)
    assert_same(loss_and_gradient(eager_framework, layer, *tensors), want)


@pytest.mark.parametrize(
    ("name", "text"),
    [("CTCLoss", "logits_time_major=True, zero_infinity=False"), ("RNNTLoss", "clamp=-1.0, fastemit_lambda=0.0")],
)
def test_a_layer_shows_its_options(eager_framework, name, text):
    layer = getattr(eager_framework.api.nn, name)()
    assert repr(layer) == f"{name}(blank=0, reduction='mean', {text})"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CTCLoss", {"clamp": 1}, "clamp must not be positive, got 1"),
        *((name, {"reduction": "avg"}, "reduction must be one of none, sum, mean, got 'avg'") for name in LOSS_LAYERS),
    ],
)
def test_a_wrong_option_is_refused_at_once(eager_framework, name, options, message):
    with pytest.raises(ValueError, match=rf"lightop\.{name}: {message}"):
        getattr(eager_framework.api.nn, name)(**options)
