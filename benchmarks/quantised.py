"""The quantised GEMMs at Llama's, Mixtral's and Qwen-MoE's shapes on a GPU, against reading the weights and the peers.

Usage: python benchmarks/quantised.py [CSV_FILE]
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

DTYPE = torch.bfloat16
DENSE_ROWS = {
    (14336, 4096): (1, 32, 64, 128, 512, 1024, 4096),
    (4096, 14336): (1, 64, 256, 2048),
    (4096, 4096): (128, 512, 2048),
}
FEWEST_INT_MM_ROWS = 17
# Without a rest, the card is still throttled by whatever ran before, by up to a third.
REST_SECONDS = 0.3


class Mixture(NamedTuple):
    experts: int
    top_k: int
    channels: int
    depth: int


class Load(NamedTuple):
    """Each expert's rows: exactly so many, or on average."""

    rows: int
    is_even: bool = True


MIXTURES = {
    Mixture(8, 2, 28672, 4096): (Load(4), Load(1024)),
    Mixture(8, 2, 4096, 14336): (Load(16), Load(256)),
    Mixture(128, 8, 1536, 2048): (Load(4), Load(16), Load(256), Load(256, is_even=False)),
    Mixture(128, 8, 2048, 768): (Load(4), Load(256)),
}
# The weights' bits, the group size and the ops. 4-bit weights have zero points.
FORMS = ((8, None, ("w8a8",)), (4, 128, ("w4a8", "w4a16")), (4, 32, ("w4a8", "w4a16")))


def bell_curve(*shape: int, bits: int = 8) -> Tensor:
    largest = 2 ** (bits - 1) - 1
    values = torch.randn(shape, device="cuda", dtype=torch.float16) * (largest / 3)
    return values.round_().clamp_(-largest, largest).to(torch.int8)


def timed(
    host: Host, op: str, shape: str, name: str, step: Callable[[], Tensor], exact: Tensor, weight_bytes: float
) -> runner.Row:
    error = ((step().view_as(exact) - exact).abs().max() / exact.abs().max()).item()
    time.sleep(REST_SECONDS)
    times = host.gpu_seconds(step), host.wall_seconds([step])[0], weight_bytes / host.bytes_per_second
    return runner.make_row(host, op, shape, "bfloat16", name, *times, error)


def dense(host: Host, rows: int, channels: int, depth: int) -> list[runner.Row]:
    def eager(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        return (torch._int_mm(a, b) * scale_a * scale_b).to(DTYPE)

    a, b = bell_curve(rows, depth), bell_curve(channels, depth).T
    scale_a, scale_b = torch.rand(rows, 1, device="cuda"), torch.rand(1, channels, device="cuda")
    torch.compiler.reset()
    functions: dict[str, Callable[..., Tensor]] = {
        "lightop": functools.partial(lightop.torch.gemm_w8a8, out_dtype=DTYPE)
    }
    if rows >= FEWEST_INT_MM_ROWS:
        functions |= {"eager": eager, "compile": torch.compile(eager, dynamic=False, fullgraph=True)}
    exact, shape = (a.double() @ b.double()) * scale_a * scale_b, f"{rows}x{channels}x{depth}"
    return [
        timed(host, "gemm_w8a8", shape, name, functools.partial(function, a, b, scale_a, scale_b), exact, b.numel())
        for name, function in functions.items()
    ]


def routing(mixture: Mixture, load: Load) -> Tensor:
    slots = mixture.experts * load.rows
    tokens = slots // mixture.top_k
    if load.is_even:
        return (torch.arange(slots, device="cuda") % mixture.experts).view(tokens, -1)[torch.randperm(tokens)]
    return torch.rand(tokens, mixture.experts, device="cuda").topk(mixture.top_k).indices


def mixture_rows(
    host: Host, mixture: Mixture, bits: int, group: int | None, forms: tuple[str, ...]
) -> Iterator[list[runner.Row]]:
    count, top_k, channels, depth = mixture
    values = bell_curve(count, channels, depth, bits=bits)
    scale = (torch.rand(count, channels, depth // (group or depth), device="cuda") / 64).to(DTYPE)
    zeros = torch.randint(-1, 2, scale.shape, device="cuda", dtype=torch.int8) * (bits == 4)
    packed = lightop.torch.pack_experts(values, scale, bits=bits, zero_point=zeros if bits == 4 else None)
    weights = ((values.view(*scale.shape, -1) - zeros[..., None]) * scale[..., None].float()).view_as(values)
    narrow_weights = weights.to(DTYPE).transpose(1, 2)
    weight_bytes = values.numel() * bits / 8 + scale.nbytes + zeros.numel() * (bits == 4) / 2

    for load in MIXTURES[mixture]:
        ids = routing(mixture, load)
        a, scale_a = lightop.torch.quantize_per_token(torch.randn(len(ids), depth, device="cuda"))
        # Powers of two, so that all forms multiply the very same rows.
        scale_a = scale_a.log2().round().exp2()
        x = (a * scale_a).to(DTYPE)
        slots, ends = ids.flatten().argsort(), ids.flatten().bincount(minlength=count).cumsum(0).int()
        sorted_rows = x[slots // top_k]
        parts = sorted_rows.float().tensor_split(ends[:-1].tolist())
        exact = torch.cat([part @ weight.T for part, weight in zip(parts, weights, strict=True)])
        shape = (
            f"{count}x{channels}x{depth} {f'g{group} ' if group else ''}{'' if load.is_even else '~'}{load.rows} rows"
        )
        # The peer is given its rows already sorted, and leaves its result so.
        grouped = functools.partial(torch._grouped_mm, sorted_rows, narrow_weights, ends)
        for form in forms:
            op = f"moe_gemm_{form}"
            operands, options = ((x,), {}) if form == "w4a16" else ((a, scale_a), {"out_dtype": DTYPE})
            step = functools.partial(getattr(lightop.torch, op), *operands, packed, ids, **options)
            yield [
                timed(host, op, shape, "lightop", step, exact[slots.argsort()], weight_bytes),
                timed(host, op, shape, "grouped_mm", grouped, exact, weight_bytes),
            ]


def main() -> None:
    host = runner.make_host("torch", "cuda")
    groups = [dense(host, rows, *weight) for weight, counts in DENSE_ROWS.items() for rows in counts]
    groups += [rows for mixture in MIXTURES for form in FORMS for rows in mixture_rows(host, mixture, *form)]
    lines = [["op", "shape", "us", "/ reading the weights", "vs best peer"]]
    for ours, *peers in groups:
        speed_up = f"{min(peer.time_us for peer in peers) / ours.time_us:.2f}" if peers else ""
        lines.append([ours.op, ours.shape, f"{ours.time_us:.1f}", f"{ours.time_us / ours.floor_us:.2f}", speed_up])
    print(f"On {groups[0][0].device}\n{aligned(lines, text_columns=2)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
