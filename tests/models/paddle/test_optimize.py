"""optimize on Paddle's transformer layers and ResNets, in every mode, and under DataParallel."""

import copy
import functools
import gc
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.jit.sot import psdb
from paddle.vision.models.resnet import BasicBlock, BottleneckBlock

import lightop.paddle as ops
from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor, twins
from tests.models.pickles import through_pickle

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")
SOURCE, TARGET = (3, 7, 16), (3, 5, 16)


@pytest.fixture
def any_size(monkeypatch):
    blocks.fuse_at_any_size(ops, monkeypatch)
    yield
    gc.collect()


def transformers(pre_norm=False, activation="gelu", dropout=0.0):
    return twins(ops, paddle, lambda: nn.Transformer(16, 2, 1, 1, 32, dropout, activation, normalize_before=pre_norm))


def residual_blocks():
    shortcut = nn.Sequential(nn.Conv2D(4, 8, 1), nn.BatchNorm2D(8))
    return nn.Sequential(BasicBlock(4, 4), BottleneckBlock(4, 2, downsample=shortcut))


def masks(dtype):
    visible = np.random.default_rng(0).random((3, 1, 1, 7)) < 0.7
    visible[0] = False  # the stock layer then attends to every key
    padding = np.where(visible, 0, -1e4).astype(dtype) if dtype == "float32" else visible.astype(dtype)
    if dtype == "float32":
        padding[0] = np.linspace(-1, 1, 7)
    return paddle.to_tensor(padding), nn.Transformer.generate_square_subsequent_mask(None, 5), paddle.to_tensor(padding)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("pre_norm", "activation", "mask"), [(False, "gelu", "bool"), (True, "relu", "float32")])
def test_transformers_train_as_the_stock_ones(traced, pre_norm, activation, mask):
    stock, model = transformers(pre_norm, activation)
    source, target = random_tensor(paddle, SOURCE), random_tensor(paddle, TARGET)
    with counted_ops(ops) as counts:
        model(source, target)
    assert (counts["attention_bshd"], counts["ln_add_dropout"] + counts["ln_add_dropout_bias"]) == (
        3,
        2 if pre_norm else 5,  # a branch hides whether the norm before the cross-attention is used with its sum
    )
    assert counts["bias_gelu"] == (2 if activation == "gelu" else 0)
    blocks.assert_trains_alike(paddle, stock, model, traced, target * 0.5, source, target, *masks(mask))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("pre_norm", [False, True])
def test_caches(pre_norm):
    def decode(model):
        model.eval()
        source, target = random_tensor(paddle, SOURCE), random_tensor(paddle, TARGET)
        memory, (encoded,) = model.encoder(source, None, model.encoder.gen_cache(source))
        cache, results = model.decoder.gen_cache(memory), [*encoded]
        for position in range(3):
            y, cache = model.decoder(target[:, position : position + 1], memory, None, masks("int64")[2], cache)
            results += [y, *cache[0][0], *cache[0][1]]
        return results

    for want, got in zip(*map(decode, transformers(pre_norm, dropout=0.1)), strict=True):
        assert_close(got, want)


@pytest.mark.usefixtures("any_size")
def test_attention_that_returns_weights_or_broadcasts_the_batch():
    query, memory = random_tensor(paddle, TARGET), random_tensor(paddle, (1, 7, 16))
    stock, model = twins(ops, paddle, lambda: nn.MultiHeadAttention(16, 2))
    assert_close(model(query, memory, memory), stock(query, memory, memory))
    stock.need_weights = model.need_weights = True
    assert_close(model(query)[1], stock(query)[1])
    for layer in (stock, model):
        layer.need_weights = False
        layer.k_proj.register_forward_post_hook(lambda *_, layer=layer: setattr(layer, "need_weights", True))
    for got, want in zip(model(query), stock(query), strict=True):
        assert_close(got, want)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("kind", ["attention", "decoder layer"])
