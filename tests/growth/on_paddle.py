"""`save_programs` runs on this release, and the tests on the later one."""

import re
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import lightop.paddle
from lightop.paddle._backend import call

MINUS = 5
X = np.random.default_rng(0).standard_normal((4, 6), np.float32)

paddle.set_device("cpu")


class Norm(paddle.nn.Layer):
    def __init__(self, function, parameters=2):
        super().__init__()
        self.function = function
        values = [paddle.nn.initializer.Assign(row) for row in X[:parameters]]
        self.own = paddle.nn.ParameterList([self.create_parameter([6], default_initializer=each) for each in values])

    def forward(self, x):
        return self.function(x, *self.own)


def fused(x, weight, bias):
    return lightop.paddle.layernorm(x, weight, bias, eps=1e-3)


def stock(x, weight, bias):
    return F.layer_norm(x, [6], weight, bias, 1e-3)


def with_gradients(layer):
    x = paddle.to_tensor(X, stop_gradient=False)
    y = layer(x)
    y.sin().sum().backward()
    parameters = sorted(layer.parameters(), key=lambda parameter: parameter[0].item())
    return np.vstack([t.numpy() for t in (y, x.grad, *(parameter.grad for parameter in parameters))])


def save(layer, prefix, *examples):
    specs = [paddle.static.InputSpec(example.shape, example.dtype) for example in examples or [X]]
    paddle.jit.save(layer, str(prefix), input_spec=specs)
    return prefix


def predictor(prefix, *, optimise=False):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    if optimise:
        lightop.paddle.enable(config)
        config.enable_save_optim_model(True)
    return paddle.inference.create_predictor(config)


def predict(predictor, x):
    predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def lightop_ops(prefix):
    return re.findall(r'\.lightop_(\w+)"', Path(f"{prefix}.json").read_text())


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


def save_programs(folder):
    np.save(folder / "expected.npy", with_gradients(Norm(fused)))
    save(Norm(fused), folder / "fused")
    predictor(save(Norm(stock), folder / "stock"), optimise=True)
    for suffix in (".json", ".pdiparams"):
        (folder / f"_optimized{suffix}").rename(folder / f"optimised{suffix}")


@pytest.mark.parametrize("prefix", ["fused", "optimised"])
def test_a_saved_program_predicts(prefix):
    assert "layernorm" in lightop_ops(prefix)
    assert_close(predict(predictor(prefix), X)[0], np.load("expected.npy")[:4])


def test_the_passes_know_nothing_new():
    assert_close(predict(predictor("./stock", optimise=True), X)[0], np.load("expected.npy")[:4])
    assert "layernorm" in lightop_ops("_optimized")


def test_a_saved_program_trains():
    layer = paddle.jit.load("fused")
    layer.train()
    assert_close(with_gradients(layer), np.load("expected.npy"))


def eagerly(layer, *examples):
    return layer


def to_static(layer, *examples):
    return paddle.jit.to_static(layer, full_graph=True)


def reloaded(layer, *examples):
    loaded = paddle.jit.load(save(layer, "program", *examples))
    loaded.train()
    return loaded


MODES = pytest.mark.parametrize("mode", [eagerly, to_static, reloaded])


@MODES
def test_callers_that_know_nothing_new(mode):
    assert_close(with_gradients(mode(Norm(fused))), np.load("expected.npy"))


@MODES
@pytest.mark.parametrize(("sign", "op"), [(0, "layernorm_v2"), (MINUS, "layernorm_v3")])
def test_new_arguments(mode, sign, op):
    def shifted(x, weight, bias, shift):
        return call("layernorm", x, weight, bias, 1e-3, None, shift, 2.0, sign)[0]

    def expected(x, weight, bias, shift):
        return stock(x, weight + 2, bias) + (-shift if sign else shift)

    assert_close(with_gradients(mode(Norm(shifted, 3))), with_gradients(Norm(expected, 3)))
    if mode is reloaded:
        assert lightop_ops("program") == [op]


@MODES
def test_a_new_attribute_without_the_new_input(mode):
    layer = Norm(lambda x, weight, bias: call("layernorm", x, weight, bias, 1e-3, None, None, 2.0)[0])
    assert_close(with_gradients(mode(layer)), with_gradients(Norm(lambda x, weight, bias: stock(x, weight + 2, bias))))


@pytest.mark.parametrize("mode", [eagerly, to_static])
def test_an_enum_is_checked(mode):
    layer = Norm(lambda x, weight, bias: call("layernorm", x, weight, bias, 1e-3, None, None, 0.0, 1)[0])
    with pytest.raises(ValueError, match=r"sign must be 0 \(plus\) or 5 \(minus\), got 1"):
        mode(layer)(paddle.to_tensor(X))


