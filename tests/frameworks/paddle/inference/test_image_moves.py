"""Padding, and changes between an image and its tokens, inside NHWC regions."""

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from tests.frameworks.paddle.inference.predictors import Net, check, conv, export, optimised, predict, random

ANY_IMAGE = [None, 8, None, None]
CALLS = [[2, 8, 7, 6]], [[1, 8, 40, 52]]

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def between_convolutions(move, **second):
    return Net(lambda net, x: net.second(move(net, net.first(x))), first=conv(), second=conv(**second))


@pytest.mark.parametrize(
    "options",
    [
        {"pad": [1, 0, 2, 3], "value": 1.5},
        {"pad": [0, 0, 0, 0, 3, 1, 0, 2], "value": -2.0},
        {"pad": [2, 5, 0, 6], "mode": "reflect"},
        {"pad": [9, 1, 2, 0], "mode": "replicate"},
        {"pad": [1, 8, 9, 2], "mode": "circular"},
    ],
    ids=str,
)
def test_padding_needs_no_transposes(tmp_path, options):
    ops = check(between_convolutions(lambda _, y: F.pad(y, **options)), tmp_path, [ANY_IMAGE], *CALLS)
    assert (ops["nhwc_pad"], ops["transpose"], ops["pad3d"], ops["pad"]) == (1, 2, 0, 0)


@pytest.mark.parametrize("padding", [1, [0, 2, 1, 0], "VALID", "SAME"])
def test_zeros_join_a_convolutions_own_padding(tmp_path, padding):
    net = between_convolutions(lambda _, y: F.pad(y, [0, 1, 4, 2]), padding=padding, stride=2)
    ops = check(net, tmp_path, [ANY_IMAGE], *CALLS)
    assert (ops["nhwc_pad"], ops["transpose"], ops["pad3d"]) == (padding == "SAME", 2, 0)


def test_padded_channels_stay_with_paddle(tmp_path):
    net = between_convolutions(lambda _, y: F.pad(y, [0, 0, 1, 2, 1, 1, 0, 0]), channels=11)
    assert check(net, tmp_path, [ANY_IMAGE], *CALLS)["pad"] == 1


def test_an_image_too_small_to_reflect_is_refused(tmp_path):
    net = between_convolutions(lambda _, y: F.pad(y, [3, 0, 0, 0], mode="reflect"))
    predictor, _ = optimised(export(net, tmp_path / "model", ANY_IMAGE))
    with pytest.raises(ValueError, match="too small for its padding"):
        predict(predictor, random(1, 8, 5, 3))


@pytest.mark.parametrize("flatten", [lambda y: y.flatten(2), lambda y: y.reshape([0, 8, -1])])
def test_tokens_between_convolutions_need_no_transposes(tmp_path, flatten):
    def body(net, x):
        tokens = net.linear(F.gelu(flatten(net.first(x)).transpose([0, 2, 1])))
        return net.second(tokens.transpose([0, 2, 1]).reshape([-1, 8, paddle.shape(x)[2], paddle.shape(x)[3]]))

    ops = check(Net(body, first=conv(), linear=nn.Linear(8, 8), second=conv()), tmp_path, [ANY_IMAGE], *CALLS)
    assert (ops["nhwc_regroup"], ops["transpose"], ops["gelu"]) == (2, 2, 0)


@pytest.mark.parametrize(("as_tokens", "as_image"), [([0, 4, -1], [0, 8, 2, -1]), ([1, 8, -1], [2, 8, -1, 1])])
def test_a_reshape_that_changes_the_samples_or_channels(tmp_path, as_tokens, as_image):
    def move(_, y):
        return paddle.sin(y.reshape(as_tokens).transpose([0, 2, 1])).transpose([0, 2, 1]).reshape(as_image)

    assert check(between_convolutions(move), tmp_path, [ANY_IMAGE], *CALLS)["nhwc_regroup"] == 2


def test_an_empty_batch_becomes_no_tokens(tmp_path):
    net = Net(lambda net, x: net.conv(x).flatten(2).transpose([0, 2, 1]), conv=conv())
    predictor, ops = optimised(export(net, tmp_path / "model", ANY_IMAGE))
    assert ops["nhwc_regroup"] == 1
    assert predict(predictor, random(0, 8, 6, 5))[0].shape == (0, 30, 8)
