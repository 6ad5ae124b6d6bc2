"""Tables for einsum, and for permute, which makes its copies."""

from collections.abc import Iterator
from typing import Any

from lightop._core.formula import Arguments, Example, Extents, Maker
from lightop._tools.bench.contests import eager, op_contest, ours, shape_text
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest
from lightop._tools.bench.trial import Trial

# The first axis is cut to an eighth on the CPU.
PERMUTATIONS = (
    ((32, 320, 64, 64), (0, 2, 3, 1), "bfloat16"),
    ((32, 64, 64, 320), (0, 3, 1, 2), "bfloat16"),
    ((8192, 8192), (1, 0), "float32"),
    ((8192, 8192), (1, 0), "uint8"),
    ((8191, 8193), (1, 0), "bfloat16"),
    ((4096, 4100), (1, 0), "float64"),
    ((512, 512, 128), (2, 0, 1), "bfloat16"),
    ((512, 512, 128), (1, 0, 2), "bfloat16"),
    ((32, 1024, 16, 64), (0, 2, 1, 3), "bfloat16"),
    ((256, 197, 768), (0, 2, 1), "bfloat16"),
    ((8, 14, 320, 36, 64), (0, 3, 4, 1, 2), "float16"),
    ((128, 3, 224, 224), (0, 2, 3, 1), "float32"),
    ((512, 224, 224, 3), (0, 3, 1, 2), "uint8"),
    ((64, 64, 2, 2, 56, 56), (0, 1, 4, 2, 5, 3), "bfloat16"),
    ((16, *(4,) * 10), (7, 2, 10, 0, 5, 9, 3, 8, 1, 6, 4), "float32"),
)
# AlphaFold at its fine-tuning crop of 384 residues, with 128 sequences. Attention as in mT5-base, at 512 tokens.
EQUATIONS = (
    ("bikc,bjkc->bijc", (1, 384, 384, 128), (1, 384, 384, 128)),  # triangle update, outgoing
    ("bkjc,bkic->bijc", (1, 384, 384, 128), (1, 384, 384, 128)),  # triangle update, incoming
    ("acb,ade->dceb", (128, 32, 384), (128, 384, 32)),  # outer product mean
    ("dceb,cef->dbf", (384, 32, 32, 384), (32, 32, 128)),  # outer product projection
    ("qkc,ch->hqk", (384, 384, 128), (128, 8)),  # pair bias
    ("bqa,ahc->bqhc", (128, 384, 256), (256, 8, 32)),  # MSA projection
    ("bqhc,bkhc->bhqk", (128, 384, 8, 32), (128, 384, 8, 32)),  # MSA row scores
    ("bhqk,bkhc->bqhc", (128, 8, 384, 384), (128, 384, 8, 32)),  # MSA row values
    ("bqhc,hco->bqo", (128, 384, 8, 32), (8, 32, 256)),  # MSA output
    ("bqhd,bkhd->bhqk", (8, 512, 12, 64), (8, 512, 12, 64)),  # attention scores
    ("bhqk,bkhd->bqhd", (8, 12, 512, 512), (8, 512, 12, 64)),  # attention values
    ("bhid,bhjd->bhij", (8, 12, 512, 64), (8, 12, 512, 64)),  # attention scores, heads first
    ("bhqd,hdm->bqm", (8, 12, 512, 64), (12, 64, 768)),  # attention output, heads first
)
# AlphaFold at 96 residues, with 32 sequences. Attention as in mT5-base, at 256 tokens. The last three time the host.
CPU_EQUATIONS: tuple[tuple[Any, ...], ...] = (
    ("bikc,bjkc->bijc", (1, 96, 96, 128), (1, 96, 96, 128)),
    ("bkjc,bkic->bijc", (1, 96, 96, 128), (1, 96, 96, 128)),
    ("acb,ade->dceb", (32, 32, 64), (32, 64, 32)),
    ("dceb,cef->dbf", (64, 32, 32, 64), (32, 32, 128)),
    ("qkc,ch->hqk", (96, 96, 128), (128, 8)),
    ("bqa,ahc->bqhc", (32, 96, 256), (256, 8, 32)),
    ("bqhc,bkhc->bhqk", (32, 96, 8, 32), (32, 96, 8, 32)),
    ("bhqk,bkhc->bqhc", (32, 8, 96, 96), (32, 96, 8, 32)),
    ("bqhc,hco->bqo", (32, 96, 8, 32), (8, 32, 256)),
    ("bqhd,bkhd->bhqk", (2, 256, 12, 64), (2, 256, 12, 64)),
    ("bhqk,bkhd->bqhd", (2, 12, 256, 256), (2, 256, 12, 64)),
    ("bhid,bhjd->bhij", (2, 12, 256, 64), (2, 12, 256, 64)),
    ("bhqd,hdm->bqm", (2, 12, 256, 64), (12, 64, 768)),
    ("ij->ji", (1024, 1024)),
    ("ij,jk->ik", (8, 8), (8, 8)),
    ("bqhd,bkhd->bhqk", (2, 8, 4, 8), (2, 8, 4, 8)),
    ("bhqk,bkhd->bqhd", (2, 4, 8, 8), (2, 8, 4, 8)),
)


def permute(host: Host) -> Iterator[Contest]:
    """Forward only."""

    def contest(shape: Extents, dims: Extents, dtype: str) -> Contest:
        def arguments(make: Maker, shape: Extents) -> Arguments:
            return {"x": make.stock.cast(make.constant(shape, "float32").abs() * 16, make.dtype), "dims": dims}

        label = "permute", f"{shape_text(shape)} to {' '.join(map(str, dims))}"
        return op_contest(
            host, "permute", None, dtype, {"eager": eager}, example=Example(arguments, shape), label=label
        )

    for (first, *rest), dims, dtype in PERMUTATIONS:
        yield contest((first // 8 if host.device == "cpu" else first, *rest), dims, dtype)


def made_dense(trial: Trial, arguments: Arguments) -> Step | None:
    """Where only the framework's result is a view."""
    stock = eager(trial, arguments)
    is_only_view = ours(trial, arguments)().is_contiguous() and not stock().is_contiguous()
    return (lambda: stock().contiguous()) if is_only_view else None


def contraction(host: Host, equation: str, *shapes: Any, backward: bool = False, dense: bool = False) -> Contest:
    def arguments(make: Maker, _: Extents) -> Arguments:
        return {"equation": equation, "operands": tuple(map(make.normal if backward else make.constant, shapes))}

    peers = {"eager": eager, **({"eager, made dense": made_dense} if dense else {})}
    label = f"einsum {equation}", shape_text(*shapes)
    return op_contest(host, "einsum", peers=peers, example=Example(arguments, shapes[0]), label=label)


def einsum(host: Host) -> Iterator[Contest]:
    return (contraction(host, *row) for row in EQUATIONS)


def einsum_backward(host: Host) -> Iterator[Contest]:
    return (contraction(host, *row, backward=True) for row in EQUATIONS)


def einsum_cpu(host: Host) -> Iterator[Contest]:
    return (contraction(host, *row, dense=True) for row in CPU_EQUATIONS)
