"""NHWC regions, and the transposes at their borders."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from tests.frameworks.paddle.inference.predictors import (
    Net,
    assert_close,
    batch_norm,
    check,
    configure,
    conv,
    eagerly,
    export,
    optimised,
    predict,
    random,
)
from tests.frameworks.paddle.inference.random_graphs import repeat

IMAGE = [2, 8, 7, 6]
ANY_IMAGE = [None, 8, None, None]


pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def shuffled(y):
    halves = y.reshape([0, 2, 4, paddle.shape(y)[2], paddle.shape(y)[3]]).transpose([0, 2, 1, 3, 4])
    return halves.reshape([-1, 8, paddle.shape(y)[2], paddle.shape(y)[3]])


def squeeze_and_excite(net, y):
    return y * F.hardsigmoid(net.point(F.adaptive_avg_pool2d(y, 1)), slope=0.2)


CARRIED = {
    "max pool": lambda net, y: F.max_pool2d(y, 3, 2, 1),
    "max pool, large": lambda net, y: F.max_pool2d(y, (5, 7), 1, (2, 3)),
    "average pool, large": lambda net, y: F.avg_pool2d(y, 5, (2, 1), 2),
    "average pool, large and with its padding": lambda net, y: F.avg_pool2d(y, (5, 7), 1, (2, 1), exclusive=False),
    "max pool, ceil": lambda net, y: F.max_pool2d(y, (2, 3), 2, ceil_mode=True),
    "max pool, ceil and padding": lambda net, y: F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
    "max pool, same": lambda net, y: F.max_pool2d(y, 3, 2, "SAME"),
    "average pool": lambda net, y: F.avg_pool2d(y, 3, (2, 1), [0, 1, 2, 1]),
    "average pool, ceil": lambda net, y: F.avg_pool2d(y, 2, 2, ceil_mode=True),
    "average pool, counting padding": lambda net, y: F.avg_pool2d(y, 3, 2, 1, exclusive=False),
    "adaptive pool": lambda net, y: F.adaptive_avg_pool2d(y, (3, 4)),
    "mean": lambda net, y: y - y.mean([2, 3], keepdim=True),
    "over channels": lambda net, y: y * y.max(1, keepdim=True) + y.mean(-3, keepdim=True) - y.sum(1, keepdim=True),
    "squeeze-and-excite": squeeze_and_excite,
    "elementwise": lambda net, y: paddle.maximum(F.elu(y) * y, paddle.exp(-y.abs())) / (y * y + 1) + y,
    "constants": lambda net, y: F.mish(y) * net.per_channel - net.scalar,
    "prelu": lambda net, y: F.prelu(F.prelu(y, net.scalar), net.per_channel.flatten()),
    "dropout": lambda net, y: F.dropout(y, training=False, mode="downscale_in_infer"),
    "concat": lambda net, y: paddle.concat(paddle.split(y, [3, -1], 1)[::-1], -3),
    "concat of rows": lambda net, y: paddle.concat([y, F.relu(y)], 2),
    "split of samples": lambda net, y: paddle.split(paddle.concat([y, -y]), 2)[1],
    "channel_shuffle": lambda net, y: F.channel_shuffle(y, 4),
    "spelled-out shuffle": lambda net, y: paddle.concat(paddle.split(shuffled(y), 2, 1)[::-1], 1),
    "nearest": lambda net, y: F.interpolate(y, scale_factor=[2, 4]),
    "nearest, any factor": lambda net, y: F.interpolate(y, scale_factor=1.7),
    "nearest, to a tensor's size": lambda net, y: F.interpolate(F.max_pool2d(y, 2), size=paddle.shape(y)[2:]),
    "bilinear": lambda net, y: F.interpolate(y, size=[5, 9], mode="bilinear", align_corners=True),
    "bilinear, to a list": lambda net, y: F.interpolate(y, size=[paddle.shape(y)[3], 4], mode="bilinear"),
    "bilinear, by a tensor": lambda net, y: F.interpolate(y, scale_factor=paddle.full([2], 1.5), mode="bilinear"),
    "batch norm": lambda net, y: net.batch_norm(F.relu(y)),
    "group norm": lambda net, y: F.silu(net.group_norm(y)),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_region_is_carried_through(tmp_path, name):
    between = CARRIED[name]
    net = Net(
        lambda net, x: net.last(between(net, net.first(x))),
        **{"first": conv(), "last": conv(), "point": conv(size=1), "per_channel": random(8, 1, 1), "scalar": [0.5]},
        **{"batch_norm": batch_norm(), "group_norm": nn.GroupNorm(2, 8)},
    )
    assert check(net, tmp_path, [ANY_IMAGE], [IMAGE], [[1, 8, 4, 9]])["transpose"] == 2


def test_a_reshape_that_is_no_shuffle(tmp_path):
    def body(net, x):
        return net.conv(net.conv(x).reshape([2, 2, 4, 7, 6]).transpose([0, 2, 1, 3, 4]).reshape([2, 8, 6, 7]))

    assert check(Net(body, conv=conv()), tmp_path, [IMAGE])["nhwc_gather"] == 0


def test_fan_out_into_two_convolutions_and_a_reshape(tmp_path):
    def body(net, x):
        y = F.max_pool2d(net.first(x), 2)
        return net.left(y) + net.right(y), y.reshape([2, -1]), paddle.shape(y)

    assert check(Net(body, first=conv(), left=conv(), right=conv(size=1)), tmp_path, [IMAGE])["transpose"] == 3


def test_a_reader_does_not_overwrite_what_fans_out(tmp_path):
    def body(net, x):
        y = net.conv(x)
        z = F.prelu(y, net.slopes)
        return paddle.sin(y) * x, paddle.cos(z) * x, y + z

    check(Net(body, conv=conv(), slopes=random(8)), tmp_path, [IMAGE])


def test_a_loop_that_repeats_an_outer_shuffle(tmp_path):
    def body(net, x):
        y = net.conv(x)
        outer = net.conv(F.channel_shuffle(y, 2))
        return repeat(lambda z: z + net.conv(F.channel_shuffle(y, 4)), outer, paddle.shape(x)[0])

    assert check(Net(body, conv=conv()), tmp_path, [[None, 8, 7, 6]], [IMAGE])["nhwc_gather"] == 2


def test_a_region_that_would_add_transposes_stays(tmp_path):
    ops = check(Net(lambda net, x, y, z: net.conv(x) * y * z, conv=conv()), tmp_path, [IMAGE] * 3)
    assert (ops["transpose"], ops["multiply"]) == (2, 2)


def test_inverse_transposes_cancel(tmp_path):
    def there_and_back(x):
        return x.transpose([1, 2, 0]).transpose([2, 0, 1])

    def body(net, x):
        y = there_and_back(x) * net.gain
        return y, y.transpose([1, 2, 0]).transpose([1, 2, 0])

    assert check(Net(body, gain=random(3)), tmp_path, [[3, 3, 3]])["transpose"] == 2


def test_transposes_between_an_input_and_an_output(tmp_path):
    check(Net(lambda net, x: (x.transpose([1, 0]).transpose([1, 0]), x * net.gain), gain=random(3)), tmp_path, [[2, 3]])


def test_a_model_that_transposes_for_its_own_layer_norm(tmp_path):
    def body(net, x):
        y = net.first(x)
        return net.last(y + net.norm(net.depthwise(y).transpose([0, 2, 3, 1])).transpose([0, 3, 1, 2]))

    net = Net(body, first=conv(), depthwise=conv(groups=8), last=conv(), norm=nn.LayerNorm(8))
    assert check(net, tmp_path, [IMAGE])["transpose"] == 2


def test_a_resize_outside_any_region(tmp_path):
    """Paddle's own fails with oneDNN on."""
    net = Net(lambda net, x: F.interpolate(x * net.gain, scale_factor=2, mode="bilinear"), gain=random(6))
    assert check(net, tmp_path, [IMAGE])["transpose"] == 0


