"""linears, mlp, gated_mlp and fused_experts on float weights, forward plus backward, at the shapes of real models."""

import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightop._core.formula import Arguments, Extents, Maker
from lightop._ops import FORMULAS
from lightop._ops.mlp import experts as float_experts
from lightop._ops.mlp.dense import linear, weight
from lightop._ops.quant_gemm.routed import routes_of
from lightop._tools.bench.contests import Peer, eager, op_contest, shape_text
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant
from lightop._tools.bench.torch_host import compiled
from lightop._tools.bench.trial import Trial

# Without a rest, the card is still throttled by whatever ran before.
REST_SECONDS = 0.2


class Dense(NamedTuple):
    op: str
    act: str
    tokens: int
    width: int
    inner: int


class Mixture(NamedTuple):
    tokens: int
    width: int
    inner: int
    experts: int
    top_k: int
    is_skewed: bool = False


DENSE = (
    Dense("mlp", "gelu", 4096, 768, 3072),  # BERT
    Dense("mlp", "gelu", 12608, 768, 3072),  # ViT-B
    Dense("mlp", "gelu_tanh", 8192, 1152, 4608),  # DiT-XL
    Dense("mlp", "relu", 8192, 2048, 8192),  # OPT-1.3B
    Dense("mlp", "gelu", 4096, 4096, 16384),  # Pythia-6.9B
    Dense("gated_mlp", "gelu", 8192, 768, 1152),  # ModernBERT
    Dense("gated_mlp", "silu", 8192, 1024, 3072),  # Qwen3-0.6B
    Dense("gated_mlp", "gelu_tanh", 8192, 1152, 6912),  # Gemma 3 1B
    Dense("gated_mlp", "silu", 8192, 2048, 8192),  # Llama 3.2 1B
    Dense("gated_mlp", "silu", 4096, 4096, 14336),  # Llama 3 8B
)
MIXTURES = tuple(
    Mixture(*shape, is_skewed)
    for shape in (
        (8192, 2048, 768, 128, 8),  # Qwen3-30B-A3B
        (8192, 2048, 1024, 64, 8),  # OLMoE
        (8192, 2048, 5632, 8, 2),  # Mixtral's form, at half its width
    )
    for is_skewed in (False, True)
)
# Tokens, their width, the layers' widths, and whether those have biases and float32 weights, as under autocast.
LINEARS = (
    (768, 768, (768,), True),  # Whisper's decoder
    (8192, 768, (768,), True),  # BERT
    (8192, 768, (768, 768, 768), True),
    (12608, 768, (2304,), True),  # ViT-B
    (8192, 1152, (1024, 256, 256), False),  # Gemma 3 1B
    (8192, 2048, (1024,), False),  # Qwen3-0.6B
    (8192, 2048, (2048, 512, 512), False),  # Llama 3.2 1B
    (4096, 4096, (4096, 1024, 1024), False),  # Llama 3 8B
)
CPU_DENSE = (Dense("mlp", "gelu", 512, 768, 3072), Dense("gated_mlp", "silu", 512, 576, 1536))
CPU_MIXTURES = (Mixture(512, 512, 256, 32, 4), Mixture(512, 512, 1024, 8, 2))


def dense_arguments(row: Dense, make: Maker, shape: Extents) -> Arguments:
    first, second = (functools.partial(weight, make, *each) for each in (row[:2:-1], row[3:]))
    if row.op == "gated_mlp":
        return {"x": make.normal(shape), "gate": first(), "up": first(), "down": second(), "act": row.act}
    biases = {"b1": make.normal((row.inner,)), "b2": make.normal((row.width,))}
    return {
        "x": make.normal(shape),
        "w1": first(),
        "b1": biases["b1"],
        "w2": second(),
        "b2": biases["b2"],
        "act": row.act,
    }


def bare_matmuls(host: Host, row: Dense, dtype: str) -> Step:
    """The six products, or nine with a gate, and nothing between them."""

    def random(*shape: int) -> Tensor:
        tensor: Tensor = host.random(shape, getattr(torch, dtype))
        return tensor

    x, grad_y, second = random(row.tokens, row.width), random(row.tokens, row.width), random(row.width, row.inner)
    firsts = [random(row.inner, row.width) for _ in range(2 if row.op == "gated_mlp" else 1)]

    def step() -> Any:
        hidden = [x @ first.T for first in firsts]
        y, grad_hidden, grad_second = hidden[0] @ second.T, grad_y @ second, grad_y.T @ hidden[0]
        return y, grad_second, [(grad_hidden @ first, grad_hidden.T @ x) for first in firsts]

    return step


def dense_contest(host: Host, row: Dense, dtype: str) -> Contest:
    example = replace(FORMULAS[row.op].timed_example, arguments=functools.partial(dense_arguments, row))
    label = f"{row.op} {row.act}", shape_text(row[2:])
    contest = op_contest(
        host, row.op, row[2:4], dtype, {"eager": eager, "compile": compiled(eager)}, False, example, label
    )
    return contest._replace(
        entrants=lambda: [*contest.entrants(), Entrant("matmuls", bare_matmuls(host, row, dtype))],
        rest_seconds=REST_SECONDS,
    )


