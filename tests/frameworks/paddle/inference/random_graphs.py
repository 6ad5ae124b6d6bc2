"""Seeded random graphs for Paddle Inference, in which fused ops, carried ops and Paddle's own meet in every order.

Usage: python -m tests.frameworks.paddle.inference.random_graphs FIRST_SEED COUNT
"""

import contextlib
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from paddle.nn import functional as F

import lightop.paddle
from tests.frameworks.paddle.inference import predictors as inference

SIDE = 8  # the extent of every axis but the first, so that any two images broadcast


def op(name, legacy_name, x, y=None):
    """Paddle 3.3 can no longer put these functions of its own into a .pdmodel file."""
    if paddle.framework.in_dynamic_or_pir_mode():
        return (getattr(F, name, None) or getattr(paddle, name))(*([x] if y is None else [x, y]))
    helper = LayerHelper(legacy_name)
    result = helper.create_variable_for_type_inference(x.dtype)
    helper.append_op(type=legacy_name, inputs={"X": x} if y is None else {"X": x, "Y": y}, outputs={"Out": result})
    return result


def tanh(x):
    return op("tanh", "tanh", x)


def gate(x):
    return F.hardsigmoid(x, slope=0.2)


def write_zeros(net, a, b):
    written = net.write(a, np.s_[:, :2], 0.0)
    return written + (written if b is a else b)


def write_rows(net, a, b):
    return net.dense(net.write(a, np.s_[:, :, 1:4], b[:, :, 2:5] * 0.5))


def read_then_write(net, a, b):
    return net.dense(a) + net.write(a, np.s_[:, 3], 1.0)


def detection_head(net, a, b):
    large, small = net.dense(a).reshape([-1, SIDE, 64]), net.strided(b).reshape([-1, SIDE, 16])
    return paddle.concat([large, small], -1)[:, :, 10:74].reshape([-1, SIDE, SIDE, SIDE]) * 1.5


def attention(net, a, b):
    scores = op("matmul", "matmul_v2", tanh(a).transpose([0, 2, 1, 3]), tanh(b)) * 0.5 + gate(b[:, :1])
    return op("matmul", "matmul_v2", op("softmax", "softmax", scores), a).transpose([0, 2, 1, 3]) * 1.5


def as_tokens(net, a, b):
    tokens = net.linear(F.hardswish(net.depthwise(a).flatten(2).transpose([0, 2, 1])))
    return net.pointwise(tokens.transpose([0, 2, 1]).reshape([-1, SIDE, SIDE, SIDE]))


def regrouped(net, a, b):
    """It looks like a change to tokens and back, but the channels change too."""
    tokens = tanh(a.reshape([0, 4, -1]).transpose([0, 2, 1]))
    return tokens.transpose([0, 2, 1]).reshape([-1, SIDE, SIDE, SIDE]) * 1.5


def halves(net, a, b):
    return paddle.concat([paddle.split(a, 2, net.channels)[1], paddle.split(b, 2, net.channels)[0]], net.channels)


def volume(net, a, b):
    return net.volume(paddle.stack([a, b], 1)).squeeze(1) * 1.5


