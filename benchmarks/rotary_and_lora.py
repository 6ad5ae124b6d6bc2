"""The rotary embedding, LoRA's linear layer and the casts of a block's weights, forward plus backward."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from lightop._core.formula import Arguments, Extents, Maker
from lightop._ops import FORMULAS
from lightop._tools.bench.contests import Peer, eager, op_contest, ours
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest
from lightop._tools.bench.trial import Trial

# Samples, positions, heads of q, heads of k, depth and rotated width.
HEADS = (
    (4, 2048, 32, 8, 128, 128),
    (8, 2048, 16, 8, 128, 128),
    (8, 2048, 32, 8, 64, 64),
    (8, 2048, 8, 4, 256, 256),
    (4, 2048, 32, 32, 80, 32),
    (8, 1024, 16, 16, 72, 72),
)
CPU_HEADS = ((2, 512, 32, 8, 128, 128), (4, 128, 12, 12, 64, 64), (2, 512, 32, 32, 80, 32))
# Tokens, inputs, outputs, rank and whether it has dropout.
LAYERS = (
    (8192, 2048, 2048, 16, False),
    (8192, 2048, 2048, 16, True),
    (8192, 2048, 8192, 8, False),
    (8192, 4096, 1024, 32, False),
    (8192, 4096, 4096, 64, False),
)
CPU_LAYERS = ((512, 1024, 1024, 16, False), (512, 1024, 1024, 16, True), (512, 768, 3072, 64, False))


def liger(trial: Trial, given: Arguments) -> Step | None:
    """It writes over q, k and the incoming gradients, so it comes last."""
    if trial.host.device != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return None
    kernels = importlib.import_module("liger_kernel.ops")

    def heads_first(name: str) -> Any:
        x, weight = given[name], given.get(f"{name}_weight")
        return (x if weight is None else kernels.LigerRMSNormFunction.apply(x, weight, 1e-5)).transpose(1, 2)

    def step() -> Any:
        results = kernels.LigerRopeFunction.apply(heads_first("q"), heads_first("k"), given["cos"], given["sin"])
        return tuple(each.transpose(1, 2) for each in results)

    return step


def rope(host: Host, op: str, row: Extents) -> Contest:
    samples, positions, heads, k_heads, depth, rotary = row
    normalises = op == "rmsnorm_rope"

    def arguments(make: Maker, shape: Extents) -> Arguments:
        angles = make.constant((1, positions, rotary // 2)).repeat(1, 1, 2)
        weights = {name: make.normal((depth,)) for name in ("q_weight", "k_weight") if normalises}
        tensors = {"q": make.normal(shape), "k": make.normal((samples, positions, k_heads, depth))}
        return tensors | {"cos": angles.cos(), "sin": angles.sin(), **weights, "layout": "BSHD"}

    def floor(shape: Extents, float_bytes: int) -> float:
        return positions * ((4 + normalises) * samples * (heads + k_heads) * depth + 4 * rotary) * float_bytes

    example = replace(FORMULAS[op].timed_example, arguments=arguments, floor=floor)
    label = f"{samples}x{positions}x({heads}+{k_heads})x{depth}" + f" R={rotary}" * (rotary < depth)
    peers = {"eager": eager, "compile": host.own_peers()["compile"], "liger": liger}
    return op_contest(host, op, (samples, positions, heads, depth), None, peers, example=example, label=(op, label))


def as_in_peft(trial: Trial, given: Arguments) -> Step:
    functional, x, p = trial.stock.functional, given["x"], given["p"]

    def step() -> Any:
        base, kept = functional.linear(x, given["weight"]), functional.dropout(x.float(), p) if p else x.float()
        return (base + functional.linear(functional.linear(kept, given["a"]), given["b"]) * given["scale"]).to(x.dtype)

    return step


def lora_linear(host: Host, tokens: int, ins: int, outs: int, rank: int, has_dropout: bool) -> Contest:
    """The factors are float32 and the weight is frozen, as PEFT makes them. A GPU has autocast on."""

    def arguments(make: Maker, shape: Extents) -> Arguments:
        factors = {"a": make.normal((rank, ins), "float32"), "b": make.normal((outs, rank), "float32")}
        weight = make.constant((outs, ins)) * ins**-0.5
        return {"x": make.normal(shape), "weight": weight, **factors, "scale": (ins * rank) ** -0.5}

    def in_training(peer: Peer, trial: Trial, given: Arguments) -> Step | None:
        step = peer(trial, given if has_dropout else given | {"p": 0.0})
        return step and host.library.autocast(host.device, host.library.bfloat16, host.device == "cuda")(step)

    compiled = importlib.import_module("lightop._tools.bench.torch_host").compiled
    peers = {"lightop": ours, "eager": as_in_peft, "compile": compiled(as_in_peft)}
    return op_contest(
        host,
        "lora_linear",
        (tokens, ins),
        peers={name: partial(in_training, peer) for name, peer in peers.items()},
        example=replace(FORMULAS["lora_linear"].timed_example, arguments=arguments, floor=lambda *_: 0),
        label=("lora_linear", f"{tokens}x{ins}x{outs} r={rank}" + " dropout" * has_dropout),
    )


def rotary_and_lora(host: Host) -> Iterator[Contest]:
    on_gpu = host.device == "cuda"
    yield from (rope(host, op, row) for op in ("rope", "rmsnorm_rope") for row in (HEADS if on_gpu else CPU_HEADS))
    yield from (lora_linear(host, *row) for row in (LAYERS if on_gpu else CPU_LAYERS))
    yield from (op_contest(host, "cast_together", (width, width), "bfloat16", ["eager"]) for width in (768, 2048))
