"""cross_entropy, linear_cross_entropy and moe_route, forward plus backward, at 8,192 tokens on a GPU."""

import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from lightop._core.formula import Arguments, Extents
from lightop._ops import FORMULAS
from lightop._tools.bench.contests import Peer, eager, op_contest, ours, shape_text
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant
from lightop._tools.bench.torch_host import compiled
from lightop._tools.bench.trial import Trial

TOKENS = {"cuda": 8192, "cpu": 512}
CLASSES = {"cuda": (32000, 50257, 128256, 262144), "cpu": (1000, 32000, 128256)}
# Width and classes.
HEADS = {
    "cuda": ((1024, 151936), (1152, 262144), (2048, 128256), (2560, 151936), (4096, 32000), (4096, 128256)),
    "cpu": ((576, 49152), (1024, 32000)),
}
EXPERTS = (8, 128, 256)


def _liger(trial: Trial, given: Arguments) -> Step | None:
    if trial.host.device != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return None
    functional, targets = importlib.import_module("liger_kernel.transformers.functional"), given["targets"].long()
    if "logits" in given:  # it writes the gradient over them
        return lambda: functional.liger_cross_entropy(given["logits"], targets)
    wide = trial.stock.library.float32
    return lambda: functional.liger_fused_linear_cross_entropy(given["x"], given["weight"], targets, accum_dtype=wide)


def _matmuls(x: Any, weight: Any) -> Any:
    logits = x @ weight.T
    return logits @ weight, logits.T @ x


def _loss(host: Host, op: str, shape: Extents) -> Contest:
    """The float64 formula would not fit in memory, so these rows have no error."""
    formula, dtype = FORMULAS[op], host.usual_dtype
    peers: dict[str, Peer] = {"lightop": ours, "eager": eager, "compile": compiled(eager), "liger": _liger}

    def entrants() -> list[Entrant]:
        trial, found = Trial(host, formula, formula.timed_example, shape, dtype), []
        given = trial.arguments(reduction="mean")
        leaves = [each for each in given.values() if getattr(each, "requires_grad", False)]
        floor = 3 * leaves[0].nbytes if op == "cross_entropy" else None
        for name, peer in peers.items():
            if forward := peer(trial, given):

                def step(forward: Step = forward) -> Any:
                    return host.library.autograd.grad(forward(), leaves)

                # Liger reads its count of targets on the host.
                found.append(Entrant(name, step, floor_bytes=floor, is_captured=name != "liger"))
        operands = [each.detach() for each in leaves]
        return found + [Entrant("its three matmuls", lambda: _matmuls(*operands))] * (op != "cross_entropy")

    return Contest(op, shape_text(shape), dtype, entrants)


def _router(host: Host, experts: int) -> Contest:
    example = FORMULAS["moe_route"].examples[1 if experts == max(EXPERTS) else 0]
    return op_contest(host, "moe_route", (TOKENS["cuda"], experts), "float32", ["eager", "compile"], example=example)


def language_losses(host: Host) -> Iterator[Contest]:
    tokens = TOKENS[host.device]
    yield from (_loss(host, "cross_entropy", (tokens, classes)) for classes in CLASSES[host.device])
    yield from (_loss(host, "linear_cross_entropy", (tokens, *head)) for head in HEADS[host.device])
    yield from (_router(host, experts) for experts in EXPERTS)
