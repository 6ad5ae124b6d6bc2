"""`quantize` on every framework: what it replaces, what it leaves, and what it says."""

import copy
import gc
import re
import weakref

import numpy as np
import pytest

from tests.models import blocks
from tests.oracle.arrays import Array

TOLERANCES = {"w8a8": 0.02, "fp8": 0.08, "w4a16": 0.2, "w4a8": 0.2}


def language_model(driver):
    nn, is_paddle = driver.library.nn, driver.framework == "paddle"

    class Mixture(nn.Layer if is_paddle else nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.shared_expert_gate = nn.Linear(64, 3), nn.Linear(64, 1)
            self.experts = (nn.LayerList if is_paddle else nn.ModuleList)([nn.Linear(64, 64) for _ in range(3)])

        def forward(self, x):
            weights = nn.functional.softmax(self.gate(x), -1) * self.shared_expert_gate(x).sigmoid()
            return sum(weights[:, e : e + 1] * expert(x) for e, expert in enumerate(self.experts))

    driver.seed(0)
    layers = nn.Embedding(50, 64), nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 64), Mixture(), nn.Linear(64, 50)
    return driver.place(nn.Sequential(*layers))


def named(driver, model):
    return dict(model.named_sublayers() if driver.framework == "paddle" else model.named_modules())


def quantised_names(driver, model):
    return [name for name, layer in named(driver, model).items() if isinstance(layer, driver.api.nn.QuantizedLinear)]


def run(driver, model):
    return driver.to_numpy(model(driver.tensor(Array(np.arange(50.0), "int64"))))


@pytest.mark.parametrize("scheme", TOLERANCES)
def test_it_replaces_the_linear_layers_and_says_what_it_left(eager_framework, scheme, capsys):
    model = language_model(eager_framework)
    want = run(eager_framework, model)
    assert eager_framework.api.quantize(model, scheme, group_size=32) is model
    assert quantised_names(eager_framework, model) == ["1", "3", "4.experts.0", "4.experts.1", "4.experts.2"]
    assert (model[1].packed.fp8, model[1].activation_bits) == (scheme == "fp8", 16 if scheme == "w4a16" else 8)
    assert 0 < np.linalg.norm(run(eager_framework, model) - want) < TOLERANCES[scheme] * np.linalg.norm(want)
    assert capsys.readouterr().err.splitlines() == [
        f"lightop.quantize: 5 layers to {scheme}. Left in float:",
        "  an embedding: 0",
        "  a router: 4.gate, 4.shared_expert_gate",
        "  the output head: 5",
    ]


def test_each_float_layer_is_freed_before_the_next_is_rounded(eager_framework, monkeypatch):
    from lightop._quantize import converter

    model, counts, rounded = language_model(eager_framework), [], converter.rounded_experts
    floats = [weakref.ref(layer) for layer in (model[1], model[3], *model[4].experts)]

    def counting(*arguments):
        gc.collect(1 if eager_framework.framework == "torch" else 2)
        counts.append(sum(each() is not None for each in floats))
        return rounded(*arguments)

    monkeypatch.setattr(converter, "rounded_experts", counting)
    eager_framework.api.quantize(model, "w4a16")
    assert counts == [5, 4, 3, 2, 1]


def test_slow_work_shows_its_progress(eager_framework, monkeypatch, capsys):
    monkeypatch.setattr("lightop._quantize.progress._SECONDS_IN_A_LOG", -1)
    eager_framework.api.quantize(language_model(eager_framework), "w8a8")
    assert "lightop.quantize: 4 of 5 layers\n" in capsys.readouterr().err
    eager_framework.api.quantize(language_model(eager_framework), "w8a8", verbose=False)
    assert capsys.readouterr().err == ""


def test_exclusions_and_a_second_scheme(eager_framework):
    model, quantize = language_model(eager_framework), eager_framework.api.quantize
    quantize(model, "w4a16", exclude=["1", "4.experts.*"])
    assert quantised_names(eager_framework, model) == ["3"]
    quantize(model, "w8a8", exclude=type(model[4]))
    assert (model[1].packed.bits, model[3].packed.bits, len(quantised_names(eager_framework, model))) == (8, 4, 2)
    with pytest.warns(UserWarning, match="(?s)found nothing to quantise.*excluded: 4.experts"):
        quantize(model, "w8a8", exclude="4")


