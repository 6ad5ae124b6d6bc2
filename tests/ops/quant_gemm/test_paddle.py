"""The quantised layers in Paddle's static programs, saved models and predictor."""

import numpy as np
import paddle
import pytest

import lightop.paddle as ops
from tests import drivers
from tests.frameworks.paddle.inference.predictors import assert_close, configure, count_ops, optimised, predict
from tests.ops.quant_gemm.checkpoints import Experts

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")

CPU = drivers.make(drivers.Key("paddle", "eager", "cpu"))
SPECS = [paddle.static.InputSpec([None, None, 64]), paddle.static.InputSpec([None, 2], "int64")]


class Model(paddle.nn.Layer):
    """Every quantised op, after a layer whose parameters require gradients."""

    def __init__(self):
        super().__init__()
        w1 = Experts.random((3, 80, 64), 4, 32, asymmetric=True, shuffled=True).packed(CPU, "gptq", "float16")
        self.norm, self.linear = paddle.nn.LayerNorm(64), ops.nn.W8A8Linear.from_float(paddle.nn.Linear(64, 64))
        self.block = ops.nn.FusedExperts(w1, Experts.random((3, 64, 40)).packed(CPU))
        self.narrow, self.wide = ops.nn.MoEGemm(w1, 8), ops.nn.MoEGemm(Experts.random((3, 8, 64), 8).packed(CPU))
        self.eval()

    def forward(self, x, ids):
        y = self.linear(self.norm(x))
        rows = y[:, 0]
        quantized, scale = ops.quantize_per_token(rows)
        plain = ops.gemm_w8a8(quantized, self.linear.weight.T, scale, 0.5, out_dtype=paddle.float32)
        products = self.narrow(rows, ids), self.wide(rows, ids), ops.moe_gemm_w4a16(rows, self.block.w1.experts, ids)
        return y, plain, self.block(rows, rows[:, :2], ids), *products


def calls():
    return [
        (paddle.randn([tokens, length, 64]), paddle.randint(0, 3, [tokens, 2])) for tokens, length in [(1, 3), (9, 2)]
    ]


def arrays(tensors):
    return [tensor.numpy() for tensor in tensors]


def test_a_saved_model_at_any_number_of_tokens(tmp_path):
    model, prefix = Model(), tmp_path / "model"
    paddle.jit.save(model, str(prefix), input_spec=SPECS)
    assert count_ops(f"{prefix}.json")["linear_w8a8"] == 2, "a weight must not be transposed on every call"
    loaded = paddle.jit.load(str(prefix))
    predictors = paddle.inference.create_predictor(configure(prefix, onednn=False)), optimised(prefix)[0]
    for inputs in calls():
        wanted = arrays(model(*inputs))
        assert_close(arrays(loaded(*inputs)), wanted)
        for predictor in predictors:
            assert_close(predict(predictor, *arrays(inputs)), wanted)


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(full_graph):
    model = Model()
    wanted = [(inputs, arrays(model(*inputs))) for inputs in calls()]
    program = paddle.jit.to_static(model, input_spec=SPECS if full_graph else None, full_graph=full_graph)
    for inputs, results in wanted:
        assert_close(arrays(program(*inputs)), results)


def test_experts_that_no_layer_holds_run_in_a_static_program():
    experts, x, ids = Experts.random((3, 8, 64), 4, 32).packed(CPU), paddle.randn([2, 64]), paddle.randint(0, 3, [2, 2])

    def product(x, ids):
        return ops.moe_gemm_w4a16(x, experts, ids)

    np.testing.assert_array_equal(paddle.jit.to_static(product, full_graph=True)(x, ids), product(x, ids))


def test_a_static_program_refuses_to_give_a_gradient():
    layers = paddle.nn.Sequential(paddle.nn.LayerNorm(8), ops.nn.W8A8Linear(8, 8))
    y = paddle.jit.to_static(layers, full_graph=True)(paddle.randn([2, 8]))
    with pytest.raises(RuntimeError, match="has no gradient"):
        y.sum().backward()


def test_amp_gives_a_linear_layers_dtype():
    """The CPU wheel applies AMP only while it builds a program."""
    model, stock = Model(), paddle.nn.Linear(64, 64, bias_attr=False)

    def under_amp(x, ids):
        with paddle.amp.auto_cast(dtype="bfloat16"):
            dtypes.extend(
                y.dtype for y in (stock(x), model.linear(x), model.wide(x, ids), model.block(x, x[:, :2], ids))
            )
        return x

    dtypes = []
    paddle.jit.to_static(under_amp, full_graph=True).get_concrete_program(
        paddle.ones([2, 64]), paddle.ones([2, 2], "int64")
    )
    assert dtypes == [paddle.bfloat16] * 4