# Each makes an image from two. None gives a view, through which dygraph would write and a program would not.
STEPS = {
    "conv": lambda net, a, b: net.dense(a),
    "residual": lambda net, a, b: F.relu(net.dense(a) + b),
    "conv and norm": lambda net, a, b: F.hardswish(net.batch_norm(net.depthwise(a))),
    "tiling transposed conv": lambda net, a, b: net.tiling(F.avg_pool2d(a, 2, **net.layout)),
    "transposed conv": lambda net, a, b: net.overlapping(net.strided(a)),
    "computed weight": lambda net, a, b: F.conv2d(a, net.dense.weight * gate(b.mean()), padding=1, **net.layout),
    "batch norm": lambda net, a, b: net.batch_norm(a),
    "group norm": lambda net, a, b: net.group_norm(a),
    "leaky relu": lambda net, a, b: F.leaky_relu(a, 0.2),
    "prelu": lambda net, a, b: F.prelu(a, net.vector, **net.layout),
    "sine": lambda net, a, b: op("sin", "sin", a),
    "tanh": lambda net, a, b: tanh(a),
    "softmax": lambda net, a, b: op("softmax", "softmax", a) * 8,
    "add": lambda net, a, b: a + b,
    "divide": lambda net, a, b: (a - b) / (1 + b * b),
    "gate": lambda net, a, b: a * gate(b),
    "broadcast a constant": lambda net, a, b: net.vector.reshape([-1, 1, 1]) - a,
    "scale and shift": lambda net, a, b: F.relu(a * net.vector.reshape([-1, 1, 1]) * 0.7 + 0.5),
    "broadcast a mean": lambda net, a, b: a * gate(b.mean(net.channels, keepdim=True)),
    "broadcast a slice": lambda net, a, b: b[:1, :, :1] + a,
    "squeeze-and-excite": lambda net, a, b: a * gate(net.pointwise(F.adaptive_avg_pool2d(b, 1, **net.layout))),
    "gate with a shortcut": lambda net, a, b: a + a * gate(net.pointwise(F.adaptive_avg_pool2d(b, 1, **net.layout))),
    "scale after an activation": lambda net, a, b: net.pointwise(F.hardswish(net.depthwise(a)) * 0.8 + 0.3),
    "max pool": lambda net, a, b: F.max_pool2d(a, 3, 1, 1, **net.layout),
    "nearest": lambda net, a, b: F.interpolate(F.max_pool2d(a, 2, **net.layout), scale_factor=2, **net.layout),
    "bilinear": lambda net, a, b: F.interpolate(net.strided(a), [SIDE, SIDE], mode="bilinear", **net.layout),
    "pad and conv": lambda net, a, b: net.dense(F.pad(net.strided(a), [1, 3, 4, 0], **net.layout)),
    "reflect": lambda net, a, b: F.pad(net.strided(a), [3, 1, 2, 2], mode="reflect", **net.layout),
    "halves": halves,
    "shuffle": lambda net, a, b: F.channel_shuffle(a, 2, **net.layout),
    "rows": lambda net, a, b: paddle.concat([a[:, :, 3:], b[:, :, :3]], 2),
    "write a result": lambda net, a, b: net.write(net.depthwise(a), np.s_[:, :, :, ::2], 0.5),
}
# These change an earlier image.
WRITES = {"write zeros": write_zeros, "write rows": write_rows, "read then write": read_then_write}
# These need the height and the width to be known.
STEPS_OF_KNOWN_SIZE = {
    "to NHWC": lambda net, a, b: a.transpose([0, 2, 3, 1]) + b,
    "to NCHW": lambda net, a, b: net.dense(a.transpose([0, 3, 1, 2])),
    "broadcast a row": lambda net, a, b: a + net.vector,
    "detection head": detection_head,
    "layer norm": lambda net, a, b: net.layer_norm(a.reshape([-1, SIDE, 64])).reshape([-1, SIDE, SIDE, SIDE]) + b,
    "linear": lambda net, a, b: F.relu6(net.linear(a)),
    "matmul": lambda net, a, b: op("matmul", "matmul_v2", tanh(a), b) * 0.4,
    "linear and residual": lambda net, a, b: F.dropout(net.linear(a), training=False) + b,
    "attention": attention,
    "conv3d": volume,
    "tokens": as_tokens,
    "regrouped": regrouped,
}
# What `optimize` leaves in a model. Only a .json file can hold them.
OWN_STEPS = {
    "lightop's softmax": lambda net, a, b: lightop.paddle.softmax(a) * 8,
    "lightop's swiglu": lambda net, a, b: lightop.paddle.swiglu(a, tanh(b)),
}


