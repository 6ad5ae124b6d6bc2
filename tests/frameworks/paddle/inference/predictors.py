"""Exports small Paddle models, and runs them in the predictor with lightop's passes."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import paddle

import lightop.paddle
from tests import ROOT

TOLERANCE = 1e-4  # of the output's scale


class Net(paddle.nn.Layer):
    """`body(net, *inputs)`, with each keyword as a sublayer or, if it is an array, a parameter."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = paddle.jit.not_to_static(body)
        for name, part in parts.items():
            is_layer = isinstance(part, paddle.nn.Layer)
            setattr(self, name, part if is_layer else self._parameter(np.asarray(part, np.float32)))
        self.eval()

    def _parameter(self, values):
        return self.create_parameter(values.shape, default_initializer=paddle.nn.initializer.Assign(values))

    def forward(self, x, y=None, z=None):
        return self.body(self, *[tensor for tensor in (x, y, z) if tensor is not None])


def random(*shape):
    return paddle.randn(shape).numpy()


def conv(channels=8, filters=8, size=3, **options):
    options = {"padding": size // 2, "bias_attr": paddle.nn.initializer.Normal()} | options
    return paddle.nn.Conv2D(channels, filters, size, **options)


def batch_norm(channels=8, **options):
    layer = paddle.nn.BatchNorm2D(channels, **options)
    for parameter in layer.parameters():
        parameter.set_value(paddle.rand([channels]) + 0.5)
    return layer


def export(net, prefix, *shapes):
    paddle.jit.save(net, str(prefix), input_spec=[paddle.static.InputSpec(shape) for shape in shapes])
    return Path(prefix)


def configure(prefix, onednn=True, suffix=".json"):
    config = paddle.inference.Config(f"{prefix}{suffix}", f"{prefix}.pdiparams")
    config.enable_onednn() if onednn else config.disable_onednn()
    config.disable_glog_info()
    return config


def predict(predictor, *inputs):
    for name, values in zip(predictor.get_input_names(), inputs, strict=True):
        predictor.get_input_handle(name).copy_from_cpu(values)
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def steps_of(subgraph):
    """As saved ops, each with its attributes by their places. adapters/paddle/csrc/subgraph.h has the form."""
    tapes = {tape["N"]: iter([value["D"] for value in tape["AT"]["D"]]) for tape in subgraph["A"]}
    integers, reals, texts = tapes["integers"], tapes["reals"], tapes["texts"]

    def listed(tape):
        return [next(tape) for _ in range(next(integers))]

    def attribute():
        stored_type = next(integers)
        tape = {3: reals, 4: texts, 7: reals}.get(stored_type, integers)
        return listed(tape) if stored_type > 4 else next(tape)

    listed(integers), next(integers)
    for _ in range(next(integers)):
        name = next(texts)
        inputs = [listed(integers) for _ in range(next(integers))]
        yield {"#": name, "I": inputs, "A": [{"AT": {"D": attribute()}} for _ in range(next(integers))]}
        listed(integers), listed(integers)


def saved_ops(program_file):
    """With those inside control flow. A subgraph's steps stand for it and for the list of its inputs."""

    def opened(ops):
        found = []
        for op in ops:
            found.append(op)
            if op["#"].endswith("lightop_subgraph"):
                found[-2:] = steps_of(op)
        return found

    def within(owner):
        for region in owner.get("regions", []):
            for op in (op for block in region["blocks"] for op in opened(block["ops"])):
                yield op
                yield from within(op)

    return list(within(json.loads(Path(program_file).read_text())["program"]))


def count_ops(program_file):
    """By name, less any dialect. Parameters are "p". lightop's arithmetic and transposes count as Paddle's, and its
    convolutions as "conv2d_packed", whatever their form and whether or not they are in a sequence."""

    def names(op):
        def attribute(name):  # which is its op's first
            return next(attribute["AT"]["D"] for attribute in op["A"] if attribute.get("N", name) == name)

        own = op["#"].rpartition(".")[2].removeprefix("lightop_")
        if own == "conv2d_sequence":
            return ["conv2d_packed"] * attribute("layers")
        aliases = {"permute": "transpose", "conv2d_packed_v2": "conv2d_packed"}
        return [attribute("operation") if own == "arithmetic" else aliases.get(own, own)]

    return Counter(name for op in saved_ops(program_file) for name in names(op))


def optimised(prefix, onednn=True, suffix=".json", switch=lightop.paddle.enable):
    """A predictor with the passes, and the ops of the program that it saved."""
    config = configure(prefix, onednn, suffix)
    switch(config)
    config.enable_save_optim_model(True)
    return paddle.inference.create_predictor(config), count_ops(Path(prefix).parent / "_optimized.json")


def assert_close(got, expected):
    for actual, wanted in zip(got, expected, strict=True):
        assert actual.shape == wanted.shape
        assert np.abs(wanted).max() > 0.01
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=TOLERANCE * np.abs(wanted).max())


def run_python(*arguments, **environment):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = os.environ | {"PYTHONPATH": path} | environment
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def eagerly(net, *inputs):
    return [y.numpy() for y in paddle.utils.flatten(net(*map(paddle.to_tensor, inputs)))]


def check(net, folder, declared, *calls):
    """Holds the passes to dygraph, with oneDNN on, then off, on inputs of each call's shapes. Returns the last ops."""
    inputs = [[random(*shape) for shape in shapes] for shapes in calls or [declared]]
    expected = [eagerly(net, *arrays) for arrays in inputs]
    prefix = export(net, folder / "model", *declared)
    for is_on in (True, False):
        predictor, ops = optimised(prefix, is_on)
        for arrays, wanted in zip(inputs, expected, strict=True):
            assert_close(predict(predictor, *arrays), wanted)
    return ops
