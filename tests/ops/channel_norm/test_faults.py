"""Faults that users of other group norm and batch norm kernels have met, with their right values."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.ops.common import ACTIVATIONS
from tests.oracle.arrays import Array, random_array
from tests.oracle.comparison import check

each_format = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
# A set within a warp, within a block, and over many blocks.
each_size = pytest.mark.parametrize("positions", [6, 1000, 40000])
each_kind = pytest.mark.parametrize("kind", ["group", "batch"])


def normalised(driver, kind, x, data_format, dtype="float32"):
    """Of one sample with a set for each channel, so that both norms give the same. `x` is [channels, positions]."""
    tensors = {"x": Array.of([x.T if data_format == "NHWC" else x], dtype)}
    spec, options = (
        (SPECS["groupnorm"], {"num_groups": len(x)}) if kind == "group" else (SPECS["bn_act"], {"act": "identity"})
    )
    case = replace(spec.case_with(tensors, data_format=data_format, **options), wanted=())
    (y,) = driver.run(case).outputs[0].values
    return y.T if data_format == "NHWC" else y


@each_kind
@each_format
@each_size
def test_variance_does_not_cancel(eager, kind, data_format, positions):
    y = normalised(eager, kind, np.tile([9999.0, 10001.0], (4, positions // 2)), data_format)
    np.testing.assert_allclose(y, np.tile([-0.999995, 0.999995], (4, positions // 2)), atol=1e-6)


@each_kind
@each_format
@each_size
def test_a_constant_set_is_zero(eager, kind, data_format, positions):
    np.testing.assert_allclose(
        normalised(eager, kind, np.full((3, positions + 1), 12345.678), data_format), 0, atol=1e-6
    )


@each_kind
@each_format
@each_size
def test_an_outlier_or_a_border_does_not_spoil_the_variance(eager, kind, data_format, positions):
    x = random_array(np.random.default_rng(0), (4, positions)).values
    x[0, 0] = x[1, -1] = x[2, :4] = x[3, : positions // 100] = 3e4
    want = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(normalised(eager, kind, x, data_format), want, rtol=1e-5, atol=1e-5)


@each_kind
@each_format
def test_float16_squares_do_not_overflow(eager, kind, data_format):
    signs = np.tile([1.0, -1.0], (8, 32))
    np.testing.assert_array_equal(normalised(eager, kind, 300 * signs, data_format, "float16"), signs)


@each_format
@pytest.mark.parametrize("op", ["groupnorm", "gn_silu", "celu_gn"])
def test_every_group_size(eager, op, data_format):
    check(eager, SPECS[op].case((2, 6, 3, 5), num_groups=2, data_format=data_format))
    for groups in (1, 2, 3, 5, 8, 12, 24, 40, 120):
        check(eager, SPECS[op].case((2, 120, 2, 4), "float16", num_groups=groups, data_format=data_format))


@each_format
def test_a_group_of_very_many_channels(eager, data_format):
    check(eager, SPECS["gn_silu"].case((2, 4104, 2), "bfloat16", num_groups=1, data_format=data_format))


def test_no_channels_divide_into_any_number_of_groups(eager):
    case = replace(SPECS["groupnorm"].case((1, 0, 3)), wanted=()).with_options(num_groups=2**61)
    assert eager.run(case).outputs[0].shape == (1, 0, 3)


def test_an_empty_batch_leaves_the_statistics_alone(driver):
    case = SPECS["bn_relu"].case((0, 5, 9))
    result = driver.run(case)
    for name in ("running_mean", "running_var"):
        np.testing.assert_array_equal(result.updated[name].values, case.tensors[name].values)
    assert not result.grads["weight"].values.any()
    assert not result.grads["bias"].values.any()


@pytest.mark.parametrize(("unbiased", "variance"), [(True, 2.2), (False, 2.091667)])
def test_the_running_variance(driver, unbiased, variance):
    tensors = {"x": np.arange(12).reshape(2, 1, 2, 3), "running_mean": [0], "running_var": [1]}
    case = SPECS["bn_relu"].case_with(
        {name: Array.of(values) for name, values in tensors.items()}, unbiased_running_var=unbiased
    )
    updated = driver.run(case).updated
    np.testing.assert_allclose(
        [updated["running_mean"].values, updated["running_var"].values], [[0.55], [variance]], atol=1e-6
    )


def test_training_needs_no_running_statistics(driver):
    check(driver, SPECS["bn_relu"].case(without=("running_mean", "running_var")))


def test_evaluation_needs_them(eager):
    case = SPECS["bn_relu"].case(without=("running_mean",)).with_options(training=False)
    with pytest.raises(TypeError, match=r"lightop\.bn_relu_eval: running_mean must be a tensor, got None"):
        eager.run(case)


def test_one_value_has_no_unbiased_variance(eager):
    case = SPECS["bn_relu"].case((1, 4, 1)).with_options(unbiased_running_var=True)
    with pytest.raises(ValueError, match=r"lightop\.bn_relu: x must have more than 1 value in each channel"):
        eager.run(case)


@pytest.mark.parametrize("op", ["groupnorm", "bn_relu"])
def test_an_axis_of_channels_is_needed(eager, op):
    case = SPECS[op].case(without=SPECS[op].optional).with_tensors(x=Array(np.ones(6)))
    with pytest.raises(ValueError, match=rf"lightop\.{op}: x must have at least 2 axes.*got 1"):
        eager.run(case)


def activation_alone(x, act, act_param):
    tensors = {"x": [[x]], "running_mean": [0], "running_var": [1]}
    tensors = {name: Array.of(values) for name, values in tensors.items()}
    case = SPECS["bn_act"].case_with(tensors, training=False, eps=0.0, act=act, act_param=act_param)
    return replace(case, grads=(Array(np.ones((1, 1, len(x)))),))


@pytest.mark.parametrize(("act", "act_param"), [*ACTIVATIONS.items(), ("power", 0.5), ("power", -1.0), ("power", 3.0)])
def test_every_activation_at_every_magnitude(eager, act, act_param):
    magnitudes = np.concatenate([np.linspace(0.01, 20, 1000), np.geomspace(1e-9, 1e9, 1000)])
    check(eager, activation_alone(np.concatenate([magnitudes, -magnitudes]), act, act_param))


@pytest.mark.parametrize(
    ("act", "act_param", "x", "slopes"),
    [
        ("relu", None, [0], [0]),
        ("relu6", None, [0, 6], [0, 0]),
        ("leaky_relu", 0.25, [0], [0.25]),
        ("abs", None, [0], [0]),
        ("power", 0.0, [0], [0]),
        ("hardswish", None, [-3, 3], [0, 1]),
        ("hardsigmoid", 0.25, [-2, 2], [0, 0]),
    ],
)
def test_the_slope_at_a_kink(eager, act, act_param, x, slopes):
    assert eager.run(activation_alone(x, act, act_param)).grads["x"].values.ravel().tolist() == slopes


@pytest.mark.parametrize("act", ACTIVATIONS)
def test_no_activation_hides_a_nan(eager, act):
    assert np.isnan(eager.run(activation_alone([np.nan], act, ACTIVATIONS[act])).outputs[0].values).all()


@pytest.mark.parametrize(
    ("act", "act_param", "message"),
    [
        ("clipped_relu", None, "be a number for clipped_relu, got None"),
        ("power", None, "be a number for power, got None"),
        ("relu", 0.5, "be None for relu, which has no parameter, got 0.5"),
        ("clipped_relu", -1.0, "be at least 0 for clipped_relu, got -1"),
        ("leaky_relu", float("nan"), "be finite, got nan"),
    ],
)
def test_wrong_activation_parameters(eager_framework, act, act_param, message):
    with pytest.raises(ValueError, match=rf"lightop\.bn_act: act_param must {message}"):
        eager_framework.run(SPECS["bn_act"].case().with_options(act=act, act_param=act_param))


def test_running_statistics_that_want_a_gradient_are_refused(eager_framework):
    case = replace(SPECS["bn_relu"].case(training=False), wanted=("running_mean",))
    with pytest.raises(ValueError, match=r"lightop\.bn_relu: running_mean must not require a gradient"):
        eager_framework.run(case)


def test_a_refused_call_updates_nothing(eager_framework):
    case = SPECS["bn_relu"].case()
    tensors = {name: eager_framework.tensor(array) for name, array in case.tensors.items()}
    with pytest.raises(ValueError, match="residual must have shape"):
        eager_framework.api.bn_relu(**tensors | {"residual": tensors["bias"]}, training=True)
    np.testing.assert_array_equal(
        eager_framework.array(tensors["running_mean"]).values, case.tensors["running_mean"].values
    )