def repeat(body, start, times):
    """In a program, a `while` op."""
    if not paddle.framework.in_pir_mode():
        start = paddle.assign(start)  # elsewhere while_loop overwrites it
    done = paddle.zeros([], times.dtype)
    return paddle.static.nn.while_loop(lambda i, z: i < times, lambda i, z: (i + 1, body(z)), [done, start])[1]


def loop(net, a, b, first, second):
    return repeat(lambda z: tanh(first(net, z, b)) + second(net, b, z) * 0.5, a, paddle.shape(b)[0])


def loop_to_a_result(net, a, b, first, second):
    return repeat(lambda z: second(net, tanh(first(net, z, b)), b), a, paddle.shape(b)[0])


def loop_in_place(net, a, b, first, second):
    before = second(net, a, b)
    after = repeat(lambda z: net.write(z, np.s_[:, 2:5], tanh(first(net, z, z))[:, :3]), a, paddle.shape(b)[0])
    return before + net.rename(a, after)


def branch(net, a, b, first, second):
    with mock.patch("paddle.logical_not", lambda x: op("logical_not", "logical_not", x)):
        return paddle.static.nn.cond(paddle.shape(a)[0] > 1, lambda: first(net, a, b), lambda: second(net, b, a))


class Graph(nn.Layer):
    def __init__(self, seed, has_own_ops):
        super().__init__()
        draw = random.Random(seed)
        paddle.seed(seed)
        data_format = draw.choice(["NCHW", "NCHW", "NHWC"])
        self.layout, self.channels = {"data_format": data_format}, data_format.index("C")
        any_size = [None if axis != self.channels else SIDE for axis in range(4)]
        self.declared = draw.choice([[None, SIDE, SIDE, SIDE]] * 3 + [[2, SIDE, SIDE, SIDE], any_size])
        steps = STEPS | ({} if self.declared == any_size else STEPS_OF_KNOWN_SIZE) | (OWN_STEPS if has_own_ops else {})
        self.plan, self.story = [], []
        for count in range(1, draw.randint(4, 12)):
            control = draw.choice([None] * 20 + [loop, loop_to_a_result, loop_in_place, branch])
            choices = OWN_STEPS if has_own_ops and count == 1 else steps if control else steps | WRITES
            names = draw.choices(list(choices), k=2)
            a, b = draw.choice([count - 1, count - 1, draw.randrange(count)]), draw.randrange(count)
            self.plan.append((control, choices[names[0]], choices[names[1]], a, b))
            self.story.append(f"{count} = {f'{control.__name__} {names}' if control else names[0]} of {a}, {b}")
        unread = set(range(len(self.plan) + 1)) - {a for *_, a, _ in self.plan}
        self.returned = sorted({draw.randrange(len(self.plan)), *unread})
        self.story += [f"returns {self.returned}", f"{data_format} {self.declared}"]

        self.dense, self.pointwise = inference.conv(**self.layout), inference.conv(size=1, **self.layout)
        self.depthwise, self.strided = inference.conv(groups=8, **self.layout), inference.conv(stride=2, **self.layout)
        self.tiling = nn.Conv2DTranspose(8, 8, 2, 2, **self.layout)
        self.overlapping = nn.Conv2DTranspose(8, 8, 4, 2, 1, groups=2, **self.layout)
        self.volume, self.linear, self.layer_norm = nn.Conv3D(2, 1, 3, padding=1), nn.Linear(8, 8), nn.LayerNorm(64)
        self.batch_norm, self.group_norm = inference.batch_norm(**self.layout), nn.GroupNorm(2, 8, **self.layout)
        self.vector = self.create_parameter([8], default_initializer=nn.initializer.Normal())
        self.eval()

    def rename(self, old, new):
        """As to_static does after a write in place. Going through it would take ten times as long."""
        self.images[:] = [new if image is old else image for image in self.images]
        return new

    def write(self, image, index, value):
        if not paddle.in_dynamic_mode():
            return self.rename(image, paddle.static.setitem(image, index, value))
        image[index] = value
        return image

    @paddle.jit.not_to_static
    def forward(self, x):
        images = self.images = [self.dense(x)]
        for control, first, second, a, b in self.plan:
            operands = self, images[a], images[b]
            images.append(control(*operands, first, second) if control else first(*operands))
        return [images[index] for index in self.returned]


