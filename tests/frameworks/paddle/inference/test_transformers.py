"""Linear layers and attention."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from paddle.nn import functional as F

from tests.frameworks.paddle.inference import random_graphs
from tests.frameworks.paddle.inference.predictors import (
    Net,
    assert_close,
    check,
    eagerly,
    export,
    optimised,
    predict,
    random,
)

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")

WIDTH, HEADS, DEPTH = 24, 4, 6
TOKENS, ANY_HEADS = [None, None, WIDTH], [None, None, None, DEPTH]


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs, bias_attr=nn.initializer.Normal())


@pytest.mark.parametrize("normalize_before", [False, True])
def test_paddles_encoder(tmp_path, normalize_before):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 50, activation="gelu", normalize_before=normalize_before)
    net = Net(
        lambda net, x, mask: net.encoder(x, (mask > 0.5).astype("float32") * -1e4),
        encoder=nn.TransformerEncoder(layer, 2),
    )
    calls = [[2, 70, WIDTH], [2, 1, 1, 70]], [[1, 1, WIDTH], [1, 1, 1, 1]], [[3, 9, WIDTH], [1, 1, 9, 9]]
    ops = check(net, tmp_path, [TOKENS, [None, 1, None, None]], *calls)
    assert (ops["packed_linear"], ops["attention_on_views"]) == (12, 2)
    assert not {"transpose", "matmul", "add", "gelu", "dropout", "softmax", "row_softmax", "scale"} & set(ops)


def test_what_joins_a_linear_layer(tmp_path):
    def body(net, x):
        return [
            F.silu(net.fc(x) * net.gains + x) * 2 + 1,
            F.hardswish(paddle.matmul(x, net.weight, transpose_y=True) * 0.5),
            F.relu(net.norm(net.fc(x.reshape([-1, WIDTH])))),
            net.fc(x) + net.fc(-x),
        ]

    net = Net(body, fc=linear(), gains=random(WIDTH), weight=random(70, WIDTH), norm=nn.BatchNorm1D(WIDTH))
    ops = check(net, tmp_path, [TOKENS], [[2, 9, WIDTH]], [[1, 1, WIDTH]])
    assert ops["packed_linear"] == 5
    assert not {"matmul", "add", "multiply", "silu", "hardswish", "relu", "batch_norm_"} & set(ops)


def test_a_residual_that_turns_out_to_broadcast(tmp_path):
    net = Net(lambda net, x, y: F.relu(net.fc(x) + y), fc=linear())
    shapes = [[2, 5, WIDTH], [1, 5, WIDTH], [2, 1, WIDTH]]
    ops = check(net, tmp_path, [TOKENS, TOKENS], *([a, b] for a in shapes for b in shapes))
    assert (ops["packed_linear"], ops["add"], ops["relu"]) == (1, 0, 0)


def test_no_rows_and_wrong_shapes(tmp_path):
    prefix = export(Net(lambda net, x, y: net.fc(x) + y, fc=linear()), tmp_path / "model", [None] * 3, TOKENS)
    empty = np.zeros((2, 0, WIDTH), np.float32)
    assert predict(optimised(prefix)[0], empty, empty)[0].shape == empty.shape
    for shape, message in [((2, 3, 5), "as many columns"), ((2, 4, WIDTH), "do not broadcast")]:
        with pytest.raises(ValueError, match=message):
            predict(optimised(prefix)[0], random(*shape), random(2, 3, WIDTH))


def test_a_linear_layer_whose_input_changes_is_left(tmp_path):
    def body(net, x):
        features = paddle.sin(x)
        y = net.fc(features)
        return y + paddle._C_ops.scale_(features, 3.0, 1.0, True)

    assert check(Net(body, fc=linear()), tmp_path, [[2, 3, WIDTH]])["packed_linear"] == 0


def joined(net, x):
    return net.qkv(x).reshape([0, 0, 3, HEADS, DEPTH]).transpose([2, 0, 3, 1, 4])


def as_in_the_recogniser(net, x):
    qkv = joined(net, x)
    weights = F.softmax((qkv[0] * 0.4).matmul(qkv[1].transpose([0, 1, 3, 2])))
    return weights.matmul(qkv[2]).transpose([0, 2, 1, 3]).reshape([0, 0, WIDTH])


def unbound(net, x):
    v, k, q = joined(net, x).unbind(0)
    return F.softmax(paddle.matmul(q, k, transpose_y=True) / paddle.full([1], 3.0), 3) @ v


def picked_before_the_transpose(net, x):
    qkv = net.qkv(x).reshape([0, 0, HEADS, 3, DEPTH])
    q, k, v = (qkv[:, :, :, index].transpose([0, 2, 1, 3]) for index in range(3))
    return F.softmax(net.gain * paddle.matmul(q, k * -0.5, transpose_y=True)) @ v


def without_heads(net, x):
    return F.softmax(x[:, :, :1] + paddle.matmul(x, x, transpose_y=True) * 0.1) @ net.qkv(x)


@pytest.mark.parametrize("body", [as_in_the_recogniser, unbound, picked_before_the_transpose, without_heads])
def test_spellings_of_attention(tmp_path, body):
    net = Net(body, qkv=linear(WIDTH, 3 * WIDTH), gain=[0.7])
    ops = check(net, tmp_path, [TOKENS], [[2, 37, WIDTH]], [[1, 1, WIDTH]])
    assert (ops["attention_on_views"], ops["slice"]) == (1, body is without_heads)
    assert not {"transpose", "matmul", "softmax", "unbind", "scale", "scale_shift", "multiply"} & set(ops)


def test_attention_broadcasts_as_its_ops_do(tmp_path):
    net = Net(
        lambda net, q, kv, mask: F.softmax(paddle.matmul(q, kv, transpose_y=True) + mask) @ (kv * net.gain), gain=[2]
    )
    calls = [
        [[2, 3, 5, DEPTH], [2, 1, 7, DEPTH], [1, 3, 1, 7]],
        [[1, 1, 5, DEPTH], [2, 3, 7, DEPTH], [2, 1, 5, 1]],
        [[1, 1, 1, DEPTH], [1, 1, 7, DEPTH], [2, 3, 5, 7]],
    ]
    assert check(net, tmp_path, [ANY_HEADS, ANY_HEADS, [None] * 4], *calls)["attention_on_views"] == 1
    with pytest.raises(ValueError, match="do not broadcast"):
        predict(optimised(tmp_path / "model")[0], random(2, 3, 5, DEPTH), random(2, 3, 7, DEPTH), random(1, 1, 1, 6))


@pytest.mark.parametrize("keys", [7, 16])
def test_a_query_that_sees_no_key_weighs_them_equally(tmp_path, keys):
    """As Paddle does where the keys are a multiple of 8. Elsewhere it gives NaN."""

    def body(net, q, kv, mask):
        return F.softmax(paddle.matmul(q, kv, transpose_y=True) + mask) @ (kv * net.gain), F.softmax(mask * 2)

    net = Net(body, gain=[2])
    predictor, ops = optimised(export(net, tmp_path / "model", ANY_HEADS, ANY_HEADS, [None] * 4))
    assert (ops["attention_on_views"], ops["row_softmax"]) == (1, 1)
    q, kv, mask = random(2, 3, 5, DEPTH), random(2, 3, keys, DEPTH), random(2, 1, 5, keys)
    mask[0, 0, :2] = mask[1, 0, 4, :-1] = -np.inf
    finite_mask = np.maximum(mask, -1e30)
    assert_close(predict(predictor, q, kv, mask), eagerly(net, q, kv, finite_mask))


def test_near_misses_of_attention_are_left(tmp_path):
    def body(net, x):
        def scores(factor):
            return paddle.matmul(x * net.gain * factor, x, transpose_y=True)

        kept = F.softmax(scores(1))
        shifted = F.softmax(paddle.scale(scores(2), 0.5, 1.0) * scores(3))
        return kept, kept @ x, shifted @ x, F.softmax(scores(4), 2) @ x, paddle.matmul(F.softmax(scores(5)), x, True)

    assert check(Net(body, gain=[0.2]), tmp_path, [[2, 3, 5, DEPTH]])["attention_on_views"] == 0


def test_the_matmul_of_old_files(tmp_path):
    def matmul(a, b, alpha, transpose_y=False):
        if paddle.in_dynamic_mode():
            return paddle.matmul(a, b, transpose_y=transpose_y) * alpha
        helper = LayerHelper("matmul")
        result = helper.create_variable_for_type_inference(a.dtype)
        attributes = {"transpose_X": False, "transpose_Y": transpose_y, "alpha": alpha}
        helper.append_op(type="matmul", inputs={"X": a, "Y": b}, outputs={"Out": result}, attrs=attributes)
        return result

    def body(net, x):
        weights = random_graphs.op("softmax", "softmax", matmul(x, x, 0.3, True))
        return matmul(matmul(weights, x, 1.0), net.weight, 1.5, True)

    with random_graphs.saving_as(".pdmodel"):
        net, x = Net(body, weight=random(9, DEPTH)), random(2, 3, 5, DEPTH)
        expected = eagerly(net, x)
        prefix = export(net, tmp_path / "model", [None, 3, None, DEPTH])
    predictor, ops = optimised(prefix, suffix=".pdmodel")
    assert_close(predict(predictor, x), expected)
    assert (ops["attention_on_views"], ops["packed_linear"]) == (1, 1)