def test_a_program_that_does_not_know_the_batch_broadcasts_it(kind):
    class Caller(nn.Layer):
        def __init__(self):
            super().__init__()
            is_layer = kind == "decoder layer"
            self.part = nn.TransformerDecoderLayer(16, 2, 32, 0.0) if is_layer else nn.MultiHeadAttention(16, 2)
            self.third = None if is_layer else "memory"

        def forward(self, query, memory, mask):
            return self.part(query, memory, None if self.third is None else memory, mask)

    stock, model = twins(ops, paddle, Caller)
    specs = [paddle.static.InputSpec(shape) for shape in ([None, None, 16], [None, None, 16], [None, 1, 1, None])]
    program = paddle.jit.to_static(copy.deepcopy(model), specs, full_graph=True)
    names = [op.name() for op in program.forward.concrete_program.main_program.global_block().ops]
    assert "custom_op.lightop_attention_bshd" in names
    assert ("custom_op.lightop_layernorm" in names) == (kind == "decoder layer")
    for batches in [(1, 3, 1), (3, 1, 3), (1, 1, 3), (3, 3, 3)]:
        shapes = [(batch, *rest) for batch, rest in zip(batches, [(5, 16), (7, 16), (1, 1, 7)], strict=True)]
        results = []
        for layer in (stock, model, program):
            inputs = [random_tensor(paddle, shape, seed) for seed, shape in enumerate(shapes)]
            inputs[0].stop_gradient = inputs[1].stop_gradient = False
            y = layer(*inputs)
            (y * random_tensor(paddle, tuple(y.shape), 5)).sum().backward()
            results.append([y, inputs[0].grad, inputs[1].grad])
        for want, *others in zip(*results, strict=True):
            for got in others:
                assert_close(got, want)


@pytest.mark.usefixtures("any_size")
def test_every_dropout_of_a_layer_keeps_its_rate():
    """At a rate of 1 the result is certain."""
    x = random_tensor(paddle, SOURCE)
    for pre_norm in (False, True):
        for name in ("dropout", "dropout1", "dropout2", "dropout3", "self_attn", "cross_attn"):
            pair = [model.decoder.layers[0] for model in transformers(pre_norm)]
            for layer in pair:
                setattr(getattr(layer, name), "dropout" if name.endswith("attn") else "p", 1.0)
            assert_close(*(layer(x, x) for layer in pair))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("traced", [False, True])
def test_residual_blocks_train_as_the_stock_ones(traced):
    stock, model = twins(ops, paddle, residual_blocks)
    target, x = random_tensor(paddle, (4, 8, 6, 6), 2), random_tensor(paddle, (4, 4, 6, 6))
    with counted_ops(ops) as counts:
        blocks.assert_trains_alike(paddle, stock, model, traced, target, x)
    assert counts == {"bn_act": 3 if traced else 150, "bn_add_relu": 1 if traced else 50}


@pytest.mark.usefixtures("any_size")
def test_a_whole_resnet_and_its_pickle():
    stock, model = twins(ops, paddle, paddle.vision.resnet18)
    stock.eval(), model.eval()
    x = random_tensor(paddle, (1, 3, 32, 32))
    with counted_ops(ops) as counts:
        assert_close(model(x), stock(x))
    assert counts == {"bn_act": 9, "bn_add_relu": 8}
    copied = through_pickle(model)
    assert ops.explain(copied) == ops.explain(model)
    assert_close(copied(x), stock(x))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", ["transformer", "residual"])
def test_the_bytecode_translator_saved_programs_and_the_predictor(name, tmp_path):
    stock, model = transformers(dropout=0.1) if name == "transformer" else twins(ops, paddle, residual_blocks)
    shapes = [SOURCE, TARGET] if name == "transformer" else [(4, 4, 6, 6)]
    inputs, path = [random_tensor(paddle, shape) for shape in shapes], str(tmp_path / "model")
    stock.eval(), model.eval()
    want = stock(*inputs)

    paddle.jit.save(model, path, [paddle.static.InputSpec([None, *shape[1:]]) for shape in shapes])
    assert ("lightop_" in Path(f"{path}.json").read_text()) == (name == "transformer")
    assert_close(paddle.jit.load(path)(*inputs), want)
    predictor = paddle.inference.create_predictor(paddle.inference.Config(f"{path}.json", f"{path}.pdiparams"))
    assert_close(predictor.run(inputs)[0], want)
    assert_close(paddle.jit.to_static(model, full_graph=False)(*inputs), want)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", ["residual", "encoder", "sequence"])
