"""Saved programs, the predictor, and the other ways that Paddle runs a model."""

from pathlib import Path

import numpy as np
import paddle
import pytest

import lightop.paddle as ops
from tests import ROOT, drivers
from tests.ops.layers import case_and_layer, each_layer
from tests.ops.row_norm.cases import ROW_NORM_LAYERS

STORED_MODEL = ROOT / "tests/stored/paddle_block"


class Block(paddle.nn.Layer):
    """Its norms sit between convolutions, which with oneDNN on hand them blocked memory."""

    def __init__(self):
        super().__init__()
        self.head, self.tail = paddle.nn.Conv2D(3, 16, 3), paddle.nn.Conv2D(16, 2, 1)
        self.add_norm = ops.nn.LnAddDropout(5, 0.5)
        self.norms = paddle.nn.Sequential(
            ops.nn.FuseBatchNormRelu2d(16), ops.nn.GNSilu(4, 16), ops.nn.FuseSoftmax(dim=1)
        )

    def forward(self, x):
        features = self.head(x)
        y, total = self.add_norm(features, ops.rmsnorm(features), return_sum=True)
        return self.tail(ops.geglu(y, features)) + self.tail(total + self.norms(features))


@pytest.fixture
def saved(tmp_path):
    paddle.set_device("cpu")
    paddle.seed(0)
    model = Block()
    model.eval()
    paddle.jit.save(model, str(tmp_path / "block"), input_spec=[paddle.static.InputSpec([None, 3, None, None])])
    return model, str(tmp_path / "block")


def predict(prefix, x, onednn):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.enable_onednn() if onednn else config.disable_onednn()
    config.set_cpu_math_library_num_threads(2)
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


@pytest.mark.parametrize("onednn", [False, True])
def test_the_predictor(saved, onednn):
    model, prefix = saved
    assert "lightop_ln_add_dropout" in Path(f"{prefix}.json").read_text()
    for shape in [(1, 3, 9, 7), (8, 3, 130, 7)]:
        x = paddle.randn(shape)
        np.testing.assert_allclose(predict(prefix, x.numpy(), onednn), model(x).numpy(), rtol=1e-4, atol=1e-4)


def test_the_predictor_checks_what_was_unknown_when_saving(saved):
    with pytest.raises(ValueError, match=r"lightop\.ln_add_dropout: weight must have shape \[6\], got \[5\]"):
        predict(saved[1], np.ones((1, 3, 9, 8), np.float32), onednn=False)


def test_a_loaded_program_runs_and_trains(saved):
    model, prefix = saved
    x = paddle.randn([2, 3, 6, 7])
    x.stop_gradient = False
    loaded = paddle.jit.load(prefix)
    loaded.train()
    got, want = loaded(x), model(x)
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-5, atol=1e-5)
    grads = [paddle.grad((y * y).sum(), x)[0].numpy() for y in (got, want)]
    np.testing.assert_allclose(*grads, rtol=1e-4, atol=1e-4)


def test_a_program_saved_by_the_first_release_still_runs():
    """It is LnAddDropout(4) of (x, rmsnorm(x)), in evaluation."""
    y = predict(STORED_MODEL, np.array([[1, 2, 3, 6]], np.float32), onednn=False)
    np.testing.assert_allclose(y, [[-1.069044, -0.534522, 0, 1.603566]], atol=1e-5)


@pytest.mark.parametrize("name", ROW_NORM_LAYERS)
def test_each_row_norm_layer_converts_on_its_own(name):
    layer = getattr(ops.nn, name)([2, 4])
    layer.eval()
    inputs = [paddle.randn([3, 2, 4]), paddle.randn([3, 2, 4]), paddle.randn([8])][
        : 1 + ("Add" in name) + ("Bias" in name)
    ]
    want = layer(*inputs).numpy()
    specs = [paddle.static.InputSpec([None, 2, 4] if tensor.ndim == 3 else [8]) for tensor in inputs]
    np.testing.assert_array_equal(paddle.jit.to_static(layer, specs, full_graph=True)(*inputs).numpy(), want)


@each_layer()
def test_each_other_layer_converts_with_unknown_extents(spec, layer_spec):
    driver = drivers.make(drivers.Key("paddle", "eager", "cpu"))
    case, layer = case_and_layer(driver, spec, layer_spec)
    inputs = [driver.tensor(case.tensors[name]) for name in layer_spec.inputs]
    want = layer(*inputs).numpy()
    specs = [paddle.static.InputSpec([None] * tensor.ndim, tensor.dtype) for tensor in inputs]
    np.testing.assert_array_equal(paddle.jit.to_static(layer, specs, full_graph=True)(*inputs).numpy(), want)


def test_saving_switches_a_training_program_to_evaluation(tmp_path):
    """As it does for Paddle's own dropout and batch norm."""
    model, x, prefix = Block(), paddle.randn([2, 3, 6, 7]), str(tmp_path / "block")
    x.stop_gradient = False
    paddle.jit.to_static(model, [paddle.static.InputSpec([None, 3, 6, 7])], full_graph=True)(x)
    paddle.jit.save(model, prefix)
    eager = Block()
    eager.set_state_dict(model.state_dict())
    eager.eval()
    want, loaded = eager(x), paddle.jit.load(prefix)
    np.testing.assert_allclose(predict(prefix, x.numpy(), onednn=False), want.numpy(), rtol=1e-4, atol=1e-4)
    loaded.train()
    grads = [paddle.grad((y * y).sum(), x)[0].numpy() for y in (loaded(x), want)]
    np.testing.assert_allclose(*grads, rtol=1e-4, atol=1e-4)


def test_bytecode_translation():
    """What to_static does without full_graph."""
    paddle.seed(0)
    model, x = Block(), paddle.randn([2, 3, 6, 7])
    x.stop_gradient = False

    def results(function):
        paddle.seed(1)
        y = function(x)
        return np.concatenate([y.numpy().ravel(), paddle.grad(y.sum(), x)[0].numpy().ravel()])

    want = results(model)
    np.testing.assert_allclose(results(paddle.jit.to_static(model, full_graph=False)), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("residual_dtype", ["bfloat16", "float32"])
def test_amp_gives_the_unfused_formulas_dtype(level, residual_dtype):
    """The CPU wheel applies AMP only while it builds a program."""
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x, residual = paddle.static.data("x", [4, 8], "bfloat16"), paddle.static.data("r", [4, 8], residual_dtype)
        with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
            y, total = ops.ln_add_dropout(x, residual, p=0.0, return_sum=True)
            assert total.dtype == (x + residual).dtype
            assert y.dtype == paddle.nn.functional.layer_norm(x + residual, [8]).dtype
            assert ops.add_dropout(x, residual, p=0.0).dtype == total.dtype
            assert ops.softmax(x).dtype == paddle.nn.functional.softmax(x).dtype
            assert ops.log_softmax(x).dtype == paddle.nn.functional.log_softmax(x).dtype
            if level == "O1":  # under O2, Paddle's own refuses bfloat16 on the CPU
                assert ops.groupnorm(x, 2).dtype == paddle.nn.functional.group_norm(x, 2).dtype
            assert ops.layernorm(x).dtype == paddle.nn.functional.layer_norm(x, [8]).dtype
