"""With oneDNN on, a program is either lightop's, and holds plain tensors only, or Paddle's own."""

import tarfile

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import lightop.paddle
from tests import ROOT
from tests.frameworks.paddle.inference import random_graphs
from tests.frameworks.paddle.inference.predictors import (
    Net,
    assert_close,
    check,
    configure,
    conv,
    count_ops,
    eagerly,
    export,
    optimised,
    predict,
    random,
    saved_ops,
)

REAL_MODELS = ROOT.parent / "shared" / "cases" / "paddle_models"
STORED = ROOT / "tests" / "stored" / "0.1.0" / "paddle_with_onednn"
create_predictor = paddle.inference.create_predictor

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def holds_onednn_ops(folder):
    return any(op["#"].startswith("onednn_op.") for op in saved_ops(folder / "_optimized.json"))


class Pair(nn.Layer):
    def __init__(self, stride=1):
        super().__init__()
        self.a, self.b = conv(), conv(stride=stride)
        self.eval()


class WritesInPlace(Pair):
    def forward(self, x):
        z = self.a(x)
        w = self.b(z)
        z[:, :2] = 0
        return w + z


class Loops(Pair):
    def forward(self, x):
        z = self.a(x)
        for _ in range(paddle.shape(x)[0]):
            z = paddle.tanh(self.b(z)) + z
        return z


class Detects(Pair):
    def __init__(self):
        super().__init__(stride=2)

    def forward(self, x):
        return paddle.concat([self.a(x).reshape([-1, 8, 256]), self.b(x).reshape([-1, 8, 64])], -1)


@pytest.mark.parametrize("model", [WritesInPlace, Loops, Detects])
def test_what_onednn_gets_wrong_on_plain_images(tmp_path, model):
    net, x = model(), random(3, 8, 16, 16)
    expected = eagerly(net, x)
    prefix = export(net, tmp_path / "model", [None, 8, 16, 16])
    for way_in in random_graphs.WAYS_IN:
        (tmp_path / "_optimized.json").unlink(missing_ok=True)
        predictor, ops = optimised(prefix, switch=way_in)
        assert_close(predict(predictor, x), expected)
        assert ops["conv2d_packed"] >= 1
        assert not holds_onednn_ops(tmp_path)


def test_a_predictor_without_the_switch_keeps_onednn(tmp_path):
    _, ops = optimised(export(Detects(), tmp_path / "model", [None, 8, 16, 16]), switch=random_graphs.no_switch)
    assert holds_onednn_ops(tmp_path)
    assert ops["conv2d_packed"] == 0


def test_a_model_with_lightops_own_ops_needs_no_switch(tmp_path):
    def body(net, x):
        return F.interpolate(net.conv(lightop.paddle.softmax(net.conv(x))), scale_factor=2)

    net, x = Net(body, conv=conv()), random(2, 8, 6, 6)
    expected = eagerly(net, x)
    predictor, ops = optimised(export(net, tmp_path / "model", [None, 8, 6, 6]), switch=random_graphs.no_switch)
    assert_close(predict(predictor, x), expected)
    assert ops["conv2d_packed"] == 2
    assert not holds_onednn_ops(tmp_path)


def test_what_onednn_already_has_is_left_to_it(tmp_path):
    net, x = Net(lambda net, x: F.softmax(net.conv(x)), conv=conv()), random(2, 8, 6, 6)
    expected = eagerly(net, x)
    prefix = export(net, tmp_path / "model", [None, 8, 6, 6])
    optimised(prefix, switch=random_graphs.no_switch)
    predictor, _ = optimised(tmp_path / "_optimized")
    assert_close(predict(predictor, x), expected)
    assert "lightop" not in (tmp_path / "_optimized.json").read_text()

    paddle.set_flags({"FLAGS_use_onednn": True})
    try:
        predictor, ops = optimised(prefix)
    finally:
        paddle.set_flags({"FLAGS_use_onednn": False})
    assert_close(predict(predictor, x), expected)
    assert ops["conv2d_packed"] == 0


@pytest.mark.parametrize("way_in", [random_graphs.no_switch, lightop.paddle.enable, random_graphs.without_onednn])
def test_a_model_that_an_earlier_release_saved_with_onednn_on(way_in):
    assert {"nhwc_clear_flag", "nhwc_combine", "fused_conv2d", "fc"} <= set(count_ops(f"{STORED}.json"))
    x, *expected = np.load(f"{STORED}.npz").values()
    config = configure(STORED)
    way_in(config)
    assert_close(predict(create_predictor(config), x), expected)