def test_shared_tied_subclassed_and_spoiled_layers(eager_framework, capsys):
    nn = eager_framework.library.nn

    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, first, second, spoiled = (nn.Linear(8, 8) for _ in range(4))
    second.weight = first.weight
    eager_framework.assign(spoiled.weight, Array(np.full((8, 8), np.nan)))
    model = eager_framework.place(
        nn.Sequential(nn.Sequential(shared), nn.Sequential(shared), first, second, Doubling(8, 8), spoiled)
    )
    eager_framework.api.quantize(model, "w4a16")
    assert model[0][0] is model[1][0] is not shared
    assert capsys.readouterr().err.splitlines()[1:] == [
        "  tied to another layer: * (2)",
        "  has code of its own: 4",
        "  has weights that are not finite: 5",
    ]


def test_hooks_and_the_mode_carry_over(eager_framework):
    model, calls = language_model(eager_framework), []
    model.eval()
    model[1].register_forward_pre_hook(lambda layer, inputs: calls.append(layer))
    run(eager_framework, eager_framework.api.quantize(model, "w8a8"))
    assert calls == [model[1]]
    assert not model[1].training


def test_a_state_loads_into_a_model_that_was_quantised_alike(eager_framework):
    model = language_model(eager_framework)
    other = copy.deepcopy(model)
    eager_framework.assign(other[1].weight, Array(np.zeros(other[1].weight.shape)))
    for each in (model, other):
        eager_framework.api.quantize(each, "w4a8")
    (other.set_state_dict if eager_framework.framework == "paddle" else other.load_state_dict)(model.state_dict())
    np.testing.assert_array_equal(run(eager_framework, other), run(eager_framework, model))


def test_wrong_arguments_change_nothing(eager_framework):
    model, quantize = language_model(eager_framework), eager_framework.api.quantize
    for error, message, call in [
        (ValueError, "scheme must be one of w8a8, w4a16, w4a8, fp8, got 'nf4'", lambda: quantize(model, "nf4")),
        (
            ValueError,
            "group_size must be 32, 64 or a multiple of 128",
            lambda: quantize(model, "w4a16", group_size=100),
        ),
        (TypeError, "group_size must be an integer or None", lambda: quantize(model, "w4a16", group_size="128")),
        (ValueError, "exclude has 'head', which names no layer", lambda: quantize(model, "w8a8", exclude="head")),
        (TypeError, "model must be a ", lambda: quantize("a name", "w8a8")),
        (TypeError, "model must contain its layers", lambda: quantize(model[1], "w8a8")),
    ]:
        with pytest.raises(error, match=re.escape(f"lightop.quantize: {message}")):
            call()
    assert quantised_names(eager_framework, model) == []


def test_code_that_casts_to_a_weights_dtype_gets_the_float_one(framework):
    library, is_paddle = framework.library, framework.framework == "paddle"

    class Casting(blocks.layers_of(library).Module):
        def forward(self, x):
            weight = self.linear.weight
            assert list(weight.shape) == ([64, 32] if is_paddle else [32, 64])
            return self.linear(x.astype(weight.dtype) if is_paddle else x.to(weight.dtype))

    model = framework.place(blocks.block(Casting, linear=library.nn.Linear(64, 32)))
    x = framework.tensor(Array(np.linspace(-0.9, 0.9, 128).reshape(2, 64)))
    want = framework.to_numpy(model(x))
    framework.api.quantize(model, "w8a8", verbose=False)
    run = blocks.runner(library, model, framework.traced and framework.framework != "torch")
    assert np.linalg.norm(framework.to_numpy(run(x)) - want) < TOLERANCES["w8a8"] * np.linalg.norm(want)
    model.to(dtype="float16") if is_paddle else model.half()
    assert model.linear.weight.dtype == library.float16


def test_code_that_needs_a_weights_values_is_told_what_to_do(eager_paddle_or_oneflow):
    driver = eager_paddle_or_oneflow
    weight = driver.api.quantize(language_model(driver), "w8a8", verbose=False)[1].weight
    with pytest.raises(AttributeError, match="give that layer to quantize's `exclude`"):
        weight.numpy()
    x = driver.tensor(Array(np.ones((64, 64))))
    for use in (lambda: x * weight, lambda: x @ weight, lambda: driver.library.nn.functional.linear(x, weight)):
        with pytest.raises((TypeError, ValueError, AttributeError)):
            use()
