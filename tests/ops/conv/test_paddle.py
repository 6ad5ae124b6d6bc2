"""The convolution in Paddle's static programs, and under AMP."""

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import lightop.paddle as ops


def image(data_format, batch, height, width):
    return [batch, 4, height, width] if data_format == "NCHW" else [batch, height, width, 4]


def frozen_layer(data_format, **options):
    layer = ops.nn.Conv2dBiasAct(4, 4, 3, act="tanh", data_format=data_format, **options)
    for parameter in layer.parameters():
        parameter.stop_gradient = True
    return layer


@pytest.mark.parametrize("padding", ["SAME", [0, 1, 2, 1]])
@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_one_program_serves_every_size(data_format, padding):
    layer = frozen_layer(data_format, stride=(2, 4), dilation=(2, 1), padding=padding)
    inputs = [paddle.randn(image(data_format, *sizes)) for sizes in [(2, 11, 14), (1, 20, 9), (3, 12, 12)]]
    wanted = [layer(x).numpy() for x in inputs]
    paddle.jit.to_static(layer, [InputSpec(image(data_format, None, None, None), stop_gradient=True)], full_graph=True)
    for x, want in zip(inputs, wanted, strict=True):
        np.testing.assert_allclose(layer(x).numpy(), want, atol=1e-5)
    assert ("lightop_conv2d_bias_act" in str(layer.forward.main_program)) == (data_format == "NHWC")


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_a_residual_of_unknown_size_does_not_broadcast(data_format):
    specs = [InputSpec(image(data_format, None, 5, 5), stop_gradient=True)] * 2
    layer = paddle.jit.to_static(frozen_layer(data_format, padding=1), specs, full_graph=True)
    with pytest.raises(ValueError, match="shape"):
        layer(paddle.randn(image(data_format, 3, 5, 5)), paddle.randn(image(data_format, 1, 5, 5)))


def test_a_fused_convolution_is_saved_and_loaded(tmp_path):
    layer, x, prefix = frozen_layer("NHWC"), paddle.randn([1, 5, 5, 4]), str(tmp_path / "conv")
    want = layer(x).numpy()
    paddle.jit.save(layer, prefix, [InputSpec([None, 5, 5, 4], stop_gradient=True)])
    np.testing.assert_array_equal(paddle.jit.load(prefix)(x).numpy(), want)


def test_the_bare_op_refuses_a_gradient():
    x, weight = paddle.randn([1, 4, 5, 5]), paddle.randn([4, 4, 1, 1])
    x.stop_gradient = False
    (y,) = ops._backend.call(
        "conv2d_bias_act", x, weight, None, None, 1, 1, 0, 0, 0, 0, False, 1, 1, 1, 0, 0.0, 1, False
    )
    with pytest.raises(RuntimeError, match=r"lightop\.conv2d_bias_act has no gradient"):
        (y.sum() + x.sum()).backward()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_amp_gives_the_unfused_formulas_dtype(level):
    x, weight = paddle.randn([1, 5, 5, 4]), paddle.randn([4, 4, 3, 3])
    with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
        want = paddle.nn.functional.conv2d(x, weight, data_format="NHWC")
        got = ops.conv2d_bias_act(x, weight, data_format="NHWC")
    assert got.dtype == want.dtype
    np.testing.assert_allclose(got.astype("float32").numpy(), want.astype("float32").numpy(), rtol=0.03, atol=0.15)