@pytest.mark.parametrize("after_a_convolution", [False, True])
def test_resizes(tmp_path, after_a_convolution):
    sizes = [{"size": size} for size in ([12, 2999], [3, 50], [1, 9], [6, 1], [6, 700], [24, 1400])]
    sizes += [{"scale_factor": factors} for factors in ([2, 4], [1.7, 0.7], [1.1, 3], [1, 2])]
    modes = [{"mode": "bilinear", **each} for each in ({}, {"align_corners": True}, {"align_mode": 1})] + [{}]

    def body(net, x):
        y = net.conv(x) if after_a_convolution else x * net.gain
        images = [F.interpolate(y, **size, **mode) for size in sizes for mode in modes]
        return [net.conv(image) for image in images] if after_a_convolution else images

    net = Net(body, conv=conv(3, 3, 1), gain=[2])
    ops = check(net, tmp_path, [[None, 3, None, None]], [[2, 3, 6, 700]], [[1, 3, 3, 10]])
    assert ops["nhwc_resize"] == len(sizes) * len(modes)


def test_a_maximum_over_channels_keeps_a_nan(tmp_path):
    net = Net(lambda net, x: net.conv(net.conv(x).max(1, keepdim=True) + x), conv=conv(size=1, groups=8))
    x = random(*IMAGE)
    x[0, 3, 1, 1], x[1, 2:4, 2, 2] = np.nan, (np.inf, -np.inf)
    (expected,) = eagerly(net, x)
    predictor, ops = optimised(export(net, tmp_path / "model", IMAGE))
    assert ops["nhwc_reduce_channels"] == 1
    np.testing.assert_allclose(predict(predictor, x)[0], expected, atol=1e-4)


