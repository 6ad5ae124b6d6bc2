"""Blocks as users write them, for Paddle and OneFlow, and ways to run and train them."""

import collections
import contextlib
import gc
import types

import numpy as np
import pytest

from lightop._ops.attention import payoff as attention_payoff


def is_paddle(library):
    return library.__name__ == "paddle"


def tensor(library, array):
    return library.to_tensor(array) if is_paddle(library) else library.tensor(array)


def layers_of(library):
    """Its `nn`, under OneFlow's names."""
    nn = types.SimpleNamespace(**vars(library.nn))
    if is_paddle(library):
        nn.Module, nn.Conv2d, nn.BatchNorm2d, nn.SiLU = nn.Layer, nn.Conv2D, nn.BatchNorm2D, nn.Silu
    return nn


class Anything:
    """Stands for a framework while tests are collected."""

    def __getattr__(self, name):
        return self


def user_models(library):
    """Each name's (constructor, input shape, the lightop ops of one call without dropout)."""
    nn = layers_of(library)

    class Residual(nn.Module):
        def forward(self, x):
            out = self.relu(self.bn1(self.conv1(x)))
            out = self.bn2(self.conv2(out))
            out += x if self.shortcut is None else self.shortcut(x)
            return self.relu(out)

    class Encoder(nn.Module):
        def forward(self, x):
            x = x + self.dropout(self.mix(x))
            x = self.norm1(x)
            return self.norm2(x + self.dropout(self.feed_forward(x)))

        def feed_forward(self, x):
            return self.down(self.gelu(self.up(x)))

    def residual():
        convolutions = {name: nn.Conv2d(4, 4, 3, padding=1) for name in ("conv1", "conv2")}
        return block(
            Residual, **convolutions, shortcut=None, bn1=nn.BatchNorm2d(4), bn2=nn.BatchNorm2d(4), relu=nn.ReLU()
        )

    def encoder(p=0.0):
        linears = {"mix": nn.Linear(8, 8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
        norms = {"norm1": nn.LayerNorm(8), "norm2": nn.LayerNorm(8, 1e-3)}
        return block(Encoder, **linears, **norms, dropout=nn.Dropout(p), gelu=nn.functional.gelu)

    def sequence():
        return nn.Sequential(
            *(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=0.3), nn.LeakyReLU(0.2)),
            *(nn.GroupNorm(2, 4), nn.SiLU(), nn.CELU(0.5), nn.GroupNorm(2, 4), nn.GroupNorm(1, 4)),
            *(nn.BatchNorm2d(4), nn.Hardswish(), nn.Linear(6, 6), nn.GELU("tanh")),
        )

    return {
        "residual": (residual, (4, 4, 6, 6), {"bn_act": 1, "bn_add_relu": 1}),
        "encoder": (encoder, (4, 6, 8), {"ln_add_dropout_bias": 2, "bias_gelu": 1}),
        "sequence": (sequence, (4, 4, 6, 6), {"bn_act": 2, "gn_silu": 1, "celu_gn": 1, "groupnorm": 1, "bias_gelu": 1}),
    }


def block(cls, **parts):
    made = cls()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def twins(api, library, make):
    """A stock model whose parameters are all random, and an optimised one with the same state."""
    stock, model, rng = make(), make(), np.random.default_rng(0)
    for name, parameter in stock.named_parameters():
        if not name.endswith(("_mean", "_variance")):
            scale = 0.1 if parameter.ndim == 1 else 0.0
            values = tensor(
                library, np.float32(parameter.detach().numpy() + scale * rng.standard_normal(tuple(parameter.shape)))
            )
            parameter.set_value(values) if is_paddle(library) else parameter.data.copy_(values)
    model.load_state_dict(stock.state_dict())
    return stock, api.optimize(model)


def random_tensor(library, shape, seed=1):
    return tensor(library, np.random.default_rng(seed).standard_normal(shape, np.float32))


def fuse_at_any_size(api, patch):
    if api.__name__.endswith("paddle"):
        payoff = api._rules.payoff
        for name in ("_EAGER", "_RECORDED"):  # 16-bit tensors pay at any size
            patch.setattr(payoff, name, {op: dict.fromkeys(by, by[2]) for op, by in getattr(payoff, name).items()})
    else:
        patch.setattr(api._kit, "_SMALLEST", {})


def attention_break_evens(**others):
    """The teller's answers, where attention pays at any size but for `others`, which are by its names for them."""
    sizes = dict.fromkeys(attention_payoff._NAMES, 0) | {"stock_causal_attention": 8192} | others
    assert len(sizes) == len(attention_payoff._NAMES)
    return tuple(sizes.values())


def fuse_attention_at_any_size(patch, **others):
    patch.setattr(attention_payoff, "_ask_teller", lambda *question: attention_break_evens(**others))


@contextlib.contextmanager
def counted_ops(api):
    """Counts the lightop ops that are called, or added to a graph."""
    counts = collections.Counter()

    uncounted = api._backend.call

    def call(op, *arguments):
        counts[op.removesuffix("_eval")] += 1
        return uncounted(op, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api._backend, "call", call)
        yield counts


def runner(library, model, traced):
    if not traced:
        return model
    if is_paddle(library):

        def traceable(inputs):
            return model(*inputs)

        program = library.jit.to_static(traceable, full_graph=True)
        return lambda *inputs: program(list(inputs))

    class Inference(library.nn.Graph):
        def build(self, *inputs):
            return self.model(*inputs)

    return block(Inference, model=model)


def training_step(library, model, traced, rate=0.02, optimiser=None):
    """A function of (target, *inputs) that takes a step of SGD and returns the loss."""
    paddle = is_paddle(library)
    if optimiser is None:
        parameters = model.parameters()
        optimiser = library.optimizer.SGD(rate, parameters) if paddle else library.optim.SGD(parameters, rate)
    if traced and not paddle:

        class Training(library.nn.Graph):
            def build(self, target, *inputs):
                loss = ((self.model(*inputs) - target) ** 2).mean()
                loss.backward()
                return loss

        graph = block(Training, model=model)
        graph.add_optimizer(optimiser)
        return graph
    forward = runner(library, model, traced)

    def step(target, *inputs):
        loss = ((forward(*inputs) - target) ** 2).mean()
        loss.backward()
        optimiser.step()
        optimiser.clear_grad() if paddle else optimiser.zero_grad()
        return loss

    return step


def assert_close(got, want):
    np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-4, equal_nan=False)


