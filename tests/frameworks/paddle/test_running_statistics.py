"""A program that reads a batch norm's statistics after updating them must leave them whole."""

import numpy as np
import paddle
import pytest

import lightop.paddle

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def normalised(x, mean, variance):
    return lightop.paddle.bn_act(x, mean, variance, act="relu", training=True) + 1


def once(x, mean, variance):
    return normalised(x, mean, variance), mean * 2, variance.exp()


def after_a_branch_too(x, mean, variance):
    if x.sum() > 0:
        x = normalised(x, mean, variance)
    return normalised(x, mean, variance), mean * 2, variance.exp()


def after_a_loop_too(x, mean, variance):
    count = (x.sum() > 0).astype("int64") * 2
    while count > 0:
        x, count = normalised(x, mean, variance), count - 1
    return normalised(x, mean, variance), mean * 2, variance.exp()


class Holder(paddle.nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("mean", paddle.zeros([4]))
        self.register_buffer("variance", paddle.ones([4]))

    def forward(self, x):
        return self.function(x, self.mean, self.variance)


@pytest.mark.parametrize(
    ("function", "are_inputs"), [(once, True), (once, False), (after_a_branch_too, False), (after_a_loop_too, False)]
)
def test_to_static_reads_and_keeps_what_dygraph_does(function, are_inputs):
    x = paddle.rand([2, 4, 3, 3]) + 1

    def steps(convert):
        layer = Holder(function)
        run = convert(function if are_inputs else layer)
        outputs = [run(x, *[layer.mean, layer.variance] * are_inputs) for _ in range(2)]
        return [each.numpy() for each in (*outputs[0], *outputs[1], layer.mean, layer.variance)]

    wanted, got = steps(lambda code: code), steps(lambda code: paddle.jit.to_static(code, full_graph=True))
    for each, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(each, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_predicted", [False, True])
def test_a_saved_program_leaves_them_as_they_are(tmp_path, is_predicted):
    class Reader(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm = lightop.paddle.nn.FuseBatchNormRelu2d(4)

        def forward(self, x):
            return self.norm(x).mean([0, 2, 3]) + self.norm._variance * 2

    layer, x, prefix = Reader(), paddle.rand([2, 4, 3, 3]), str(tmp_path / "reader")
    layer.eval()
    paddle.jit.save(layer, prefix, input_spec=[x])
    if is_predicted:
        predictor = paddle.inference.create_predictor(paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams"))
    run = (lambda x: predictor.run([x])[0]) if is_predicted else paddle.jit.load(prefix)
    for _ in range(3):
        np.testing.assert_allclose(run(x).numpy(), layer(x).numpy(), rtol=1e-5)
