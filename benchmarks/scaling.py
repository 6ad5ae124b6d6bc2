"""Runs ops at a usual number of tokens and at ten times that, and shows how much their time and memory grow.

A call is forward and backward, in bfloat16. Memory is the peak above the inputs. On the CPU, time is the processor's,
so that other work on the machine counts for little.
"""

import argparse
import ctypes
import fnmatch
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from run import positive
from torch import Tensor

import lightop.torch as ops
from lightop._core.table import aligned

WIDTH, HEADS, HEAD, SAMPLE, EXPERTS, CLASSES, RANK = 1024, 8, 128, 256, 8, 4096, 16
GROWTH, ROUNDS = 10, 3
_M_MMAP_THRESHOLD = -3


def floats(*shape: int) -> Tensor:
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16().requires_grad_()


def rows(tokens: int, width: int = WIDTH) -> Tensor:
    return floats(tokens // SAMPLE, SAMPLE, width)


def heads(tokens: int) -> list[Tensor]:
    """q, k and v of one long sample."""
    return [floats(1, tokens, HEADS, HEAD) for _ in range(3)]


def angles(tokens: int) -> list[Tensor]:
    return [floats(tokens, HEAD).detach() for _ in range(2)]


def images(tokens: int) -> Tensor:
    return floats(tokens // SAMPLE, WIDTH, 16, SAMPLE // 16)


def statistics() -> list[Tensor]:
    return [torch.zeros(WIDTH), torch.ones(WIDTH)]


def routes(tokens: int) -> tuple[Tensor, Tensor]:
    return floats(tokens, 2), torch.rand(tokens, EXPERTS).topk(2).indices


def targets(tokens: int) -> Tensor:
    return torch.randint(CLASSES, (tokens,))


def starts(tokens: int) -> list[Tensor]:
    return [torch.arange(0, tokens + 1, SAMPLE, dtype=torch.int32)] * 2


def square() -> Tensor:
    return floats(WIDTH, WIDTH)


def packed(scheme: str) -> Any:
    return ops.nn.QuantizedLinear.from_float(torch.nn.Linear(WIDTH, WIDTH), scheme).packed


# For each, the function, and its arguments for a number of tokens.
CASES: dict[str, tuple[Callable[..., Any], Callable[[int], Any]]] = {
    "bias_act": (partial(ops.bias_act, act="gelu"), lambda n: (rows(n), floats(WIDTH))),
    "glu": (partial(ops.glu, act="silu"), lambda n: (rows(n), rows(n))),
    "bias_glu": (partial(ops.bias_glu, act="silu"), lambda n: (rows(n), floats(WIDTH))),
    "modulate": (ops.modulate, lambda n: (rows(n), floats(n // SAMPLE, WIDTH), floats(n // SAMPLE, WIDTH))),
    "gate_add": (ops.gate_add, lambda n: (rows(n), floats(n // SAMPLE, WIDTH), rows(n))),
    "scale_add": (partial(ops.scale_add, p=0.1), lambda n: (rows(n), floats(WIDTH), rows(n))),
    "add_droppath": (partial(ops.add_droppath, p=0.1), lambda n: (rows(n), rows(n))),
    "cast_together": (partial(ops.cast_together, dtype=torch.float32), lambda n: (rows(n), rows(n))),
    "l2_normalize": (ops.l2_normalize, lambda n: [rows(n)]),
    "gn_act": (partial(ops.gn_act, act="silu"), lambda n: (images(n), 32, floats(WIDTH), floats(WIDTH))),
    "bn_add_relu": (
        lambda x, residual, *others: ops.bn_add_relu(x, *others, residual=residual, training=True),
        lambda n: (images(n), images(n), *statistics()),
    ),
    "channel_bias_act": (partial(ops.channel_bias_act, act="silu"), lambda n: (images(n), floats(WIDTH))),
    "channel_affine_relu": (ops.channel_affine_relu, lambda n: (images(n), floats(WIDTH))),
    "rope": (partial(ops.rope, layout="BSHD"), lambda n: (*heads(n)[:2], *angles(n))),
    "rmsnorm_rope": (
        partial(ops.rmsnorm_rope, layout="BSHD"),
        lambda n: (*heads(n)[:2], *angles(n), floats(HEAD), floats(HEAD)),
    ),
    "attention in a window": (partial(ops.attention, layout="BSHD", causal=True, window=128), heads),
    "attention_varlen": (
        partial(ops.attention_varlen, max_q=SAMPLE, max_k=SAMPLE, causal=True),
        lambda n: (*(floats(n, HEADS, HEAD) for _ in range(3)), *starts(n)),
    ),
    "cross_entropy": (ops.cross_entropy, lambda n: (floats(n, CLASSES), targets(n))),
    "linear_cross_entropy": (
        ops.linear_cross_entropy,
        lambda n: (floats(n, WIDTH), floats(CLASSES, WIDTH), targets(n)),
    ),
    "moe_route": (ops.moe_route, lambda n: (rows(n, 128), 8)),
    "lora": (ops.lora, lambda n: (rows(n), floats(RANK, WIDTH), floats(WIDTH, RANK), rows(n))),
    "lora_linear": (ops.lora_linear, lambda n: (rows(n), square().detach(), floats(RANK, WIDTH), floats(WIDTH, RANK))),
    "mlp": (partial(ops.mlp, act="gelu"), lambda n: (rows(n), square(), floats(WIDTH), square(), floats(WIDTH))),
    "gated_mlp": (ops.gated_mlp, lambda n: (rows(n), square(), square(), square())),
    "fused_experts": (
        ops.fused_experts,
        lambda n: (floats(n, WIDTH), floats(EXPERTS, WIDTH, WIDTH), floats(EXPERTS, WIDTH, WIDTH // 2), *routes(n)),
    ),
    "quantized_linear, w4a16": (ops.quantized_linear, lambda n: (rows(n), packed("w4a16"))),
    "quantized_linear, fp8": (ops.quantized_linear, lambda n: (rows(n), packed("fp8"))),
}


def clock(device: str) -> float:
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def restart_peak(device: str) -> None:
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats()


def peak_bytes(device: str) -> int:
    if device == "cpu":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return torch.cuda.max_memory_allocated()


def measure(function: Callable[..., Any], arguments: Any, device: str) -> tuple[float, int]:
    """The least seconds and bytes of a few calls."""
    leaves = [each for each in arguments if isinstance(each, Tensor) and each.requires_grad]
    seconds, peaks = [], []
    for _ in range(ROUNDS):
        restart_peak(device)
        held, start = peak_bytes(device), clock(device)
        results = function(*arguments)
        outputs = [each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad]
        torch.autograd.grad(outputs, leaves, [each.detach() for each in outputs])
        seconds.append(clock(device) - start)
        peaks.append(peak_bytes(device) - held)
        del results, outputs
    return min(seconds), min(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--samples", type=positive, default=8, help=f"of {SAMPLE} tokens, in the smaller call")
    parser.add_argument("--only", default="*", help="a pattern for the ops' names")
    options = parser.parse_args()
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # so that what is freed no longer counts
    table = [["op", "ms", "times as long", "MB", "times as much"]]
    for name in fnmatch.filter(CASES, options.only):
        (function, make), tokens = CASES[name], options.samples * SAMPLE
        with torch.device(options.device):
            small, large = (measure(function, make(count), options.device) for count in (tokens, GROWTH * tokens))
        figures = small[0] * 1e3, large[0] / small[0], small[1] / 1e6, large[1] / max(small[1], 1)
        table.append([name, *(f"{figure:.1f}" for figure in figures)])
    print(aligned(table, 1))


if __name__ == "__main__":
    main()
