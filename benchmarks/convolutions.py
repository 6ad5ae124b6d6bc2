"""conv2d_bias_act with SiLU at MobileNet's and ResNet's shapes on a GPU, against the floor and the peers.

Usage: python benchmarks/convolutions.py [CSV_FILE]
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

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


def operands(layer: Layer) -> list[torch.Tensor]:
    filters, depth = (layer.filters, layer.channels) if layer.filters else (layer.channels, 1)
    x = torch.randn(BATCH, layer.size, layer.size, layer.channels, device="cuda")
    weight = torch.randn(filters, layer.kernel, layer.kernel, depth, device="cuda") / layer.kernel / depth**0.5
    return [x.half().movedim(-1, 1), weight.half().movedim(-1, 1), torch.randn(filters, device="cuda").half()]


def contenders(layer: Layer) -> dict[str, Callable[..., torch.Tensor]]:
    """The last has ReLU in place of SiLU, so it is a yardstick and no peer."""
    stride, padding, groups = layer.stride, layer.kernel // 2, 1 if layer.filters else layer.channels

    def eager(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.silu(functional.conv2d(x, weight, bias, stride, padding, 1, groups))

    def fused_relu(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.cudnn_convolution_relu(x, weight, bias, [stride] * 2, [padding] * 2, [1, 1], groups)

    torch.compiler.reset()
    ours = functools.partial(lightop.torch.conv2d_bias_act, stride=stride, padding=padding, groups=groups, act="silu")
    peers = {"eager": eager, "compile": torch.compile(eager, dynamic=False, fullgraph=True)}
    return {"lightop": ours, **peers, **({"cudnn_relu": fused_relu} if layer.filters else {})}


def measure(host: Host, layer: Layer) -> list[runner.Row]:
    tensors, functions = operands(layer), contenders(layer)
    x, weight, bias = (tensor.double() for tensor in tensors)
    sums = functional.conv2d(x, weight, bias, layer.stride, layer.kernel // 2, 1, x.shape[1] // weight.shape[1])
    floor = 2 * (x.numel() + weight.numel() + sums.numel()) / host.bytes_per_second
    rows = []
    for name, function in functions.items():
        step = functools.partial(function, *tensors)
        exact = sums.relu() if name == "cudnn_relu" else functional.silu(sums)
        error = ((step() - exact).abs().max() / exact.abs().max()).item()
        times = host.gpu_seconds(step), host.wall_seconds([step])[0], floor
        rows.append(runner.make_row(host, "conv2d_bias_act", str(layer), "float16", name, *times, error))
    return rows


def main() -> None:
    torch.backends.cudnn.benchmark = True
    host = runner.make_host("torch", "cuda")
    groups = [measure(host, layer) for layer in (*DEPTHWISE, *DENSE)]
    lines = [["layer", "us", "/ floor", "vs best peer", "/ cuDNN's fused ReLU"]]
    for ours, eager, compiled, *yardstick in groups:
        ratios = [ours.time_us / ours.floor_us, min(eager.time_us, compiled.time_us) / ours.time_us]
        ratios += [ours.time_us / row.time_us for row in yardstick]
        lines.append([ours.shape, f"{ours.time_us:.1f}", *(f"{ratio:.2f}" for ratio in ratios), ""][:5])
    print(f"On {groups[0][0].device}\n{aligned(lines, text_columns=1)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
