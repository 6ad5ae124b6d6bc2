"""What a predictor holds, as the process's resident memory shows it."""

import resource
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import lightop.paddle
from tests.frameworks.paddle.inference.predictors import Net, assert_close, configure, conv, export, predict, random

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def switched(prefix):
    config = configure(prefix)
    lightop.paddle.enable(config)
    return paddle.inference.create_predictor(config)


def test_clones_share_packed_weights(tmp_path):
    side, clones = 3072, 3
    first = switched(export(Net(lambda net, x: net.fc(x), fc=nn.Linear(side, side)), tmp_path / "model", [1, side]))
    x = random(1, side)
    expected = predict(first, x)
    before = resident_bytes()
    others = [first.clone() for _ in range(clones)]
    assert resident_bytes() - before < 4 * side * side
    del first
    for clone in others:
        assert_close(predict(clone, x), expected)


def test_memory_is_flat_over_thousands_of_shapes(tmp_path):
    def body(net, x):
        y = net.dense(F.hardswish(net.depthwise(F.relu(net.stem(x)))))
        y = y * F.hardsigmoid(net.gate(F.adaptive_avg_pool2d(y, 1)))
        return net.encoder(y.mean(2).transpose([0, 2, 1]))

    layers = {"stem": conv(3, 32), "depthwise": conv(32, 32, groups=32), "dense": conv(32, 32), "gate": conv(32, 32, 1)}
    net = Net(body, **layers, encoder=nn.TransformerEncoderLayer(32, 4, 64))
    predictor = switched(export(net, tmp_path / "model", [None, 3, None, None]))
    shapes = np.random.default_rng(0).permutation([(1, 3, h, w) for h in range(16, 56) for w in range(40, 120)])
    resident = []
    for part in np.split(shapes, 2):
        for shape in part:
            predict(predictor, np.ones(shape, np.float32))
        resident.append(resident_bytes())
    # Keeping one image for each shape would take 600 MB.
    assert resident[1] - resident[0] < 16 << 20
