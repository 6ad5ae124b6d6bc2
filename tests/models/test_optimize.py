"""optimize(model) on each framework's own layers."""

import copy

import numpy as np
import pytest

from lightop._fuse import swap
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
    assert capsys.readouterr().out.splitlines()[1].split() == ["LayerNorm", "3", "1", "fused"]
    assert all(type(model[i]) is framework.api.nn.LayerNorm for i in (1, 2, 3))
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


def test_what_is_not_known_is_left_and_reported(eager_framework, capsys):
    nn = eager_framework.library.nn

    class ChannelsFirst(nn.LayerNorm):
        pass

    wrapped, wide = nn.LayerNorm(8), nn.LayerNorm(8)
    wrapped.forward = lambda x: x
    wide.to(dtype=eager_framework.library.float64)
    model = eager_framework.api.optimize(nn.Sequential(ChannelsFirst(8), wrapped, wide), verbose=True)
    assert [type(layer) for layer in model] == [ChannelsFirst, nn.LayerNorm, nn.LayerNorm]
    report = capsys.readouterr().out
    assert all(reason in report for reason in ("a subclass", "forward has been replaced", "got float64"))


def test_the_model_may_be_a_norm_and_a_second_call_changes_nothing(eager_framework, capsys):
    layer = eager_framework.api.optimize(eager_framework.library.nn.LayerNorm(8))
    assert capsys.readouterr().out == ""
    assert type(eager_framework.api.optimize(layer, verbose=True)) is eager_framework.api.nn.LayerNorm
    assert "already lightop's" in capsys.readouterr().out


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
    monkeypatch.setattr(swap, "device_kind", lambda device: "cuda")
    eager_framework.api.optimize(stock_model(eager_framework))
    ours = [warning for warning in recwarn if "lightop.optimize" in str(warning.message)]
    assert len(ours) == (not swap.HAS_CUDA_KERNELS)
    for warning in ours:
        assert "LIGHTOP_CUDA_ARCHS=90 pip install" in str(warning.message)
        assert warning.filename == __file__