NHWC = {"data_format": "NHWC"}


def test_an_nhwc_model_needs_no_transposes(tmp_path):
    def body(net, x):
        y = F.max_pool2d(F.relu(net.norm(net.conv(x)) + x), 2, **NHWC)
        y = F.interpolate(net.conv(y), scale_factor=2, **NHWC)
        return F.relu(paddle.sin(net.conv(y)))

    net = Net(body, conv=conv(**NHWC), norm=batch_norm(**NHWC))
    ops = check(net, tmp_path, [[None, None, None, 8]], [[2, 7, 6, 8]])
    assert (ops["conv2d_packed"], ops["transpose"]) == (3, 0)


def test_taking_turns_with_a_stock_nhwc_predictor(tmp_path):
    net = Net(lambda net, x: F.tanh(F.max_pool2d(net.conv(x), 2, **NHWC)), conv=conv(**NHWC))
    prefix, x = export(net, tmp_path / "model", [2, 6, 4, 8]), random(2, 6, 4, 8)
    stock, (ours, _) = paddle.inference.create_predictor(configure(prefix)), optimised(prefix)
    for _ in range(2):
        expected = predict(stock, x)
        assert_close(predict(ours, x), expected)


def test_an_nhwc_model_with_ops_that_are_left(tmp_path):
    def body(net, x, weight):
        y = F.relu(net.conv(F.conv2d(x, weight, **NHWC)) * x)
        y = net.conv(F.pad(F.prelu(y, net.slopes, **NHWC), [1, 0, 2, 0], **NHWC))
        return F.tanh(net.conv(net.transposed(y)) ** 2 - 1)

    net = Net(body, conv=conv(**NHWC), slopes=random(8), transposed=nn.Conv2DTranspose(8, 8, 3, **NHWC))
    assert check(net, tmp_path, [[2, 7, 6, 8], [8, 8, 1, 1]])["conv2d_packed"] == 3


def test_an_nhwc_model_with_ops_that_have_no_nhwc_form(tmp_path):
    def body(net, x):
        y = F.channel_shuffle(net.conv(x), 2, "NHWC")
        z = F.pixel_unshuffle(F.relu(F.pixel_shuffle(net.norm(y), 2, "NHWC")), 2, "NHWC")
        return F.leaky_relu(y), F.leaky_relu(net.conv(F.tanh(z)) * y)

    check(Net(body, conv=conv(**NHWC), norm=nn.GroupNorm(2, 8, **NHWC)), tmp_path, [[2, 7, 6, 8]])


@pytest.mark.parametrize(
    ("between", "shape", "message"),
    [
        (lambda y: paddle.concat([y, F.max_pool2d(y, 2)], 1), IMAGE, "one batch size, height and width"),
        (lambda y: F.max_pool2d(y, 5, 1), [1, 8, 2, 2], "smaller than a pool's window"),
        (lambda y: y, [1, 5, 4, 4], "input channels"),
    ],
)
def test_a_bad_image_gets_an_error(tmp_path, between, shape, message):
    channels = 16 if "batch" in message else 8
    net = Net(lambda net, x: net.last(between(net.first(x))), first=conv(), last=conv(channels))
    predictor, _ = optimised(export(net, tmp_path / "model", ANY_IMAGE))
    with pytest.raises(ValueError, match=message):
        predict(predictor, random(*shape))


def test_pools_of_channels_that_fill_registers_unevenly(tmp_path):
    def body(net, x):
        y = net.conv(x)
        return [net.after(each) for each in (F.max_pool2d(y, 3, 2, 1), F.avg_pool2d(y, 3, 2, 1))]

    channels = 2 * 32 + 16 + 3 * 4 + 3
    net = Net(body, conv=conv(8, channels), after=conv(channels, 8, 1))
    assert check(net, tmp_path, [[2, 8, 9, 7]])["nhwc_pool"] == 2
