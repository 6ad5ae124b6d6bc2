"""Runs of lightop's ops as one op of Paddle's."""

import json

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from tests.frameworks.paddle.inference.predictors import Net, check, conv, export, optimised, predict, random

IMAGE = [2, 8, 20, 16]

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def executors_ops(folder):
    """Those that compute, as Paddle sees them."""
    ops = json.loads((folder / "_optimized.json").read_text())["program"]["regions"][0]["blocks"][0]["ops"]
    names = [op["#"].rpartition(".")[2].removeprefix("lightop_") for op in ops]
    return [name for name in names if name not in ("p", "data", "fetch", "combine", "full", "full_int_array")]


def test_a_network_of_lightops_ops_is_one(tmp_path):
    def body(net, x):
        y = F.relu(net.first(x))
        gate = F.hardsigmoid(net.gate(F.adaptive_avg_pool2d(y, 1)))
        return net.last(paddle.concat([y * gate, y], 1)), y

    net = Net(body, first=conv(), gate=conv(size=1), last=conv(16))
    check(net, tmp_path, [[None, 8, None, None]], [IMAGE], [[1, 8, 3, 5]])
    assert executors_ops(tmp_path) == ["subgraph"]


def test_a_classifier_is_one_with_its_flatten(tmp_path):
    def body(net, x):
        return net.fc(paddle.flatten(F.adaptive_avg_pool2d(net.conv(x), 1), 1))

    check(Net(body, conv=conv(), fc=nn.Linear(8, 5)), tmp_path, [[None, 8, None, None]], [IMAGE], [[1, 8, 3, 5]])
    assert executors_ops(tmp_path) == ["subgraph"]


def test_an_encoder_layer_is_one_with_its_reshapes(tmp_path):
    net = Net(lambda net, x: net.layer(x), layer=nn.TransformerEncoderLayer(64, 4, 96))
    check(net, tmp_path, [[None, None, 64]], [[2, 9, 64]], [[1, 70, 64]])
    assert executors_ops(tmp_path) == ["subgraph"]


def test_more_results_than_one_can_give(tmp_path):
    def body(net, x):
        images = [x]
        for layer in net.layers:
            images.append(layer(images[-1]))
        return images[1:]

    check(Net(body, layers=nn.LayerList([conv() for _ in range(20)])), tmp_path, [IMAGE])
    assert executors_ops(tmp_path).count("subgraph") > 2


def test_a_step_reads_its_input_before_a_later_write(tmp_path):
    def body(net, x):
        y = paddle.sin(x)
        before = net.first(y)
        if paddle.in_dynamic_mode():
            y[:, 0] = 5.0
        else:
            y = paddle.static.setitem(y, np.s_[:, 0], 5.0)
        return net.second(before), net.second(y)

    check(Net(body, first=nn.Linear(16, 16), second=nn.Linear(16, 16)), tmp_path, [IMAGE])


def test_a_reshaped_result_shares_no_memory_with_another(tmp_path):
    def body(net, x):
        y = net.second(net.first(x))
        return paddle.sin(y.reshape([2, -1])), y  # the predictor takes the sine in place if it can

    check(Net(body, first=nn.Linear(16, 16), second=nn.Linear(16, 16)), tmp_path, [IMAGE])


def test_constants_stay_outside_for_paddle_to_fold(tmp_path):
    def body(net, x):
        return net.second(net.first(x)) * net.table.transpose([2, 0, 1])

    net = Net(body, first=nn.Linear(16, 16), second=nn.Linear(16, 16), table=random(20, 16, 16))
    check(net, tmp_path, [[2, 16, 20, 16]])
    assert executors_ops(tmp_path) == ["permute", "subgraph"]


def test_a_steps_error_reaches_the_caller_and_harms_nothing(tmp_path):
    net = Net(lambda net, x: net.second(F.max_pool2d(net.first(x), 2)), first=conv(), second=conv(padding=0))
    predictor, _ = optimised(export(net, tmp_path / "model", [None, 8, None, None]))
    x = random(*IMAGE)
    (expected,) = predict(predictor, x)
    with pytest.raises(ValueError, match="conv2d_packed"):
        predict(predictor, random(1, 8, 2, 2))
    np.testing.assert_array_equal(predict(predictor, x)[0], expected)
