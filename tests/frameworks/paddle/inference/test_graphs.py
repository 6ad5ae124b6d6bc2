"""Random graphs, in which fused ops, carried ops and ops that Paddle keeps meet in every order."""

import random

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from tests.frameworks.paddle.inference import predictors as inference


def steps(data_format):
    """Each makes an image from two, and every axis but the first has 8 elements."""
    layout, channels = {"data_format": data_format}, data_format.index("C")
    return [
        lambda net, a, b: net.dense(a),
        lambda net, a, b: net.dense(a) + b,
        lambda net, a, b: net.batch_norm(net.depthwise(a)),
        lambda net, a, b: net.transposed(F.avg_pool2d(a, 2, **layout)),
        lambda net, a, b: F.conv2d(a, net.dense.weight * 1.5, padding=1, **layout),
        lambda net, a, b: net.batch_norm(a),
        lambda net, a, b: net.group_norm(a),
        lambda net, a, b: F.leaky_relu(a),
        lambda net, a, b: F.prelu(a, net.vector, **layout),
        lambda net, a, b: paddle.sin(a),
        lambda net, a, b: F.softmax(a, channels) * 8,
        lambda net, a, b: a + b,
        lambda net, a, b: a + net.vector,
        lambda net, a, b: a * F.sigmoid(b),
        lambda net, a, b: a * F.sigmoid(net.pointwise(F.adaptive_avg_pool2d(b, 1, **layout))),
        lambda net, a, b: F.max_pool2d(a, 3, 1, 1, **layout),
        lambda net, a, b: F.interpolate(F.max_pool2d(a, 2, **layout), scale_factor=2, **layout),
        lambda net, a, b: paddle.concat([paddle.split(a, 2, channels)[1], paddle.split(b, 2, channels)[0]], channels),
        lambda net, a, b: F.channel_shuffle(a, 2, data_format),
        lambda net, a, b: a.transpose([0, 2, 3, 1]),
        lambda net, a, b: a.transpose([0, 3, 1, 2]),
    ]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_a_random_graph(tmp_path, data_format, seed):
    paddle.set_device("cpu")
    paddle.seed(seed)
    draw, layout = random.Random(seed), {"data_format": data_format}
    graph = [(draw.choice(steps(data_format)), draw.randint(max(0, i - 1), i), draw.randint(0, i)) for i in range(12)]
    also_returned = draw.randrange(len(graph))

    def body(net, x):
        images = [net.dense(x)]
        for step, first, second in graph:
            images.append(step(net, images[first], images[second]))
        return images[also_returned], images[-1]

    net = inference.Net(
        body,
        dense=inference.conv(**layout),
        depthwise=inference.conv(groups=8, **layout),
        pointwise=inference.conv(size=1, **layout),
        transposed=nn.Conv2DTranspose(8, 8, 2, 2, **layout),
        batch_norm=inference.batch_norm(**layout),
        group_norm=nn.GroupNorm(2, 8, **layout),
        vector=inference.random(8),
    )
    assert inference.check(net, tmp_path, [[None, 8, 8, 8]], [[2, 8, 8, 8]])["conv2d_packed"] >= 1
