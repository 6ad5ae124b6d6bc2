"""A quantised model's layers from float rows to float results, beside bfloat16, Humming and PyTorch's int4 and FP8."""

import functools
from collections.abc import Callable, Iterator

import humming_peer
import torch
from quantised import DTYPE, REST_SECONDS, Load, Mixture, entrant, routing
from torch import Tensor

import lightop.torch as ops
from lightop._ops.quant_gemm.expert_weights import rounded_experts
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant

Rows = dict[tuple[int, int], tuple[int, ...]]  # by N and K

W4A16_ROWS: Rows = {(18944, 3584): (1, 16, 128, 3000), (4096, 4096): (1, 16, 64, 4096), (4096, 14336): (1, 256, 1024)}
W4A16_MIXTURES = {Mixture(128, 8, 1536, 2048): (1, 64, 4096), Mixture(128, 8, 2048, 768): (1, 64, 4096)}  # and tokens
FP8_ROWS: Rows = {(8192, 8192): (4096,), (18944, 3584): (1, 3000), (4096, 4096): (16, 512)}
GRADIENT_ROWS: Rows = {(14336, 4096): (4096,)}
FP8_MIXTURE, FP8_LOAD = Mixture(128, 8, 1536, 2048), Load(512)
GROUP, MOST_INT4_ROWS = 128, 16


def normal(host: Host, *shape: int) -> Tensor:
    return torch.randn(shape, device=host.device, dtype=DTYPE)


def as_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1, keepdim=True).float() / 448
    return (x / scale).to(torch.float8_e4m3fn), scale


def entrants(host: Host, steps: dict[str, Step], exact: Tensor, weight_bytes: float) -> list[Entrant]:
    """Errors are against the float weights, so they include the rounding."""
    return [entrant(host, name, step, exact, weight_bytes) for name, step in steps.items()]


def w4a16(host: Host, rows: int, channels: int, depth: int) -> list[Entrant]:
    x, weight = normal(host, rows, depth), normal(host, channels, depth)
    packed = rounded_experts("quantize", weight, 4, GROUP, False)
    steps: dict[str, Step] = {"lightop": lambda: ops.quantized_linear(x, packed), "bfloat16": lambda: x @ weight.T}
    if humming_peer.takes_part(host):
        steps["humming"] = functools.partial(humming_peer.layer_of(weight, GROUP), x)
    if rows <= MOST_INT4_ROWS and host.device == "cuda":
        groups = weight.unflatten(1, (-1, GROUP))
        scale = groups.abs().amax(2) / 7
        codes = ((groups / scale[..., None]).round() + 8).flatten(1).to(torch.uint8)
        tiles = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        records = torch.stack([scale.T, 0 * scale.T], 2)
        steps["int4pack_mm"] = lambda: torch._weight_int4pack_mm(x, tiles, GROUP, records)
    return entrants(host, steps, x.float() @ weight.float().T, weight.numel() * (1 / 2 + 2 / GROUP))


def w4a16_experts(host: Host, mixture: Mixture, tokens: int) -> list[Entrant]:
    """Only lightop's time includes sorting the slots."""
    x, weight = normal(host, tokens, mixture.depth), normal(host, mixture.experts, *mixture[2:])
    ids = torch.rand(tokens, mixture.experts, device=host.device).topk(mixture.top_k).indices
    packed = rounded_experts("quantize", weight, 4, GROUP, False)
    steps: dict[str, Step] = {"lightop": lambda: ops.moe_gemm_w4a16(x, packed, ids)}
    if humming_peer.takes_part(host):
        steps["humming"] = humming_peer.routed(humming_peer.layer_of(weight, GROUP), x, ids)
    exact = x.new_empty((*ids.shape, mixture.channels), dtype=torch.float32)
    for expert in (chosen := ids.unique().tolist()):
        exact[ids == expert] = (x[(ids == expert).any(1)] @ weight[expert].T).float()
    return entrants(host, steps, exact, len(chosen) * weight[0].numel() * (1 / 2 + 2 / GROUP))


