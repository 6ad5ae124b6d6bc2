"""The quantised GEMMs at Llama's, Mixtral's and Qwen-MoE's shapes, forward only. The floor is reading the weights."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import lightop.torch as ops
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant
from lightop._tools.bench.torch_host import compile_step
from lightop._tools.bench.trial import largest_error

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

CPU_SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336), (1536, 2048))  # N, K
CPU_ROWS = (1, 2, 4, 16, 64, 512)
CPU_GROUP = 128
ROTATED_BYTES = 128 << 20


def bell_curve(host: Host, *shape: int, bits: int = 8) -> Tensor:
    largest = 2 ** (bits - 1) - 1
    values = torch.randn(shape, device=host.device, dtype=torch.float16) * (largest / 3)
    return values.round_().clamp_(-largest, largest).to(torch.int8)


def entrant(host: Host, name: str, step: Step, exact: Tensor, weight_bytes: float, op: str | None = None) -> Entrant:
    return Entrant(name, step, largest_error(host, [step().view_as(exact)], [exact]), weight_bytes, op=op)


def dense(host: Host, rows: int, channels: int, depth: int) -> list[Entrant]:
    a, b = bell_curve(host, rows, depth), bell_curve(host, channels, depth).T
    scale_a, scale_b = torch.rand(rows, 1, device=host.device), torch.rand(1, channels, device=host.device)
    steps: dict[str, Step] = {"lightop": functools.partial(ops.gemm_w8a8, a, b, scale_a, scale_b, out_dtype=DTYPE)}
    if rows >= FEWEST_INT_MM_ROWS:
        steps["eager"] = lambda: (torch._int_mm(a, b) * scale_a * scale_b).to(DTYPE)
        steps |= {"compile": compile_step(steps["eager"])} if host.compiles else {}
    exact = (a.double() @ b.double()) * scale_a * scale_b
    return [entrant(host, name, step, exact, b.numel()) for name, step in steps.items()]


@functools.lru_cache(maxsize=1)  # packing takes seconds
def experts(host: Host, mixture: Mixture, bits: int, group: int | None) -> tuple[Any, Tensor, float]:
    """Packed, as floats, and their bytes."""
    count, _, channels, depth = mixture
    values = bell_curve(host, count, channels, depth, bits=bits)
    scale = (torch.rand(count, channels, depth // (group or depth), device=host.device) / 64).to(DTYPE)
    zeros = torch.randint(-1, 2, scale.shape, device=host.device, dtype=torch.int8) * (bits == 4)
    packed = ops.pack_experts(values, scale, bits=bits, zero_point=zeros if bits == 4 else None)
    weights = ((values.view(*scale.shape, -1) - zeros[..., None]) * scale[..., None].float()).view_as(values)
    return packed, weights, values.numel() * bits / 8 + scale.nbytes + zeros.numel() * (bits == 4) / 2


def routing(mixture: Mixture, load: Load) -> Tensor:
    slots = mixture.experts * load.rows
    tokens = slots // mixture.top_k
    generator = torch.Generator().manual_seed(0)  # so that all forms have the same
    if load.is_even:
        return (torch.arange(slots) % mixture.experts).view(tokens, -1)[torch.randperm(tokens, generator=generator)]
    return torch.rand(tokens, mixture.experts, generator=generator).topk(mixture.top_k).indices


def routed(host: Host, op: str, mixture: Mixture, bits: int, group: int | None, load: Load) -> list[Entrant]:
    (packed, weights, weight_bytes), ids = experts(host, mixture, bits, group), routing(mixture, load).to(host.device)
    a, scale_a = ops.quantize_per_token(torch.randn(len(ids), mixture.depth, device=host.device))
    scale_a = scale_a.log2().round().exp2()  # powers of two, so that the peer multiplies the very same rows
    x = (a * scale_a).to(DTYPE)
    slots, ends = ids.flatten().argsort(), ids.flatten().bincount(minlength=mixture.experts).cumsum(0).int()
    sorted_rows = x[slots // mixture.top_k]
    parts = sorted_rows.float().tensor_split(ends[:-1].tolist())
    exact = torch.cat([part @ weight.T for part, weight in zip(parts, weights, strict=True)])
    operands, options = ((x,), {}) if op.endswith("a16") else ((a, scale_a), {"out_dtype": DTYPE})
    step = functools.partial(getattr(ops, op), *operands, packed, ids, **options)
    # The peer is given its rows already sorted, and leaves its result so.
    grouped = functools.partial(torch._grouped_mm, sorted_rows, weights.to(DTYPE).transpose(1, 2), ends)
    return [
        entrant(host, "lightop", step, exact[slots.argsort()], weight_bytes),
        entrant(host, "grouped_mm", grouped, exact, weight_bytes),
    ]


def quantised(host: Host) -> Iterator[Contest]:
    contest = functools.partial(Contest, dtype="bfloat16", rest_seconds=REST_SECONDS)
    for (n, k), counts in DENSE_ROWS.items():
        for m in counts:
            yield contest("gemm_w8a8", f"{m}x{n}x{k}", entrants=functools.partial(dense, host, m, n, k))
    for (mixture, loads), (bits, group, forms) in itertools.product(MIXTURES.items(), FORMS):
        weights = f"{mixture.experts}x{mixture.channels}x{mixture.depth}{f' g{group}' if group else ''}"
        for load, op in itertools.product(loads, (f"moe_gemm_{form}" for form in forms)):
            entrants = functools.partial(routed, host, op, mixture, bits, group, load)
            yield contest(op, f"{weights} {'' if load.is_even else '~'}{load.rows} rows", entrants=entrants)


@functools.lru_cache(maxsize=1)
def rotations(channels: int, depth: int) -> tuple[Tensor, Iterator[Tensor], Iterator[Tensor], Any]:
    """A scale, and copies of one weight as floats, integers and 4-bit experts: enough that they come from memory."""
    values = torch.randint(-8, 7, (channels, depth), dtype=torch.int8)
    scale = (torch.rand(channels, 1) + 1).half().float() / 256

    def copies(bits: int) -> int:
        return math.ceil(ROTATED_BYTES * 8 / bits / values.numel())

    floats, integers = ([each.clone() for _ in range(copies(8 * each.itemsize))] for each in (values * scale, values))
    scales = scale.half().expand(copies(4), channels, depth // CPU_GROUP)
    zeros = torch.ones(scales.shape, dtype=torch.int8)
    packed = ops.pack_experts((values + 1).expand(copies(4), -1, -1), scales, bits=4, zero_point=zeros)
    return scale, itertools.cycle(floats), itertools.cycle(integers), packed


def from_memory(host: Host, rows: int, channels: int, depth: int) -> list[Entrant]:
    scale, floats, integers, packed = rotations(channels, depth)
    a, scale_a = ops.quantize_per_token(torch.randn(rows, depth))
    x, ids = a * scale_a, itertools.cycle([each.expand(rows, 1) for each in torch.arange(packed.num_experts)])
    packed_bytes = 1 / 2 + 3 / CPU_GROUP
    steps: dict[str, tuple[Step, float]] = {
        "linear": (lambda: torch.nn.functional.linear(x, next(floats)), 4),
        "gemm_w8a8": (lambda: ops.gemm_w8a8(a, next(integers).T, scale_a, scale.T, out_dtype=x.dtype), 1),
        "moe_gemm_w4a8": (lambda: ops.moe_gemm_w4a8(a, scale_a, packed, next(ids), out_dtype=x.dtype), packed_bytes),
        "moe_gemm_w4a16": (lambda: ops.moe_gemm_w4a16(x, packed, next(ids)), packed_bytes),
    }
    exact = x.double() @ next(floats).double().T
    return [
        entrant(host, "eager" if op == "linear" else "lightop", step, exact, each * channels * depth, op)
        for op, (step, each) in steps.items()
    ]


def quantised_cpu(host: Host) -> Iterator[Contest]:
    """Against PyTorch's float32 linear."""
    for (n, k), m in itertools.product(CPU_SHAPES, CPU_ROWS):
        yield Contest("linear", f"{m}x{n}x{k}", "float32", functools.partial(from_memory, host, m, n, k))