def linears_contest(host: Host, tokens: int, width: int, outers: Extents, is_mixed: bool) -> Contest:
    def arguments(make: Maker, shape: Extents) -> Arguments:
        given = {"x": make.normal(shape)}
        for at, outer in enumerate(outers, 1):
            given[f"w{at}"] = make.normal((outer, width), "float32" if is_mixed else None, std=width**-0.5)
            given[f"b{at}"] = make.normal((outer,), "float32") if is_mixed else None
        return given

    def casting(trial: Trial, given: Arguments) -> Step:
        layers = [(given[f"w{at}"], given[f"b{at}"]) for at in range(1, len(outers) + 1)]
        return lambda: tuple(linear(trial.stock, given["x"], *layer, False) for layer in layers)

    example = replace(FORMULAS["linears"].timed_example, arguments=arguments)
    label = "linears" + " with float32 parameters" * is_mixed, f"{tokens}x{width}x{'+'.join(map(str, outers))}"
    peers = {"eager": casting, "compile": compiled(casting)}
    contest = op_contest(host, "linears", (tokens, width), host.usual_dtype, peers, False, example, label)
    return contest._replace(rest_seconds=REST_SECONDS)


def expert_arguments(row: Mixture, make: Any, shape: Extents) -> Arguments:
    """With a skew, each expert's logit has a normal bias of its own. The busiest then has several times its share."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(row.tokens, row.experts, generator=generator)
    scores, ids = (logits + row.is_skewed * torch.randn(row.experts, generator=generator)).topk(row.top_k)
    x = make.normal(shape)
    w1, w2 = weight(make, row.experts, 2 * row.inner, row.width), weight(make, row.experts, row.width, row.inner)
    return {
        "x": x,
        "w1": w1,
        "w2": w2,
        "topk_weights": scores.softmax(-1).to(x).requires_grad_(),
        "topk_ids": ids.to(x.device),
    }


def transformers(trial: Trial, given: Arguments) -> Step:
    """Its default, PyTorch's grouped matmul."""
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, width, inner = given["w2"].shape
    sizes = {"hidden_size": width, "moe_intermediate_size": inner, "num_experts": experts}
    with torch.device("meta"):
        layer = Qwen3MoeExperts(Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))
    layer._parameters.update(gate_up_proj=given["w1"], down_proj=given["w2"])
    return lambda: layer(given["x"], given["topk_ids"], given["topk_weights"])


def liger(trial: Trial, given: Arguments) -> Step | None:
    """It tunes its kernels for each shape, so it counts as compiled."""
    if not (trial.host.compiles and trial.host.device == "cuda" and importlib.util.find_spec("liger_kernel")):
        return None
    function, ids = importlib.import_module("liger_kernel.ops").LigerFusedMoEFunction, given["topk_ids"].int()
    return lambda: function.apply(given["x"], given["w1"], given["w2"], ids, given["topk_weights"])


def scattermoe(trial: Trial, given: Arguments) -> Step | None:
    if not (trial.host.device == "cuda" and importlib.util.find_spec("scattermoe")):
        return None
    library = importlib.import_module("scattermoe.parallel_experts")
    x, w1, w2, ids = (given[name] for name in ("x", "w1", "w2", "topk_ids"))

    def step() -> Any:
        order = library.flatten_sort_count(ids, len(w1))
        gate, up = library.parallel_linear(x, w1.mT, ids.shape[1], *order, grouped_out=True).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up
        return library.parallel_linear(hidden, w2.mT, 1, *order, gates=given["topk_weights"], grouped_in=True)

    return step


def expert_contest(host: Host, row: Mixture, dtype: str, peers: dict[str, Peer]) -> Contest:
    example = replace(
        float_experts.EXAMPLE,
        arguments=functools.partial(expert_arguments, row),
        for_peers=lambda stock, given: {"topk_ids": routes_of(given["topk_ids"], row.experts)},
        peers_synchronize=True,
    )
    label = "fused_experts", f"{shape_text(row[:3])} top {row.top_k} of {row.experts}{' skewed' * row.is_skewed}"
    return op_contest(host, "fused_experts", row[:2], dtype, peers, False, example, label)._replace(
        rest_seconds=REST_SECONDS
    )


def mlps(host: Host) -> Iterator[Contest]:
    yield from (dense_contest(host, row, host.usual_dtype) for row in DENSE)
    yield from (linears_contest(host, *row) for row in LINEARS)


def experts(host: Host) -> Iterator[Contest]:
    peers: dict[str, Peer] = {"transformers": transformers, "liger": liger, "scattermoe": scattermoe}
    return (expert_contest(host, row, host.usual_dtype, peers) for row in MIXTURES)


def mlps_cpu(host: Host) -> Iterator[Contest]:
    for dtype in ("float32", "bfloat16"):
        yield from (dense_contest(host, row, dtype)._replace(rest_seconds=0) for row in CPU_DENSE)
        peers: dict[str, Peer] = {"eager": eager, "transformers": transformers}
        yield from (expert_contest(host, row, dtype, peers)._replace(rest_seconds=0) for row in CPU_MIXTURES)
