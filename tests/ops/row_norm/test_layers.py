"""The row norm layers, against the oracle of the op that each one wraps."""

import copy
import pickle

import numpy as np
import pytest

from tests.ops import SPECS
from tests.ops.row_norm.cases import ROW_NORM_LAYERS
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_matches, expected

each_layer = pytest.mark.parametrize("name", ROW_NORM_LAYERS)


def make_layer(driver, name, shape, rate=0.5, **options):
    rates = (rate,) if "Drop" in name else ()
    return driver.place(getattr(driver.api.nn, name)(shape, *rates, **options))


def run_layer(driver, layer, arrays, grads=(), wanted=(), **options):
    return driver.prepare(lambda layer, **t: layer(*t.values(), **options), arrays, grads, wanted, layer)()


@each_layer
@pytest.mark.parametrize("normalized_shape", [(12,), (3, 4)])
def test_evaluation(framework, name, normalized_shape):
    spec = SPECS[ROW_NORM_LAYERS[name]]
    case = spec.case((5, 12), eps=0.25, **({"training": False} if spec.mask_probe else {}))
    layer = make_layer(framework, name, normalized_shape, eps=0.25)
    layer.eval()
    for parameter in spec.optional:
        framework.assign(getattr(layer, parameter), case.tensors[parameter])

    def unflattened(array):
        return Array(array.values.reshape(*array.shape[:-1], *normalized_shape))

    arrays = {name: unflattened(array) for name, array in case.tensors.items() if name not in spec.optional}
    options = {"return_sum": True} if "residual" in arrays else {}
    result = run_layer(framework, layer, arrays, list(map(unflattened, case.grads)), tuple(arrays), **options)

    def flattened(array):
        assert array.shape[-len(normalized_shape) :] == normalized_shape
        return Array(array.values.reshape(*array.shape[: -len(normalized_shape)], 12))

    result.outputs = list(map(flattened, result.outputs))
    result.grads = {name: flattened(grad) for name, grad in result.grads.items()}
    assert_matches(result, {key: value for key, value in expected(case).items() if key in result.named()})


@pytest.mark.parametrize("name", [name for name in ROW_NORM_LAYERS if "Drop" in name])
def test_training_drops_at_the_given_rate(framework, name):
    framework.seed(0)
    tensors, read_mask = SPECS[ROW_NORM_LAYERS[name]].mask_probe()
    kept = read_mask(run_layer(framework, make_layer(framework, name, tensors["x"].shape[-1], 0.25), tensors).outputs)
    assert kept.mean() == pytest.approx(0.75, abs=0.015)


@each_layer
def test_copies_and_state(eager_framework, name):
    layer = make_layer(eager_framework, name, 8)
    assert list(layer.state_dict()) == list(SPECS[ROW_NORM_LAYERS[name]].optional)
    assert not make_layer(eager_framework, name, 8, elementwise_affine=False).state_dict()
    assert repr(copy.deepcopy(layer)) == repr(layer)
    assert repr(layer).startswith(name)
    assert f"lightop.{eager_framework.framework}.nn\n{name}\n".encode() in pickle.dumps(type(layer), protocol=0)


@pytest.mark.parametrize(
    ("normalized_shape", "x_shape", "affine"), [(8, (2, 9), True), (8, (2, 9), False), ((3, 4), (2, 4, 3), True)]
)
def test_a_wrong_shape_is_refused(eager_framework, normalized_shape, x_shape, affine):
    layer = make_layer(eager_framework, "LayerNorm", normalized_shape, elementwise_affine=affine)
    with pytest.raises(ValueError, match=r"lightop\.\w+: .*shape.* got"):
        layer(eager_framework.tensor(Array(np.ones(x_shape))))


@pytest.mark.parametrize("name", ["LnDropout", "LnDropPath"])
def test_a_wrong_rate_is_refused(eager_framework, name):
    with pytest.raises(ValueError, match=rf"lightop\.{name}: drop\w+ must be between 0 and 1, got 1.5"):
        make_layer(eager_framework, name, 8, 1.5)
