"""A norm or SwiGLU that quantises its result, beside lightop's two ops apart. Forward only, at Llama 8B's widths."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from quantised import DTYPE
from torch import Tensor

import lightop.torch as ops
from lightop._ops.quant_gemm.expert_weights import rounded_experts
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant
from lightop._tools.bench.trial import largest_error

HIDDEN, INTERMEDIATE, QKV = 4096, 14336, 6144
ROWS, LAYER_ROWS = (1, 32, 512, 4096), (1, 32, 512)
CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

# The fused op, which takes the dtype of its codes, the op that leaves floats, and the bytes that both read and write.
Producer = tuple[Callable[..., Any], Step, int]


def norm(host: Host, rows: int) -> Producer:
    x, residual = torch.randn(2, rows, HIDDEN, device=host.device, dtype=DTYPE)
    weight = torch.randn(HIDDEN, device=host.device, dtype=DTYPE)
    fused = functools.partial(ops.rmsnorm_quantize, x, weight, residual=residual)
    return fused, lambda: ops.rn_add_dropout(x, residual, weight, p=0.0, return_sum=True)[0], 3 * x.nbytes


def swiglu(host: Host, rows: int) -> Producer:
    gate, up = torch.randn(2, rows, INTERMEDIATE, device=host.device, dtype=DTYPE)
    return functools.partial(ops.glu_quantize, gate, up, act="silu"), lambda: ops.swiglu(gate, up), 2 * gate.nbytes


def alone(host: Host, make: Callable[[Host, int], Producer], rows: int, dtype: torch.dtype) -> list[Entrant]:
    """Errors are against the float result, so they are those of quantising."""
    fused, floats, moved = make(host, rows)
    steps: dict[str, Step] = {
        "lightop": lambda: fused(dtype=dtype),
        "apart": lambda: ops.quantize_per_token(floats(), dtype=dtype),
    }
    exact = floats().float()

    def error(codes: Tensor, scale: Tensor, *_: Tensor) -> float:
        return largest_error(host, [codes.float() * scale], [exact])

    return [Entrant(name, step, error(*step()), moved + exact.numel()) for name, step in steps.items()]


def with_layer(
    host: Host, make: Callable[[Host, int], Producer], rows: int, channels: int, dtype: torch.dtype
) -> list[Entrant]:
    """Apart, the layer quantises its own rows."""
    fused, floats, moved = make(host, rows)
    weight = torch.randn(channels, floats().shape[1], device=host.device)
    packed, exact = rounded_experts("quantize", weight, 8, None, dtype != torch.int8), floats().float() @ weight.T

    def together() -> Tensor:
        codes, scale = fused(dtype=dtype)[:2]
        return ops.quantized_gemm(codes, scale, packed, out_dtype=DTYPE)

    steps: dict[str, Step] = {"lightop": together, "apart": lambda: ops.quantized_linear(floats(), packed)}
    floor = moved + weight.numel() + exact.numel() * DTYPE.itemsize
    return [Entrant(name, step, largest_error(host, [step()], [exact]), floor) for name, step in steps.items()]


def fused_quantise(host: Host) -> Iterator[Contest]:
    producers = ("residual + norm", norm, HIDDEN, QKV), ("SwiGLU", swiglu, INTERMEDIATE, HIDDEN)
    for (name, make, width, channels), (codes, dtype) in itertools.product(producers, CODE_DTYPES.items()):
        for m in ROWS:
            entrants = functools.partial(alone, host, make, m, dtype)
            yield Contest(f"{name} to {codes}", f"{m}x{width}", "bfloat16", entrants)
        for m in LAYER_ROWS:
            entrants = functools.partial(with_layer, host, make, m, channels, dtype)
            yield Contest(f"{name} + {codes} layer", f"{m}x{channels}x{width}", "bfloat16", entrants)