def onednn_afterwards(config):
    config.disable_onednn()
    lightop.paddle.enable(config)
    config.enable_onednn()


def without_onednn(config):
    lightop.paddle.enable(config)
    config.disable_onednn()


def by_name(config):
    config.enable_new_ir(True)
    config.enable_new_executor(True)
    config.enable_custom_passes(lightop.paddle.PASSES)


def saved(config):
    lightop.paddle.enable(config)
    config.use_optimized_model(True)
    paddle.inference.create_predictor(paddle.inference.Config(config))  # finds no optimised model, so it saves one


def no_switch(config):
    """For a model that holds lightop's ops."""


def plain(config):
    config.disable_onednn()
    config.enable_new_ir(True)
    config.enable_new_executor(True)


WAYS_IN = [lightop.paddle.enable, onednn_afterwards, by_name, saved, without_onednn]


@contextlib.contextmanager
def saving_as(suffix):
    with warnings.catch_warnings(), paddle.pir_utils.OldIrGuard() if suffix == ".pdmodel" else contextlib.nullcontext():
        warnings.filterwarnings("ignore", "(?s).*The behavior of expression")  # of each + and * in a legacy program
        paddle.disable_static()
        yield


def agree(results, expected):
    return not isinstance(results, Exception) and all(
        got.shape == wanted.shape and np.abs(got - wanted).max() <= inference.TOLERANCE * np.abs(wanted).max()
        for got, wanted in zip(results, expected, strict=True)
    )


def check(seed, folder):
    """Holds lightop to dygraph. Where Paddle's own plain predictor differs from dygraph, holds it to that instead.

    Returns which it was.
    """
    suffix = ".pdmodel" if seed % 3 == 2 else ".json"
    way_in = no_switch if seed % 12 == 1 else WAYS_IN[seed % len(WAYS_IN)]
    with saving_as(suffix), paddle.no_grad():
        net = Graph(seed, has_own_ops=way_in is no_switch)
        inputs = [inference.random(net.declared[0] or batch, SIDE, SIDE, SIDE) for batch in (2, 1, 3)]
        expected = [y for x in inputs for y in inference.eagerly(net, x)]
        prefix = inference.export(net, folder / "model", net.declared)

    def results(switch):
        config = inference.configure(prefix, suffix=suffix)
        try:
            switch(config)
            predictor = paddle.inference.create_predictor(config)
            return [y for x in inputs for y in inference.predict(predictor, x)]
        except (RuntimeError, ValueError) as error:
            return error

    print(seed, suffix, way_in.__name__, *net.story, sep="; ", flush=True)  # it may crash
    ours = results(way_in)
    if agree(ours, expected):
        return "dygraph"
    # Paddle has faults of its own. They excuse lightop only if neither of Paddle's own predictors is right.
    stock = results(plain)
    assert not agree(stock, expected), ours
    assert way_in is no_switch or not agree(results(no_switch), expected), ours
    assert isinstance(stock, Exception) or agree(ours, stock), ours
    return "none: Paddle fails too" if isinstance(stock, Exception) else "the plain predictor, which is wrong"


def main(first_seed, count):
    paddle.set_device("cpu")
    oracles = Counter()
    for seed in range(first_seed, first_seed + count):
        with tempfile.TemporaryDirectory() as folder:
            oracles[check(seed, Path(folder))] += 1
    print(*(f"{graphs} graphs agree with {oracle}." for oracle, graphs in oracles.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
