"""optimize(model) on each framework's own layers."""

import copy

import numpy as np
import pytest

from lightop._fuse import models
from lightop._ops.mlp import verdicts
from tests.oracle.arrays import random_array


def stock_model(driver):
    nn = driver.library.nn
    driver.seed(0)
    shared = nn.LayerNorm(8, 1e-3)
    model = nn.Sequential(
        nn.Linear(8, 8), shared, nn.LayerNorm([3, 8]), nn.LayerNorm(8, elementwise_affine=False), shared
    )
    rng = np.random.default_rng(0)
    for parameter in driver.place(model).parameters():
        driver.assign(parameter, random_array(rng, tuple(parameter.shape)))
    return model


def test_results_parameters_and_keys_stay(framework, capsys):
    stock = stock_model(framework)
    model = copy.deepcopy(stock)
    parameters = list(model.parameters())
    assert framework.api.optimize(model, verbose=True) is model
    assert ["LayerNorm", "3", "1", "fused:", "norm"] in map(str.split, capsys.readouterr().out.splitlines())
    assert isinstance(model[1], framework.library.nn.LayerNorm)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())

    x = random_array(np.random.default_rng(1), (4, 3, 8))
    got, want = (framework.prepare(lambda layer, x: layer(x), {"x": x}, layer=m)().outputs[0] for m in (model, stock))
    np.testing.assert_allclose(got.values, want.values, rtol=1e-4, atol=1e-4)


def test_training_follows_the_stock_model(eager_framework):
    x = eager_framework.tensor(random_array(np.random.default_rng(1), (4, 3, 8)))

    def losses(model):
        history = []
        for _ in range(4):
            loss = ((model(x) - x) ** 2).mean()
            history.append(loss.item())
            parameters = list(model.parameters())
            for parameter, grad in zip(parameters, eager_framework.grad([loss], parameters, None), strict=True):
                eager_framework.assign(parameter, eager_framework.array(parameter - 0.1 * grad))
        return history

    want = losses(stock_model(eager_framework))
    assert want[-1] < want[0]
    np.testing.assert_allclose(losses(eager_framework.api.optimize(stock_model(eager_framework))), want, rtol=1e-5)


def test_what_cannot_run_fused_is_left_and_reported(eager_framework):
    nn, api = eager_framework.library.nn, eager_framework.api

    class Subclass(nn.LayerNorm):
        pass

    wrapped, wide = nn.LayerNorm(8), nn.LayerNorm(8)
    wrapped.forward = lambda x: x
    wide.to(dtype=eager_framework.library.float64)
    subclass, wrapped, wide = api.explain(api.optimize(nn.Sequential(Subclass(8), wrapped, wide)))
    assert (subclass.name, subclass.kind, subclass.fused) == ("0", "Subclass", True)
    assert (wrapped.fused, wrapped.detail) == (False, "its forward has been replaced")
    assert not wide.fused
    assert "got float64" in wide.detail


def test_the_model_may_be_a_norm_and_a_second_call_changes_nothing(eager_framework, capsys):
    api, norm = eager_framework.api, eager_framework.library.nn.LayerNorm
    assert "`optimize` has not been called" in str(api.explain(norm(8)))
    layer = api.optimize(norm(8))
    assert capsys.readouterr().out == ""
    fused_class = type(layer)
    assert type(api.optimize(layer)) is fused_class is not norm
    assert type(api.restore(layer)) is norm


@pytest.mark.parametrize("exclude", ["2", ["[2]"], ("3", "2")])
def test_excluded_layers_stay_stock(eager_framework, exclude):
    api, model = eager_framework.api, stock_model(eager_framework)
    api.optimize(api.optimize(model), exclude=exclude)
    assert type(model[2]) is eager_framework.library.nn.LayerNorm is not type(model[1])
    assert {entry.detail for entry in api.explain(model) if entry.name == "2"} == {"it is excluded"}
    assert all(entry.fused for entry in api.explain(api.optimize(model)))


def test_an_excluded_part_is_called_by_the_layer_round_it(eager_framework, monkeypatch):
    monkeypatch.setattr(verdicts, "has_fast_kernels", lambda: False)  # or the linear layer would be fused by itself
    nn, api = eager_framework.library.nn, eager_framework.api
    with pytest.warns(UserWarning, match="found nothing to fuse"):
        model = api.optimize(nn.Sequential(nn.Linear(8, 8), nn.GELU()), exclude=[nn.GELU])
    assert type(model) is nn.Sequential


def test_a_mistaken_exclusion_is_refused_and_changes_nothing(eager_framework):
    api, model = eager_framework.api, stock_model(eager_framework)
    with pytest.raises(ValueError, match=r"exclude has 'vision\.\*', which names no layer"):
        api.optimize(model, exclude=["1", "vision.*"])
    with pytest.raises(TypeError, match="exclude must hold names, patterns or classes, got LayerNorm"):
        api.optimize(model, exclude=[model[1]])
    assert not any(entry.fused for entry in api.explain(model))


def test_something_else_is_refused(eager_framework):
    with pytest.raises(TypeError, match=r"lightop\.optimize: model must be a .*, got dict"):
        eager_framework.api.optimize({})


@pytest.mark.cpu
def test_a_swapped_norm_that_is_cast_to_float64_runs_the_stock_code(eager_framework):
    library = eager_framework.library
    stock, layer = library.nn.LayerNorm(8), eager_framework.api.optimize(library.nn.LayerNorm(8))
    x = library.arange(24, dtype=library.float64).reshape([3, 8]) ** 2
    for norm in (stock, layer):
        norm.to(dtype=library.float64)
    assert layer(x).tolist() == stock(x).tolist()


def test_a_model_on_a_gpu_warns_if_the_build_has_no_kernels_for_it(eager_framework, monkeypatch, recwarn):
    monkeypatch.setattr(models, "device_kind", lambda device: "cuda")
    eager_framework.api.optimize(stock_model(eager_framework))
    ours = [warning for warning in recwarn if "lightop.optimize" in str(warning.message)]
    assert len(ours) == (not models.HAS_CUDA_KERNELS)
    for warning in ours:
        assert "LIGHTOP_CUDA_ARCHS=90 pip install" in str(warning.message)
        assert warning.filename == __file__