@pytest.mark.skipif(not REAL_MODELS.is_dir(), reason=f"the real models are not in {REAL_MODELS}")
@pytest.mark.parametrize(
    ("name", "suffix", "shapes"),
    [
        ("ocr_det", ".json", [(1, 3, 96, 128), (2, 3, 64, 32)]),
        ("ocr_rec", ".json", [(2, 3, 48, 96), (1, 3, 48, 160)]),
        ("picodet", ".pdmodel", [(1, 3, 320, 320)]),
        ("liteseg", ".pdmodel", [(1, 3, 128, 192), (2, 3, 64, 64)]),
    ],
)
def test_real_models(tmp_path, name, suffix, shapes):
    with tarfile.open(REAL_MODELS / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    prefix = tmp_path / name / "inference"
    stock, (ours, ops) = create_predictor(configure(prefix, False, suffix)), optimised(prefix, True, suffix)
    for shape in shapes:
        inputs = [random(*shape), np.ones((shape[0], 2), np.float32)][: len(stock.get_input_names())]
        # A detector's later results follow a sort of scores that are nearly equal.
        for got, wanted in zip(predict(ours, *inputs)[:2], predict(stock, *inputs)[:2], strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * np.abs(wanted).max())
    assert [op for op in ops if "conv" in op] == ["conv2d_packed"]


def ops_with_onednn(net, folder, *arguments):
    check(net, folder, *arguments)
    return optimised(folder / "model")[1]


def test_matrix_products(tmp_path):
    def body(net, x, y):
        products = [x @ net.weight, paddle.matmul(x, net.weight[:5].T[:3], transpose_y=True), x @ y]
        products += [paddle.matmul(y, x, True, True), paddle.matmul(x, net.weight[:4], transpose_x=True)]
        return [*products, net.weight.T @ y, x @ net.weight[:, 0]]

    declared, calls = [[None, 1, 4, 5], [None, 5, 6]], [[[2, 1, 4, 5], [3, 5, 6]], [[1, 1, 4, 5], [1, 5, 6]]]
    ops = ops_with_onednn(Net(body, weight=random(5, 7)), tmp_path, declared, *calls)
    assert (ops["packed_linear"], ops["onednn_matmul"], ops["matmul"]) == (1, 5, 1)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_convolutions_that_are_left(tmp_path, data_format):
    layout, volumes = {"data_format": data_format}, {"data_format": data_format.replace("H", "DH")}

    def body(net, x, weight):
        volume = paddle.stack([x, -x, x], data_format.index("H"))
        return [
            F.conv2d(x, weight, stride=(2, 1), padding=[0, 2, 1, 3], groups=2, **layout),
            F.conv2d(x, weight, stride=2, padding="SAME", dilation=2, groups=2, **layout),
            F.conv2d(x, weight[:, :1].tile([2, 1, 1, 1]), dilation=(2, 1), groups=8, **layout),
            F.conv2d_transpose(x, weight.tile([2, 1, 1, 1]), stride=(2, 3), padding=1, groups=2, dilation=2, **layout),
            F.conv2d_transpose(x, weight.tile([2, 1, 1, 1]), stride=2, output_padding=1, **layout),
            net.volume(volume),
            net.transposed(volume),
        ]

    net = Net(
        body,
        volume=nn.Conv3D(8, 5, (2, 3, 1), (1, 2, 1), (1, 0, 2), **volumes),
        transposed=nn.Conv3DTranspose(8, 3, 3, 2, 1, output_padding=1, **volumes),
    )
    image = [2, 8, 7, 6] if data_format == "NCHW" else [2, 7, 6, 8]
    ops = ops_with_onednn(net, tmp_path, [[None, *image[1:]], [4, 4, 3, 2]], *[[image, [4, 4, 3, 2]]] * 2)
    assert [op for op in ops if "conv" in op] == ["onednn_convolution"]


def test_a_reordered_weight_does_not_outlive_its_model(tmp_path):
    for _ in range(4):  # the later weights are likely to get the address of an earlier one
        check(Net(lambda net, x: net.conv(x), conv=nn.Conv3D(16, 16, 3)), tmp_path, [[1, 16, 4, 4, 4]])


def test_activations(tmp_path):
    functions = [F.gelu, F.hardswish, F.mish, F.relu, F.relu6, F.sigmoid, F.silu, F.swish, F.tanh]
    functions += [lambda x: F.elu(x, 0.7), lambda x: F.gelu(x, True), lambda x: F.leaky_relu(x, 0.3)]
    functions += [lambda x: F.hardsigmoid(x, 0.2, 0.3)]

    def body(net, x):
        wide = x * net.gain
        return [function(wide) for function in functions]

    net = Net(body, gain=[4])
    assert ops_with_onednn(net, tmp_path, [[None, 50]], [[3, 50]])["onednn_activation"] == len(functions)


def test_arithmetic_broadcasts_every_way(tmp_path):
    net = Net(lambda net, x, y: [x + y, x - y, x * y, x / (y * y + net.one), F.prelu(x, net.one * 0.3)], one=[1])
    shapes = [[2, 3, 5, 7], [2, 3, 1, 1], [1, 3, 1, 7], [2, 1, 5, 1], [1, 1, 1, 7]]
    calls = [[a, b] for a in shapes for b in shapes] + [[[2, 1, 3, 5000], [1, 2, 1, 5000]], [[1, 2, 900, 7], shapes[4]]]
    check(net, tmp_path, [[None] * 4] * 2, *calls)
    assert not {"1.add", "1.subtract", "1.divide", "1.prelu"} & {
        op["#"] for op in saved_ops(tmp_path / "_optimized.json")
    }


def test_empty_and_mismatched_inputs(tmp_path):
    def body(net, x, weight):
        y = F.relu(F.conv2d(x, weight))
        return y @ net.matrix + x[:, :1, :1, :3]

    prefix = export(Net(body, matrix=random(3, 3)), tmp_path / "model", [None, 2, None, None], [4, 2, 3, 3])
    predictor, _ = optimised(prefix)
    weight = random(4, 2, 3, 3)
    assert predict(predictor, np.zeros((0, 2, 5, 5), np.float32), weight)[0].shape == (0, 4, 3, 3)
    for shape, message in [((1, 3, 5, 5), "input channels"), ((1, 2, 2, 5), "too small"), ((1, 2, 5, 6), "as many")]:
        predictor, _ = optimised(prefix)
        with pytest.raises(ValueError, match=message):
            predict(predictor, random(*shape), weight)
