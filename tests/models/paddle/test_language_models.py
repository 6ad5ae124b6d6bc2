"""optimize on the spellings of PaddleNLP's Llama, and on the forward that it gives Paddle's own encoder layer."""

import contextlib
import gc
import sys

import paddle
import pytest
from paddle import nn
from paddle.jit.sot import psdb

import lightop.paddle as ops
from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor, twins

SHAPE = (3, 5, 16)
pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    blocks.fuse_at_any_size(ops, monkeypatch)
    yield
    gc.collect()


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([16], default_initializer=nn.initializer.Constant(1.0))
        self.eps, self.uses_plugin = 1e-6, False

    def forward(self, x):
        if self.uses_plugin:
            try:
                import operator

                return operator.neg(x)
            except ImportError:
                raise NotImplementedError from None
        if paddle.in_dynamic_mode():
            with paddle.amp.auto_cast(False):
                x = x.astype("float32")
                x = paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * x
        else:
            x = x.astype("float32")
            x = paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * x
        if self.weight.dtype in [paddle.float16, paddle.bfloat16]:
            x = paddle.cast(x, self.weight.dtype)
        return x * self.weight


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = Norm(), Norm()
        self.mix, self.gate, self.up = (nn.Linear(16, 16, bias_attr=False) for _ in range(3))

    def forward(self, x):
        x = x + self.mix(self.norm1(x))
        y = self.norm2(x)
        return x + nn.functional.swiglu(self.gate(y), self.up(y))


@pytest.mark.parametrize("traced", [False, True])
def test_llamas_block(traced):
    (stock, model), x = twins(ops, paddle, Block), random_tensor(paddle, SHAPE)
    with counted_ops(ops) as counts:
        blocks.assert_trains_alike(paddle, stock, model, traced, x * 0.5, x, steps=3)
    assert counts == dict.fromkeys(("rmsnorm", "rn_add_dropout", "swiglu"), 1 if traced else 3)


def test_the_bytecode_translator_takes_llamas_block_whole():
    (stock, model), x = twins(ops, paddle, Block), random_tensor(paddle, SHAPE)
    assert_close(paddle.jit.to_static(psdb.check_no_breakgraph(lambda x: model(x)), full_graph=False)(x), stock(x))


def test_a_branch_with_an_import_runs_once_it_is_taken():
    (stock, model), x = twins(ops, paddle, Block), random_tensor(paddle, SHAPE)
    stock.norm2.uses_plugin = model.norm2.uses_plugin = True
    assert_close(model(x), stock(x))


def test_code_that_switches_autocast_off_still_runs_without_it(monkeypatch):
    class Precise(Block):
        def forward(self, x):
            with paddle.amp.auto_cast(False):
                y = self.mix(x)
            return y, self.up(x), self.norm1(x + y)

    (stock, model), x = twins(ops, paddle, Precise), random_tensor(paddle, SHAPE)
    events = []

    @contextlib.contextmanager
    def amp_guard(enable, *_, **__):  # the real one does nothing on the CPU
        events.append(enable)
        yield
        events.append("left")

    monkeypatch.setattr(sys.modules["paddle.amp.auto_cast"], "amp_guard", amp_guard)
    for name in ("mix", "up"):
        getattr(model, name).register_forward_pre_hook(lambda *_, name=name: events.append(name))
    with counted_ops(ops) as counts:
        y = model(x)[2]
    assert (events, counts) == ([False, "mix", "left", "up"], {"rn_add_dropout": 1})
    assert_close(y, stock(x)[2])


@pytest.mark.parametrize("full_graph", [False, True])
def test_an_addend_that_turns_out_to_broadcast(full_graph):
    class Sum(Block):
        def forward(self, x, other):
            return self.norm1(x + other)

    stock, model = twins(ops, paddle, Sum)
    specs = [paddle.static.InputSpec([None, None, 16])] * 2 if full_graph else None
    program = paddle.jit.to_static(model, specs, full_graph=full_graph)
    for shapes in [(SHAPE, SHAPE), (SHAPE, (1, 5, 16)), ((3, 1, 16), SHAPE)]:
        results = []
        for layer in (program, stock):
            inputs = [random_tensor(paddle, shape, seed) for seed, shape in enumerate(shapes)]
            inputs[0].stop_gradient = inputs[1].stop_gradient = False
            y = layer(*inputs)
            y.sin().sum().backward()
            results.append([y, *(x.grad for x in inputs)])
        for got, want in zip(*results, strict=True):
            assert_close(got, want)


@paddle.jit.marker.unified(for_sot=False)
def forward_with_weights(self, src, src_mask=None, cache=None, output_attentions=False):
    self.self_attn.need_weights = output_attentions
    attended = self.self_attn(src, src, src, src_mask, cache)
    y, *extras = attended if isinstance(attended, tuple) else (attended,)
    src = self.norm1(src + self.dropout1(y))
    src = self.norm2(src + self.dropout2(self.linear2(self.activation(self.linear1(src)))))
    return (src, *extras) if extras else src


@pytest.mark.parametrize("traced", [False, True])
def test_an_encoder_layer_whose_forward_a_library_has_replaced(traced, monkeypatch):
    monkeypatch.setattr(nn.TransformerEncoderLayer, "forward", forward_with_weights)
    stock, model = twins(ops, paddle, lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu"))
    x = random_tensor(paddle, SHAPE)
    assert_close(*(layer(x, output_attentions=True)[1] for layer in (model, stock)))
    with counted_ops(ops) as counts:
        blocks.assert_trains_alike(paddle, stock, model, traced, x * 0.5, x, steps=3)
    assert set(counts) == {"attention_bshd", "ln_add_dropout", "bias_gelu", "ln_add_dropout_bias"}
