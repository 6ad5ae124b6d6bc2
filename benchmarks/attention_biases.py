"""T5's attention, forward plus backward with dropout, against the formula written out and against PyTorch's SDPA.

The position bias is trainable: either dense, [1, H, S, S], or relative, [H, 2S - 1], which the peers expand.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from lightop._core.formula import Arguments, Extents, Maker
from lightop._ops import FORMULAS
from lightop._tools.bench.contests import composed, eager, op_contest, shape_text
from lightop._tools.bench.host import Host
from lightop._tools.bench.runner import Contest
from lightop._tools.bench.torch_host import compiled

# B, H, S and D.
SHAPES = (
    *((8, 12, 512, 64), (8, 12, 1024, 64), (8, 12, 2048, 64)),
    *((8, 12, 777, 64), (8, 12, 1024, 32), (8, 12, 1024, 128)),
)
PEERS = {"eager": composed, "sdpa": eager, "compile": compiled(composed)}


def contest(host: Host, shape: Extents, kind: str) -> Contest:
    batch, heads, length, depth = shape
    name, bias = ("bias", (1, heads, length, length)) if kind == "dense" else ("relative_bias", (heads, 2 * length - 1))

    def arguments(make: Maker, _: Extents) -> Arguments:
        q, k, v = (make.normal((batch, length, heads, depth)) for _ in range(3))
        q = host.leaf(q.detach() * depth**-0.5)
        return {"q": q, "k": k, "v": v, name: make.normal(bias), "layout": "BSHD", "scale": 1.0}

    def floor(_: Extents, float_bytes: int) -> float:
        return (12 * math.prod(shape) + 3 * math.prod(bias)) * float_bytes

    example = replace(FORMULAS["attention"].timed_example, arguments=arguments, floor=floor)
    label = f"attention {kind} bias", shape_text(shape)
    return op_contest(host, "attention", shape, "bfloat16", PEERS, example=example, label=label)


def attention_biases(host: Host) -> Iterator[Contest]:
    return (contest(host, shape, kind) for kind in ("dense", "relative") for shape in SHAPES)
