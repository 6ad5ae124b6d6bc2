"""T5's attention, forward plus backward with dropout in bfloat16, against PyTorch's formula and its SDPA.

The position bias is trainable: either dense, [1, H, S, S], or relative, [H, 2S - 1], which the peers expand.
"""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

# From q, k and v as [B, S, H, D], the bias and the drop probability.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

SHAPES = ("8x12x512x64", "8x12x1024x64", "8x12x2048x64", "8x12x777x64", "8x12x1024x32", "8x12x1024x128")
P = 0.1
WALL_REPEATS = 5  # few, since GPU time is what is compared


def fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    dense, relative = (None, bias) if bias.dim() == 2 else (bias, None)
    return lightop.torch.attention(q, k, v, layout="BSHD", scale=1.0, bias=dense, relative_bias=relative, p=p)


def expanded(bias: Tensor, length: int) -> Tensor:
    return bias.unfold(1, length, 1).flip(1)[None].contiguous() if bias.dim() == 2 else bias


def formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    scores = q.transpose(1, 2) @ k.permute(0, 2, 3, 1) + expanded(bias, q.shape[1])
    return (functional.dropout(scores.softmax(-1), p) @ v.transpose(1, 2)).transpose(1, 2)


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, p: float) -> Tensor:
    mask = expanded(bias, q.shape[1])
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, p, scale=1.0).transpose(1, 2)


def results(attention: Attention, leaves: list[Tensor], incoming: Tensor, p: float) -> tuple[Tensor, ...]:
    q, k, v, bias = leaves
    y = attention(q, k, v, bias, p)
    return y.detach(), *torch.autograd.grad(y, leaves, incoming)


def compare(host: Host, shape: str, relative: bool, with_compile: bool) -> list[runner.Row]:
    """The error is measured without dropout, against the formula in float32. That would need a second compilation."""
    batch, heads, length, depth = map(int, shape.split("x"))
    q, k, v, incoming = (host.random((batch, length, heads, depth), "bfloat16") for _ in range(4))
    bias = host.random((heads, 2 * length - 1) if relative else (1, heads, length, length), "bfloat16")
    leaves = [host.leaf(tensor, "bfloat16") for tensor in (q * depth**-0.5, k, v, bias)]
    exact = results(formula, [host.leaf(leaf, "float32") for leaf in leaves], incoming.float(), 0.0)
    contenders: dict[str, Attention] = {"lightop": fused, "eager": formula, "sdpa": sdpa}
    if with_compile:
        torch.compiler.reset()
        contenders["compile"] = torch.compile(formula, dynamic=False, fullgraph=True)

    op = f"attention {'relative' if relative else 'dense'} bias"
    floor = (12 * q.nbytes + 3 * bias.nbytes) / host.bytes_per_second
    rows = []
    for name, attention in contenders.items():
        error = math.nan
        if name != "compile":
            pairs = zip(results(attention, leaves, incoming, 0.0), exact, strict=True)
            error = torch.stack([(got - want).abs().max() / want.abs().max() for got, want in pairs]).max().item()
        step = functools.partial(results, attention, leaves, incoming, P)
        step()  # warms it up, for capture too
        wall = host.mean_seconds(step, WALL_REPEATS)
        rows.append(runner.make_row(host, op, shape, "bfloat16", name, host.gpu_seconds(step), wall, floor, error))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="a file to write the rows to")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes")
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="BxHxSxD")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"), help="on the CPU, times are wall times")
    options = parser.parse_args()
    host = runner.make_host("torch", options.device)
    groups = [compare(host, shape, relative, options.compile) for relative in (False, True) for shape in options.shapes]

    lines = [["op", "shape", "us", "error", "vs best", "peers' us (their error)"]]
    for ours, *peers in groups:
        gain = min(peer.time_us for peer in peers) / ours.time_us
        others = ", ".join(f"{peer.contender} {peer.time_us:.0f} ({peer.max_error:.0e})" for peer in peers)
        lines.append([ours.op, ours.shape, f"{ours.time_us:.0f}", f"{ours.max_error:.0e}", f"{gain:.2f}", others])
    print(f"On {groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    if options.csv:
        report.write_csv(groups, options.csv)


if __name__ == "__main__":
    main()
