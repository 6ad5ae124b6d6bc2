"""What the passes fuse, and what they must leave."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import lightop.paddle
from tests.frameworks.paddle.inference.predictors import (
    Net,
    batch_norm,
    check,
    conv,
    export,
    optimised,
    predict,
    random,
)

IMAGE = [2, 8, 7, 6]
ANY_IMAGE = [None, 8, None, None]


pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def computing_ops(ops):
    return {name: count for name, count in ops.items() if name not in ("p", "data", "fetch", "transpose")}


ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "clip": lambda y: paddle.clip(y, 0, 1.5),
    "hardtanh": lambda y: F.hardtanh(y, 0, 1.5),
    "leaky_relu": lambda y: F.leaky_relu(y, 0.3),
    "softplus": F.softplus,
    "abs": paddle.abs,
    "square": paddle.square,
    "pow": lambda y: paddle.pow(y, 3),
    "**": lambda y: y**2,
    "sigmoid": F.sigmoid,
    "tanh": paddle.tanh,
    "silu": F.silu,
    "swish": F.swish,
    "x * sigmoid(x)": lambda y: y * F.sigmoid(y),
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate=True),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "hardsigmoid 0.2": lambda y: F.hardsigmoid(y, slope=0.2),
}


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_bias_batch_norm_residual_and_each_activation(tmp_path, groups):
    def body(net, x):
        x = x * 4  # so that the ceilings are reached
        return [act(net.norm(net.conv(x)) + x) for act in ACTIVATIONS.values()]

    ops = check(Net(body, conv=conv(groups=groups), norm=batch_norm()), tmp_path, [ANY_IMAGE], [IMAGE], [[1, 8, 3, 9]])
    assert computing_ops(ops) == {"conv2d_packed": len(ACTIVATIONS), "scale_shift": 1}


def test_activations_with_other_constants_are_left(tmp_path):
    def body(net, x):
        return [
            F.hardsigmoid(net.conv(x), offset=0.3),
            paddle.clip(net.conv(x), -1, 1),
            F.hardtanh(net.conv(x)),
            F.softplus(net.conv(x), beta=2),
            F.softplus(net.conv(x), threshold=1),
        ]

    ops = check(Net(body, conv=conv()), tmp_path, [IMAGE])
    assert (ops["conv2d_packed"], ops["hardsigmoid"], ops["clip"], ops["hardtanh"], ops["softplus"]) == (5, 1, 1, 1, 2)


def test_strides_padding_and_dilation(tmp_path):
    options = [
        {"stride": (2, 1), "padding": [0, 2, 1, 3]},
        {"stride": 2, "padding": "same"},
        {"padding": "same", "dilation": 2},
        {"padding": "valid", "dilation": (2, 1)},
        {"padding": (1, 2), "bias_attr": False},
    ]
    net = Net(lambda net, x: [layer(x) for layer in net.convs], convs=nn.LayerList([conv(8, 19, **o) for o in options]))
    ops = check(net, tmp_path, [ANY_IMAGE], [IMAGE], [[1, 8, 8, 9]])
    assert computing_ops(ops) == {"conv2d_packed": len(options)}


def test_per_channel_constants_fold(tmp_path):
    net = Net(
        lambda net, x: F.relu(net.shift + (net.conv(x) * net.gain) * 0.5 + 2),
        conv=conv(),
        gain=random(8, 1, 1),
        shift=random(1, 8, 1, 1),
    )
    assert computing_ops(check(net, tmp_path, [IMAGE])) == {"conv2d_packed": 1}


@pytest.mark.parametrize("groups", [1, 8])
def test_a_scale_and_shift_after_the_activation(tmp_path, groups):
    def body(net, x):
        scaled = [net.gain * act(net.conv(x)) + net.shift for act in (F.hardswish, F.silu)]
        return *scaled, (net.conv(x) + x) * 3, F.relu(net.conv(x)) * net.channels

    net = Net(body, conv=conv(groups=groups), gain=[-0.7], shift=[0.4], channels=random(8, 1, 1))
    assert computing_ops(check(net, tmp_path, [ANY_IMAGE], [IMAGE])) == {"conv2d_packed": 4, "scale_shift": 1}


def test_a_gate_with_a_shortcut_is_one_product(tmp_path):
    def body(net, x):
        y = net.conv(x)
        gate = F.hardsigmoid(net.excite(F.adaptive_avg_pool2d(y, 1)))
        return y + gate * y

    ops = check(Net(body, conv=conv(), excite=conv(size=1)), tmp_path, [ANY_IMAGE], [IMAGE])
    assert (ops["conv2d_packed"], ops["multiply"], ops["add"], ops["scale_shift"]) == (2, 1, 0, 0)


def test_copies_go_but_not_a_dropout_that_scales(tmp_path):
    def body(net, x):
        y = paddle.scale(F.dropout(net.conv(x), training=False), 1.0)
        return F.relu(y), F.dropout(x, training=False, mode="downscale_in_infer"), paddle.scale(x.sin(), 1.0)

    ops = check(Net(body, conv=conv()), tmp_path, [IMAGE])
    assert (ops["relu"], ops["dropout"], ops["scale"]) == (0, 1, 0)


def test_winograd_is_allowed_for_dense_3x3_layers_only(tmp_path):
    layers = [conv(32, 40), conv(32, 40, padding="same"), conv(32, 40, stride=2), conv(32, 40, groups=2)]
    net = Net(lambda net, x: [F.relu(layer(x)) for layer in net.convs], convs=nn.LayerList(layers))
    check(net, tmp_path, [[None, 32, None, None]], [[2, 32, 37, 30]], [[1, 32, 9, 8]], [[1, 32, 1, 2]])
    without_subgraphs = lightop.paddle.PASSES[:-1]  # which do not name their steps' attributes
    optimised(tmp_path / "model", switch=lambda config: config.enable_custom_passes(without_subgraphs))
    assert (tmp_path / "_optimized.json").read_text().count('true},"N":"winograd"') == 2


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "window",
    [
        {},
        {"stride": 2, "padding": "same"},
        {"size": 5, "stride": (2, 1), "padding": [0, 3, 1, 2]},
        {"dilation": 2, "padding": 2},
        {"size": 2, "stride": 3, "padding": 0},
        {"padding": 4},
    ],
    ids=str,
)
def test_a_sequence_in_bands_gives_the_bits_of_its_layers(tmp_path, window, threads):
    def body(net, x):
        between = [F.relu6(net.expand(x))]
        between.append(F.silu(net.spatial(between[-1])))
        between.append(net.again(between[-1]))
        projected = net.project(between[-1])
        return [projected if window else projected + x, *(between if net.returns_all else [])]

    layers = {"expand": conv(8, 96, 1), "spatial": conv(96, 96, groups=96, **window), "project": conv(96, 8, 1)}
    net = Net(body, again=conv(96, 96, groups=96), **layers)
    images = [random(2, 8, 151, 70), random(1, 8, 333, 40), random(1, 8, 6, 6)]
    results = []
    for net.returns_all in (False, True):
        prefix = export(net, tmp_path / str(net.returns_all) / "model", ANY_IMAGE)

        def switch(config):
            config.set_cpu_math_library_num_threads(threads)
            lightop.paddle.enable(config)

        predictor, _ = optimised(prefix, switch=switch)
        assert ("conv2d_sequence" in (prefix.parent / "_optimized.json").read_text()) != net.returns_all
        results.append([predict(predictor, x)[0] for x in images])
    for banded, whole in zip(*results, strict=True):
        np.testing.assert_array_equal(banded, whole)


def test_scales_and_shifts_that_follow_no_convolution_become_one_op(tmp_path):
    def body(net, x):
        volume = net.norm(paddle.stack([x, x], 2) * 3) + net.channels.unsqueeze(-1)
        return net.gain * x + net.gain, F.relu(volume), (x * net.row - 2) * net.channels, x * net.channels + x

    parts = {"gain": [0.7], "channels": random(8, 1, 1), "row": random(6), "norm": nn.BatchNorm3D(8)}
    for parameter in parts["norm"].parameters():
        parameter.set_value(paddle.rand([8]) + 0.5)
    ops = check(Net(body, **parts), tmp_path, [[None, 8, None, 6]], [IMAGE], [[1, 8, 200, 6]])
    assert (ops["scale_shift"], ops["add"], ops["relu"], ops["batch_norm_"], ops["multiply"]) == (5, 1, 0, 0, 0)


def test_transposed_convolutions_whose_patches_tile(tmp_path):
    bias = {"bias_attr": nn.initializer.Normal()}
    net = Net(
        lambda net, x: [F.relu(net.norm(net.tiling(x))), net.overlapping(x)],
        tiling=nn.Conv2DTranspose(8, 5, (2, 3), (2, 3), **bias),
        norm=batch_norm(5),
        overlapping=nn.Conv2DTranspose(8, 5, 3, 2, **bias),
    )
    ops = check(net, tmp_path, [ANY_IMAGE], [IMAGE])
    assert (ops["conv2d_packed"], ops["nhwc_spread"], ops["conv2d_transpose"], ops["relu"]) == (1, 1, 1, 0)


@pytest.mark.parametrize("onednn", [True, False])
def test_a_weight_shared_under_two_batch_norms(tmp_path, onednn):
    def body(net, x):
        return [
            F.batch_norm(F.conv2d(x, net.filter), net.zero, net.one, scale, net.zero, epsilon=0)
            for scale in (net.two, net.three)
        ] + [net.filter * 1]

    net = Net(body, filter=np.ones((1, 1, 1, 1)), zero=[0], one=[1], two=[2], three=[3])
    predictor, ops = optimised(export(net, tmp_path / "model", [1, 1, 2, 2]), onednn)
    results = predict(predictor, np.ones((1, 1, 2, 2), np.float32))
    assert [np.unique(y).tolist() for y in results] == [[2], [3], [1]]
    assert ops["conv2d_packed"] == 2


def test_a_shared_weight_is_packed_once_and_the_original_dropped(tmp_path):
    net = Net(lambda net, x: net.conv(F.relu(net.conv(x))), conv=conv(bias_attr=False))
    ops = check(net, tmp_path, [IMAGE])
    assert (ops["conv2d_packed"], ops["p"]) == (2, 1)


@pytest.mark.parametrize("onednn", [True, False])
def test_uneven_padding(tmp_path, onednn):
    net = Net(lambda net, x: F.conv2d(x, net.filter, stride=2, padding="SAME"), filter=np.ones((1, 1, 3, 3)))
    predictor, ops = optimised(export(net, tmp_path / "model", [1, 1, 4, 4]), onednn)
    assert predict(predictor, np.ones((1, 1, 4, 4), np.float32))[0].tolist() == [[[[9, 6], [6, 4]]]]
    assert ops["conv2d_packed"] == 1


def test_an_add_along_the_width_is_no_bias(tmp_path):
    net = Net(lambda net, x: net.after(net.conv(x) + net.row), conv=conv(4, 4), after=conv(4, 4), row=random(4))
    ops = check(net, tmp_path, [[1, 4, 4, 4]])
    assert (ops["conv2d_packed"], ops["add"], ops["transpose"]) == (2, 1, 2)


def test_an_add_that_may_broadcast_is_no_residual(tmp_path):
    net = Net(lambda net, x, y: net.after(F.relu(net.conv(x) + net.conv(y))), conv=conv(), after=conv())
    pixel = [1, 8, 1, 1]
    calls = [IMAGE, IMAGE], [IMAGE, pixel], [pixel, IMAGE], [[2, 8, 1, 6], [1, 8, 7, 1]], [IMAGE, [2, 8, 1, 1]]
    assert check(net, tmp_path, [ANY_IMAGE, ANY_IMAGE], *calls)["relu"] == 1


def test_extents_are_followed_through_strides(tmp_path):
    def body(net, x):
        return net.wide(net.first(x)) + net.narrow(x), net.unpadded(x) + net.narrow(x)

    strided = {"wide": conv(stride=2), "narrow": conv(size=1, stride=2), "unpadded": conv(size=2, stride=2, padding=0)}
    # At a height of 3 the last add broadcasts 1 row against 2.
    ops = check(Net(body, first=conv(), **strided), tmp_path, [ANY_IMAGE], [[2, 8, 6, 4]], [[1, 8, 3, 4]])
    assert ops["add"] == 1


def test_an_intermediate_that_is_also_an_output(tmp_path):
    def body(net, x):
        y = net.conv(x)
        return y, F.relu(net.norm(y))

    assert check(Net(body, conv=conv(), norm=batch_norm()), tmp_path, [IMAGE])["conv2d_packed"] == 1


def test_outputs_that_become_equal_are_both_kept(tmp_path):
    net = Net(lambda net, x: [F.silu(net.conv(x)), F.swish(net.conv(x))], conv=conv(bias_attr=False))
    assert check(net, tmp_path, [IMAGE])["conv2d_packed"] == 2


def test_batch_statistics_are_not_folded(tmp_path):
    def body(net, x):
        norm = net.norm
        return F.batch_norm(net.conv(x), norm._mean, norm._variance, norm.weight, norm.bias, use_global_stats=False)

    prefix, x = export(Net(body, conv=conv(), norm=batch_norm()), tmp_path / "model", IMAGE), random(*IMAGE)
    stock, _ = optimised(prefix, onednn=False, switch=lambda config: config.enable_custom_passes([], True))
    predictor, ops = optimised(prefix, onednn=False)
    np.testing.assert_allclose(predict(predictor, x), predict(stock, x), atol=1e-4)
    assert (ops["conv2d_packed"], ops["batch_norm_"] + ops["batch_norm"]) == (1, 1)


def test_an_input_changed_in_place_is_read_in_time(tmp_path):
    def body(net, x):
        features = net.first(x)
        y = net.second(features)
        changed = paddle._C_ops.scale_(features, 3.0, 1.0, True)
        return F.relu(y + changed), net.second(features)

    ops = check(Net(body, first=conv(), second=conv()), tmp_path, [IMAGE])
    assert (ops["conv2d_packed"], ops["conv2d"]) == (1, 2)


def test_a_computed_weight_and_float64_are_left(tmp_path):
    def body(net, x, weight):
        wide = F.conv2d(x.astype("float64"), net.conv.weight.astype("float64"))
        return net.conv(F.conv2d(net.conv(x), weight)), wide

    ops = check(Net(body, conv=conv()), tmp_path, [IMAGE, [8, 8, 1, 1]])
    assert (ops["conv2d_packed"], ops["conv2d"]) == (2, 2)


def test_a_leaky_relu_after_a_convolution_that_is_left(tmp_path):
    """The stock predictor crashes on this with oneDNN on."""

    def body(net, x, weight):
        return F.leaky_relu(F.conv2d(x, weight), 0.2), F.leaky_relu(net.norm(F.conv2d(x, -weight)) + x)

    assert check(Net(body, norm=batch_norm()), tmp_path, [IMAGE, [8, 8, 1, 1]])["conv2d"] == 2


def test_control_flow_is_fused_too(tmp_path):
    def body(net, x):
        y = net.conv(x)
        return net.conv(paddle.static.nn.cond(x.mean() > -9, lambda: F.relu(net.conv(y)), lambda: y * 2))

    ops = check(Net(body, conv=conv()), tmp_path, [IMAGE])
    assert (ops["conv2d_packed"], ops["relu"]) == (3, 0)


def test_a_layer_norm_over_two_axes_is_left(tmp_path):
    net = Net(lambda net, x: net.norm(x), norm=nn.LayerNorm([3, 96]))
    assert check(net, tmp_path, [[2, 3, 96]])["layer_norm"] == 1


def test_row_ops(tmp_path):
    def body(net, x):
        y = F.gelu(net.norm(x) + net.bias) + F.gelu(net.bias + x, approximate=True)
        return F.softmax(y), F.log_softmax(y, 1), F.layer_norm(y, [96]), F.gelu(net.fc(y))

    net = Net(body, norm=nn.LayerNorm(96), bias=random(96), fc=nn.Linear(96, 4))
    net.norm.weight.set_value(random(96))
    net.norm.bias.set_value(random(96))
    ops = check(net, tmp_path, [[None, 3, 96]], [[2, 3, 96]])
    swapped = {name: ops[name] for name in ("layernorm", "layer_norm", "bias_gelu", "gelu")}
    assert swapped == {"layernorm": 2, "layer_norm": 0, "bias_gelu": 2, "gelu": 0}
    assert all(f"lightop_{op}" in (tmp_path / "_optimized.json").read_text() for op in ("row_softmax", "log_softmax"))
