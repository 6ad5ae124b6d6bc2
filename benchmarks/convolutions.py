"""conv2d_bias_act with SiLU at MobileNet's and ResNet's shapes: forward only, in float16 and `channels_last`."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lightop._core.formula import Arguments, Example, Extents, Maker
from lightop._tools.bench.contests import Peer, eager, op_contest
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest
from lightop._tools.bench.torch_host import compiled
from lightop._tools.bench.trial import Trial

BATCH = 32


class Layer(NamedTuple):
    size: int
    channels: int
    filters: int | None  # None for depthwise
    kernel: int
    stride: int = 1

    def __str__(self) -> str:
        kind = f"to {self.filters}" if self.filters else "depthwise"
        return f"{BATCH}x{self.size}x{self.size}x{self.channels} {kind} {self.kernel}x{self.kernel} s{self.stride}"


DEPTHWISE = (
    *(Layer(112, 32, None, 3), Layer(112, 96, None, 3, 2), Layer(56, 144, None, 3), Layer(56, 144, None, 3, 2)),
    *(Layer(28, 192, None, 3), Layer(14, 576, None, 3), Layer(7, 960, None, 3)),
    *(Layer(56, 144, None, 5, 2), Layer(28, 240, None, 5), Layer(14, 672, None, 5)),
)
DENSE = (
    *(Layer(56, 64, 64, 3), Layer(56, 128, 128, 3, 2), Layer(28, 128, 128, 3), Layer(14, 256, 256, 3)),
    *(Layer(7, 512, 512, 3), Layer(56, 64, 256, 1), Layer(56, 256, 64, 1), Layer(28, 128, 512, 1)),
    *(Layer(14, 1024, 256, 1), Layer(7, 512, 2048, 1), Layer(56, 24, 144, 1), Layer(14, 576, 96, 1)),
)


def cudnn_relu(trial: Trial, given: Arguments) -> Step | None:
    """It has ReLU in place of SiLU, so it is a yardstick and no peer."""
    steps = [given["stride"]] * 2, [given["padding"]] * 2, [1, 1]
    step = functools.partial(torch.cudnn_convolution_relu, given["x"], given["weight"], given["bias"], *steps, 1)
    return step if given["groups"] == 1 and given["x"].is_cuda else None


PEERS: dict[str, Peer] = {"eager": eager, "compile": compiled(eager), "cudnn_relu": cudnn_relu}


def contest(host: Host, layer: Layer) -> Contest:
    filters, groups = (layer.filters, 1) if layer.filters else (layer.channels, layer.channels)
    depth = layer.channels // groups

    def arguments(make: Maker, shape: Extents) -> Arguments:
        weight = make.constant((filters, layer.kernel, layer.kernel, depth)) / layer.kernel / depth**0.5
        x, weight, bias = make.constant(shape).movedim(-1, 1), weight.movedim(-1, 1), make.constant((filters,))
        options = {"stride": layer.stride, "padding": layer.kernel // 2, "groups": groups, "act": "silu"}
        return {"x": x, "weight": weight, "bias": bias, **options}

    op, example = "conv2d_bias_act", Example(arguments, (BATCH, layer.size, layer.size, layer.channels))
    yardsticks = {"cudnn_relu": {"act": "relu"}}
    return op_contest(host, op, None, "float16", PEERS, example=example, label=(op, str(layer)), yardsticks=yardsticks)


def convolutions(host: Host) -> Iterator[Contest]:
    """The peers use cuDNN's fastest algorithm."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield from (contest(host, layer) for layer in (*DEPTHWISE, *DENSE))
    finally:
        torch.backends.cudnn.benchmark = before