def test_the_bytecode_translator_trains_a_block_as_one_program(name):
    make, shape, _ = blocks.user_models(paddle)[name]
    (stock, model), x = twins(ops, paddle, make), random_tensor(paddle, shape)
    translated = paddle.jit.to_static(psdb.check_no_breakgraph(lambda x: model(x)), full_graph=False)
    (stock(x) * x).mean().backward(), (translated(x) * x).mean().backward()
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(*((got, want) if want.stop_gradient else (got.grad, want.grad)))
    stock.eval(), model.eval()
    assert_close(translated(x), stock(x))


class Branching(nn.Layer):
    def forward(self, x):
        if x.mean() > 100:
            x = x * 2
        return x


def test_to_static_still_converts_the_control_flow_inside_a_sequential():
    stock, model = twins(ops, paddle, lambda: nn.Sequential(nn.Linear(16, 16), nn.GELU(), Branching()))
    static, x = paddle.jit.to_static(model, full_graph=True), random_tensor(paddle, SOURCE)
    for scale in (1, 1e4):
        np.testing.assert_allclose(static(x * scale).numpy(), stock(x * scale).numpy(), rtol=1e-5, atol=1e-6 * scale)


@pytest.mark.usefixtures("any_size")
def test_a_layer_that_is_saved_by_itself_takes_any_batch_and_length(tmp_path):
    stock, model = twins(ops, paddle, lambda: nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"))
    paddle.jit.save(model, str(tmp_path / "layer"), [paddle.static.InputSpec([None, None, 16])])
    loaded = paddle.jit.load(str(tmp_path / "layer"))
    stock.eval(), loaded.eval()
    for x in (random_tensor(paddle, SOURCE), random_tensor(paddle, (1, 9, 16))):
        assert_close(loaded(x), stock(x))


def test_only_large_tensors_are_fused_on_the_cpu():
    layer = ops.optimize(nn.TransformerEncoderLayer(64, 4, 64))
    for shape, wanted in [
        ((2, 5, 64), set()),
        ((8, 128, 64), {"attention_bshd", "ln_add_dropout", "ln_add_dropout_bias"}),
    ]:
        with counted_ops(ops) as counts:
            layer(random_tensor(paddle, shape))
        assert set(counts) == wanted


@pytest.mark.parametrize("shape", [(1, 1, 16), (32, 1, 64), (5, 7, 64)])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_layers_too_small_to_fuse_match_the_stock_ones(shape, pre_norm):
    def make():
        return nn.TransformerDecoderLayer(shape[-1], 4, 32, 0.3, "gelu", normalize_before=pre_norm)

    def results(layer):
        x = random_tensor(paddle, shape)
        memory, mask = random_tensor(paddle, (shape[0], 9, shape[-1])), random_tensor(paddle, (shape[0], 1, 1, 9))
        x.stop_gradient = False
        paddle.seed(1)  # Paddle's own dropout runs, so the masks are the stock ones
        trained = layer(x, memory, None, mask)
        (gradient,) = paddle.grad((trained * x).sum(), x)
        layer.eval()
        with paddle.no_grad():
            return trained, gradient, layer(x, memory, None, mask)

    stock, model = twins(ops, paddle, make)
    with counted_ops(ops) as counts:
        for got, want in zip(results(model), results(stock), strict=True):
            assert_close(got, want)
    assert not counts


def test_small_attention_keeps_the_double_backward_of_its_values():
    def second_gradient(layer):
        x, value = (random_tensor(paddle, (5, 7, 64), seed) for seed in (1, 2))
        value.stop_gradient = False
        (gradient,) = paddle.grad(layer(x, x, value).square().sum(), value, create_graph=True)
        return paddle.grad(gradient.square().sum(), value)[0]

    stock, model = twins(ops, paddle, lambda: nn.MultiHeadAttention(64, 4))
    assert_close(second_gradient(model), second_gradient(stock))


class Added(nn.Layer):
    def forward(self, q, k, v, mask):
        return nn.functional.softmax(paddle.matmul(q, k, transpose_y=True) + mask) @ v


class Filled(nn.Layer):
    def forward(self, q, k, v, mask):
        is_hidden = mask < 0
        return nn.functional.softmax(paddle.matmul(q, k, transpose_y=True).masked_fill(is_hidden, -np.inf)) @ v


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("make", [Added, Filled, functools.partial(nn.MultiHeadAttention, 16, 2)])
def test_a_query_that_sees_no_key_weighs_them_equally(make, traced, monkeypatch):
    """As Paddle's softmax does on the CPU, where the keys are a multiple of 8."""
    blocks.fuse_attention_at_any_size(monkeypatch)
    stock, model = twins(ops, paddle, make)
    mask = np.zeros((2, 16, 16), np.float32)
    mask[0, :3] = mask[1, :, :5] = -np.inf
    x, mask = random_tensor(paddle, (2, 16, 16)), paddle.to_tensor(mask)
    with counted_ops(ops) as counts:
        y = blocks.runner(paddle, model, traced)(x, x, x, mask)
    assert any("attention" in name for name in counts)
    assert_close(y, stock(x, x, x, mask))


def test_a_hook_on_a_dropout_runs_in_evaluation():
    stock, model = twins(ops, paddle, lambda: nn.TransformerEncoderLayer(16, 2, 32))
    for layer in (stock, model):
        layer.eval()
        for dropout in (layer.dropout, layer.dropout1):
            dropout.register_forward_post_hook(lambda _, __, y: 2 * y)
    assert_close(*(layer(random_tensor(paddle, SOURCE)) for layer in (model, stock)))


@pytest.mark.usefixtures("any_size")
@pytest.mark.filterwarnings("ignore:lightop.optimize found nothing")
def test_other_dropouts_are_left():
    layer = nn.TransformerEncoderLayer(16, 2, 32)
    layer.dropout1 = nn.Dropout(0.1, mode="downscale_in_infer")
    fused, x = ops.optimize(copy.deepcopy(layer)), random_tensor(paddle, SOURCE)
    fused.eval(), layer.eval()
    assert_close(fused(x), layer(x))


@pytest.mark.usefixtures("any_size")
@pytest.mark.filterwarnings("ignore:lightop.optimize found nothing")
def test_a_patch_of_the_attention_takes_effect(monkeypatch):
    stock, x = nn.MultiHeadAttention(16, 2), random_tensor(paddle, SOURCE)
    fused, compute_kv = ops.optimize(copy.deepcopy(stock)), nn.MultiHeadAttention.compute_kv
    assert type(fused) is not type(stock)
    swapped = functools.wraps(compute_kv)(lambda *arguments: compute_kv(*arguments)[::-1])
    monkeypatch.setattr(nn.MultiHeadAttention, "compute_kv", swapped)
    assert_close(fused(x), stock(x))
    assert "compute_kv has been replaced" in str(ops.explain(ops.optimize(stock)))


def test_the_attentions_probe_leaves_the_generator_and_the_names_of_parameters():
    def next_layer(before):
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            before()
            weight = nn.Linear(2, 2).weight
        return weight.name, weight.tolist()

    assert next_layer(ops._rules.transformer._probe) == next_layer(lambda: None)


def test_data_parallel_on_two_ranks():
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0)), second.bind(("127.0.0.1", 0))
        endpoints = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    shared = {
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("two_ranks.py")],
            env=os.environ | shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, endpoint in enumerate(endpoints)
    ]
    try:
        for rank in ranks:
            output = rank.communicate(timeout=120)[0]
            assert rank.returncode == 0, output[-4000:]
            assert "all checks passed" in output
    finally:
        for rank in ranks:
            rank.kill()
