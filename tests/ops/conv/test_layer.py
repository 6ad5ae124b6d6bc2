"""Conv2dBiasAct against the oracle, and against the layer that it extends."""

import copy
import pickle

import numpy as np
import pytest

from tests.ops.conv.cases import CONV, Problem, with_gradients
from tests.oracle.comparison import assert_matches, expected

PROBLEM = Problem(2, (7, 8), 4, 6, 3, 2, (1, 2), 1, 2)
ACTIVATION = {"act": "leaky_relu", "act_param": 0.5}


def make(driver, layer_class, **options):
    return driver.place(layer_class(4, 6, 3, stride=2, padding=(1, 2), groups=2, **options))


def test_values_and_gradients(framework):
    case = with_gradients(CONV.case(PROBLEM, data_format="NCHW", **ACTIVATION), ["x", "residual"])
    layer = make(framework, framework.api.nn.Conv2dBiasAct, **ACTIVATION)
    for name in ("weight", "bias"):
        framework.assign(getattr(layer, name), case.tensors[name])
    arrays = {name: case.tensors[name] for name in case.wanted}
    result = framework.prepare(lambda layer, **t: layer(*t.values()), arrays, case.grads, case.wanted, layer)()
    assert_matches(result, expected(case))


def test_it_loads_the_stock_layers_state(eager_framework):
    nn = eager_framework.library.nn
    stock = make(eager_framework, nn.Conv2D if eager_framework.framework == "paddle" else nn.Conv2d)
    layer = make(eager_framework, eager_framework.api.nn.Conv2dBiasAct)
    assert isinstance(layer, type(stock))
    assert list(layer.state_dict()) == list(stock.state_dict())
    (layer.set_state_dict if eager_framework.framework == "paddle" else layer.load_state_dict)(stock.state_dict())
    x = eager_framework.tensor(CONV.case(PROBLEM, data_format="NCHW").tensors["x"])
    np.testing.assert_allclose(*(eager_framework.array(f(x)).values for f in (layer, stock)), rtol=1e-5, atol=1e-5)


def test_copies(eager_framework):
    layer = make(eager_framework, eager_framework.api.nn.Conv2dBiasAct, **ACTIVATION)
    assert repr(copy.deepcopy(layer)) == repr(layer)
    assert repr(layer).endswith("act='leaky_relu', act_param=0.5)")
    assert f"lightop.{eager_framework.framework}.nn\nConv2dBiasAct\n".encode() in pickle.dumps(type(layer), protocol=0)


def test_a_wrong_option_is_refused_at_once(eager_framework):
    with pytest.raises(ValueError, match=r"lightop\.Conv2dBiasAct: act must be one of identity, relu"):
        eager_framework.api.nn.Conv2dBiasAct(4, 6, 3, act="swish")
    # OneFlow's own layer refuses it first.
    with pytest.raises((ValueError, AssertionError), match=r"padding_mode must be 'zeros', got 'reflect'|^$"):
        eager_framework.api.nn.Conv2dBiasAct(4, 6, 3, padding_mode="reflect")
