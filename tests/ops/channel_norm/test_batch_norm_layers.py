"""The batch norm layers keep their state just as each framework's own layers do, eagerly and in graphs."""

import numpy as np
import pytest

from tests.oracle.arrays import Array, random_array

SHAPES = {"1d": (5, 4, 3), "2d": (3, 4, 2, 5), "3d": (2, 4, 2, 3, 2)}
# Options that each framework's layer has.
OPTIONS = {
    "torch": [{"momentum": 0.3}, {"momentum": None}, {"track_running_stats": False}, {"affine": False}],
    "paddle": [{"momentum": 0.3}, {"use_global_stats": True}, {"use_global_stats": False}, {"data_format": "NHWC"}],
    "oneflow": [{"momentum": 0.3}, {"eps": 0.5}, {"track_running_stats": False}, {"affine": False}],
}


def layer_pair(driver, rank, **options):
    stock_name = f"BatchNorm{rank.upper() if driver.framework == 'paddle' else rank}"
    classes = getattr(driver.library.nn, stock_name), getattr(driver.api.nn, f"FuseBatchNormRelu{rank}")
    return [driver.place(cls(4, **options)) for cls in classes]


def state(driver, layer):
    return {name: driver.array(tensor).values for name, tensor in layer.state_dict().items()}


def assert_same_course(driver, stock, fused, shape):
    relu, rng = driver.library.nn.functional.relu, np.random.default_rng(0)
    arrays, grads = {"x": random_array(rng, shape, mean=2.0)}, [random_array(rng, shape)]
    for mode, count in (("train", 3), ("eval", 1)):
        steps = []
        for layer, function in [(stock, lambda layer, x: relu(layer(x))), (fused, lambda layer, x: layer(x))]:
            getattr(layer, mode)()
            steps.append(driver.prepare(function, arrays, grads, ("x",) if mode == "train" else (), layer))
        for _ in range(count):
            want, got = (step().named() for step in steps)
            for name in want:
                np.testing.assert_allclose(got[name].values, want[name].values, rtol=1e-4, atol=1e-5, err_msg=name)
        want, got = state(driver, stock), state(driver, fused)
        assert list(got) == list(want)
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=1e-5, err_msg=f"{name} after {mode}")


@pytest.mark.filterwarnings("ignore:When training, we now always track")
@pytest.mark.parametrize("rank", SHAPES)
def test_each_rank(framework, rank):
    assert_same_course(framework, *layer_pair(framework, rank), SHAPES[rank])


@pytest.mark.filterwarnings("ignore:When training, we now always track")
@pytest.mark.parametrize("index", range(4))
def test_the_frameworks_options(eager_framework, index):
    layers = layer_pair(eager_framework, "2d", **OPTIONS[eager_framework.framework][index])
    assert_same_course(eager_framework, *layers, (3, 4, 5, 4))


def test_the_running_variance_follows_the_frameworks_habit(framework):
    layer = framework.place(framework.api.nn.FuseBatchNormRelu2d(1))
    framework.prepare(lambda layer, x: layer(x), {"x": Array.of(np.arange(12).reshape(2, 1, 2, 3))}, layer=layer)()
    name, want = ("_variance", 2.091667) if framework.framework == "paddle" else ("running_var", 2.2)
    assert state(framework, layer)[name] == pytest.approx([want], abs=1e-6)


def test_a_layer_used_twice_in_a_step_updates_twice(framework):
    layer, x = framework.place(framework.api.nn.FuseBatchNormRelu1d(1)), Array.of([[0], [4]])
    step = framework.prepare(lambda layer, x: layer(layer(x) + 9.5), {"x": x}, [x], ("x",), layer)
    if framework.framework == "oneflow" and framework.traced:  # which refuses its own layer too
        with pytest.raises(ValueError, match="a whole buffer that no earlier op has updated"):
            step()
        return
    step()
    # The batches' means are 2 and then 10.
    assert state(framework, layer)["_mean" if framework.framework == "paddle" else "running_mean"] == pytest.approx(
        [1.18], abs=1e-5
    )


@pytest.mark.parametrize("first_is_fused", [False, True])
@pytest.mark.parametrize("first_trains", [False, True])
def test_paddle_may_update_statistics_that_a_pending_batch_norm_used(paddlepaddle, first_is_fused, first_trains):
    """As a shared layer does, whose small inputs stay with Paddle's own op."""
    paddle, api, observed = paddlepaddle.library, paddlepaddle.api, []
    F = paddle.nn.functional

    def stock(x, mean, variance, training):
        weight, bias = paddle.ones([4]), paddle.zeros([4])
        return F.relu(F.batch_norm(x, mean, variance, weight, bias, training, 0.5))

    def fused(x, mean, variance, training):
        return api.bn_relu(x, mean, variance, training=training, momentum=0.5, unbiased_running_var=False)

    for first, second in ((fused if first_is_fused else stock, fused), (stock, stock)):
        x = paddle.linspace(-3, 5, 24).sin().reshape([2, 4, 3]).detach().requires_grad_()
        mean, variance = paddle.zeros([4]), paddle.ones([4])
        y = first(x, mean, variance, first_trains)
        second(3 * x.detach() + 1, mean, variance, True)
        (y * y).sum().backward()
        observed.append([each.numpy() for each in (mean, variance, x.grad)[: 2 + first_trains]])
    for own, want in zip(*observed, strict=True):
        np.testing.assert_allclose(own, want, atol=1e-4)


def test_a_wrong_rank_is_refused(eager_framework):
    with pytest.raises(ValueError, match="expected 4D input"):
        layer_pair(eager_framework, "2d")[1](eager_framework.tensor(Array(np.ones((2, 4, 3)))))