def gradient(host: Host, rows: int, channels: int, depth: int) -> list[Entrant]:
    """Forward and backward, as under LoRA."""
    x, weight, incoming = normal(host, rows, depth), normal(host, channels, depth), normal(host, rows, channels)
    packed, x = rounded_experts("quantize", weight, 4, GROUP, False), x.requires_grad_()
    steps: dict[str, Step] = {
        "lightop": lambda: torch.autograd.grad(ops.quantized_linear(x, packed), x, incoming)[0],
        "bfloat16": lambda: torch.autograd.grad(x @ weight.T, x, incoming)[0],
    }
    return entrants(host, steps, (incoming @ weight).float(), weight.numel())


def fp8(host: Host, rows: int, channels: int, depth: int, from_floats: bool = True) -> list[Entrant]:
    """The peer is given its rows already quantised, and so is lightop unless it starts `from_floats`."""
    x, weight = normal(host, rows, depth), normal(host, channels, depth)
    packed, (a, scale_a), (b, scale_b) = rounded_experts("quantize", weight, 8, None, True), as_fp8(x), as_fp8(weight)
    steps: dict[str, Step] = {
        "lightop": functools.partial(ops.quantized_linear, x, packed)
        if from_floats
        else functools.partial(ops.quantized_gemm, a, scale_a, packed, out_dtype=DTYPE),
        "scaled_mm": lambda: torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=DTYPE),
    }
    return entrants(host, steps, (x @ weight.T).float(), weight.numel())


def fp8_experts(host: Host) -> list[Entrant]:
    """The peer is given its rows already quantised and sorted, and leaves its result so."""
    count, top_k, channels, depth = FP8_MIXTURE
    ids, weight = routing(FP8_MIXTURE, FP8_LOAD).to(host.device), normal(host, count, channels, depth)
    x, slots, ends = normal(host, len(ids), depth), ids.flatten().argsort(), ids.flatten().bincount().cumsum(0).int()
    packed, rows = rounded_experts("quantize", weight, 8, None, True), x[slots // top_k]
    (a, scale_a), (b, scale_b) = as_fp8(rows), as_fp8(weight)
    exact = torch._grouped_mm(rows, weight.mT, ends).float()
    peer = functools.partial(torch._scaled_grouped_mm, a, b.mT, scale_a[:, 0], scale_b[..., 0], ends, out_dtype=DTYPE)
    return [
        entrant(host, "lightop", lambda: ops.moe_gemm_fp8(x, packed, ids), exact[slots.argsort()], weight.numel()),
        entrant(host, "scaled_grouped_mm", peer, exact, weight.numel()),
    ]


def quantised_linear(host: Host) -> Iterator[Contest]:
    contest = functools.partial(Contest, dtype="bfloat16", rest_seconds=REST_SECONDS)
    layers: list[tuple[str, Callable[..., list[Entrant]], Rows]] = [
        ("w4a16", w4a16, W4A16_ROWS),
        ("w4a16 with backward", gradient, GRADIENT_ROWS),
        ("fp8", fp8, FP8_ROWS),
        ("fp8 of quantised rows", functools.partial(fp8, from_floats=False), FP8_ROWS),
    ]
    for op, make, shapes in layers:
        for (n, k), counts in shapes.items():
            for m in counts:
                yield contest(op, f"{m}x{n}x{k}", entrants=functools.partial(make, host, m, n, k))
    for mixture, counts in W4A16_MIXTURES.items():
        for tokens in counts:
            shape = f"{mixture.experts}x{mixture.channels}x{mixture.depth} {tokens} tokens"
            yield contest("moe_gemm_w4a16", shape, entrants=functools.partial(w4a16_experts, host, mixture, tokens))
    shape = f"{FP8_MIXTURE.experts}x{FP8_MIXTURE.channels}x{FP8_MIXTURE.depth} {FP8_LOAD.rows} rows"
    yield contest("moe_gemm_fp8", shape, entrants=functools.partial(fp8_experts, host))
