"""Where Paddle's own batch norm cannot serve as the reference."""

import numpy as np
import paddle
import pytest

import lightop.paddle as ops

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def test_batch_statistics_in_evaluation_have_the_gradient_of_paddles_forward():
    """Paddle's backward treats them as constants there, and so disagrees with its own forward."""
    stock = paddle.nn.BatchNorm2D(3, use_global_stats=False).to(dtype="float64")
    fused = ops.nn.FuseBatchNormRelu2d(3, use_global_stats=False)
    stock.eval(), fused.eval()
    x, incoming, direction = paddle.randn([3, 4, 3, 5, 5]).astype("float64")

    def loss(x):
        return float((paddle.nn.functional.relu(stock(x)) * incoming).sum())

    leaf = paddle.to_tensor(x.numpy(), "float32", stop_gradient=False)
    fused(leaf).backward(incoming.astype("float32"))
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert np.sum(leaf.grad.numpy() * direction.numpy()) == pytest.approx(slope, rel=1e-5)