class Crowd(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", paddle.zeros([1]))

    def forward(self, x):
        return call("crowd", *[None] * 34, x, self.count, *range(17), 3.0)[-1]


@MODES
def test_many_arguments(mode):
    layer, x = mode(Crowd()), paddle.ones([4, 6])
    x.stop_gradient = False
    y = layer(x)
    y.backward(paddle.ones([4, 6]))
    (count,) = layer.state_dict().values()
    assert (y.unique().item(), x.grad.unique().item(), count.item()) == (3, 3, 1)


class Decoder(paddle.nn.Layer):
    """Reads its cache before, between and after two writes, by the same op each time."""

    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("cache", paddle.ones([1, 3, 1]).astype(dtype))

    def forward(self, x):
        rows = x.astype(self.cache.dtype)
        before = self.cache.astype("float64")
        call("write_cache", self.cache, rows, 1)
        between = self.cache.astype("float64")
        call("write_cache", self.cache, rows)
        return paddle.concat([before, between, self.cache.astype("float64")]).squeeze(2)


STEPS = {2: [[1, 1, 1], [1, 2, 1], [2, 2, 1]], 4: [[2, 2, 1], [2, 4, 1], [4, 4, 1]]}


@MODES
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn"])  # Paddle cannot load a cast to e5m2
def test_a_cache_is_written_in_order(mode, dtype):
    decoder = mode(Decoder(dtype), X[:1, :1, None])
    for value, reads in STEPS.items():
        assert decoder(paddle.full([1, 1, 1], value, "float32")).tolist() == reads


@pytest.mark.parametrize("optimise", [False, True])
def test_a_predictor_keeps_its_cache(optimise):
    decoder = predictor(save(Decoder("float32"), "./decoder", X[:1, :1, None]), optimise=optimise)
    for value, reads in STEPS.items():
        assert predict(decoder, np.full([1, 1, 1], value, np.float32))[0].tolist() == reads


class Delay(Decoder):
    """Returns its last input, so no output depends on the write."""

    def forward(self, x):
        last = (self.cache * 3)[:, :1]
        call("write_cache", self.cache, x)
        return last


def test_a_write_for_the_next_run_is_saved():
    example = X[:1, :1, None]
    loaded, served = reloaded(Delay("float32"), example), predictor("program")
    for value, last in ((2, 1), (4, 2)):
        x = np.full_like(example, value)
        assert loaded(paddle.to_tensor(x)).item() == predict(served, x)[0].item() == 3 * last


def test_a_loop_writes_to_its_own_variable():
    def count(cache, steps):
        def body(step, cache):
            call("write_cache", cache, cache[:, :1] + 1)
            return step + 1, cache

        return paddle.static.nn.while_loop(lambda step, cache: step < steps, body, [steps * 0, cache * 1])[1]

    assert to_static(count)(paddle.zeros([1, 2, 1]), paddle.to_tensor(3)).flatten().tolist() == [3, 0]


def test_a_branch_cannot_write_to_what_is_outside_it():
    def sometimes(cache, rows):
        if rows.sum() > 0:
            call("write_cache", cache, rows)
        return cache * 2

    with pytest.raises(ValueError, match="inside a program's branch or loop it must be made there"):
        to_static(sometimes)(paddle.zeros([1, 2, 1]), paddle.ones([1, 1, 1]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128", "float8_e5m2"])
def test_a_view_is_written_where_it_lies(dtype):
    cache, rows = (
        paddle.ones([5, 2, 6]).astype(dtype),
        np.float32(2) ** np.arange(12, dtype=np.float32).reshape(2, 2, 3),
    )
    assert call("write_cache", cache.transpose([1, 0, 2])[:, 1:, ::2], paddle.to_tensor(rows).astype(dtype), 1) == []
    expected = np.ones([5, 2, 6])
    expected.transpose(1, 0, 2)[:, 2:4, ::2] = rows
    np.testing.assert_array_equal(cache.astype("float32").numpy(), expected)


def test_a_cache_past_2_to_the_31():
    cache = paddle.empty([2, 1 << 28, 9], "int8")  # of which two pages are touched
    call("write_cache", cache[..., ::2], paddle.full([2, 1, 5], 7, "int8"), (1 << 28) - 1)
    assert [cache[sample, -1].tolist()[::2] for sample in range(2)] == [[7] * 5] * 2


def test_autograd_sees_a_write():
    cache, weight = paddle.zeros([1, 2, 3]), paddle.create_parameter([1, 1, 3], "float32")
    loss = (cache * weight).sum()
    call("write_cache", cache[:, :, ::2], paddle.ones([1, 1, 2]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="write_cache has no gradient and writes in place"):
        call("write_cache", cache, weight)


@pytest.mark.parametrize(("dtype", "bits"), [(paddle.float8_e4m3fn, 0x7E), (paddle.float8_e5m2, 0x5F)], ids=str)
def test_float8_results(dtype, bits):
    def function(x):
        return call("as_float8", x, dtype)[0]

    for each in (function, to_static(function)):
        y = each(paddle.to_tensor([bits], "uint8"))
        assert (y.dtype, y.astype("float32").item()) == (dtype, 448)