def assert_trains_alike(library, stock, model, traced, target, *inputs, steps=50, rate=0.02):
    """The loss curves, and then the parameters and running statistics."""
    curves = []
    for each in (stock, model):
        step = training_step(library, each, traced, rate)
        curves.append([step(target, *inputs).numpy().item() for _ in range(steps)])
        del step
        gc.collect()  # see docs/paddle.md on to_static
    assert curves[0][-1] < curves[0][0]
    np.testing.assert_allclose(curves[1], curves[0], rtol=1e-4)
    assert list(model.state_dict()) == list(stock.state_dict())
    for got, want in zip(model.state_dict().values(), stock.state_dict().values(), strict=True):
        assert_close(got, want)


def op_types(graph):
    return collections.Counter(op.user_conf.op_type_name for op in graph._compiled_graph_proto.net.op)


def check_transposes_cancel_in_training(api, flow, place, x):
    class Transposing(flow.nn.Module):
        def forward(self, x):
            middle = self.first(x).permute(1, 2, 0)
            y = self.second(middle.permute(2, 0, 1).tanh()).permute(1, 0, 2).permute(1, 0, 2)
            return y + middle.mean() + self.second.weight.permute(1, 0).permute(1, 0)

    def outcome(prepare):
        flow.manual_seed(0)
        model = place(block(Transposing, first=flow.nn.Linear(4, 4), second=flow.nn.Linear(4, 4)))
        graph = prepare(training_step(flow, model, True, 0.1))
        return [graph(x * 0.5, x).numpy().item() for _ in range(5)], op_types(graph)["transpose"]

    (want, before), (got, after) = outcome(lambda graph: graph), outcome(api.cancel_transposes)
    np.testing.assert_allclose(got, want, rtol=1e-6)
    assert want[-1] < want[0]
    assert after <= before - 5, (before, after)
