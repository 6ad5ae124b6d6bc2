"""loss_ctc and loss_rnnt, forward plus backward from raw logits, with every sample at the full lengths."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lightop._core.formula import Arguments, Extents, Maker
from lightop._ops import FORMULAS
from lightop._ops.lattice.common import full_samples
from lightop._tools.bench.contests import Peer, eager, op_contest
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest
from lightop._tools.bench.trial import Trial

# Frames, samples, classes and labels.
CTC = ((120, 60, 240, 30), (800, 32, 5000, 150), (1500, 16, 29, 250))
CPU_CTC = ((120, 60, 240, 30), (400, 16, 29, 100), (200, 8, 5000, 40), (2000, 4, 29, 400), (32, 64, 37, 5))
# Samples, frames, positions and classes.
RNNT = (
    ((10, 30, 21, 4000), "float32"),
    ((16, 250, 61, 1024), "float32"),
    ((32, 250, 61, 1025), "bfloat16"),
    ((32, 400, 81, 500), "float16"),
    ((32, 600, 151, 128), "float32"),
    ((64, 800, 201, 29), "float32"),
)
CPU_RNNT = ((10, 30, 21, 4000), (4, 100, 31, 128), (8, 200, 51, 29))


# Each peer has its targets and lengths where it likes them.
def native(trial: Trial, given: Arguments) -> Step:
    loss, logits = trial.stock.functional.ctc_loss, given["logits"]
    integers = given["targets"].long(), given["logit_lengths"].tolist(), given["target_lengths"].tolist()
    return lambda: loss(logits.log_softmax(-1), *integers, reduction="sum")


def cudnn(trial: Trial, given: Arguments) -> Step | None:
    loss, logits = trial.stock.library._cudnn_ctc_loss, given["logits"]
    integers = given["targets"].cpu().flatten(), given["logit_lengths"].tolist(), given["target_lengths"].tolist()
    return (lambda: loss(logits.log_softmax(-1), *integers, 0, True, False)[0].sum()) if logits.is_cuda else None


def torchaudio(trial: Trial, given: Arguments) -> Step | None:
    loss = importlib.import_module("torchaudio.functional").rnnt_loss
    return None if trial.dtype == trial.stock.library.bfloat16 else lambda: loss(**given)


def contest(host: Host, op: str, shape: Extents, lengths: Extents, dtype: str, peers: Mapping[str, Peer]) -> Contest:
    """`lengths` are the samples, frames and labels."""

    def arguments(make: Maker, shape: Extents) -> Arguments:
        return full_samples(make, shape, *lengths) | {"reduction": "sum"}

    return op_contest(host, op, shape, dtype, peers, example=replace(FORMULAS[op].timed_example, arguments=arguments))


def ctc(host: Host, row: Extents, peers: Mapping[str, Peer]) -> Contest:
    return contest(host, "loss_ctc", row[:3], (row[1], row[0], row[3]), "float32", peers)


def rnnt(host: Host, shape: Extents, dtype: str, peers: Mapping[str, Peer]) -> Contest:
    return contest(host, "loss_rnnt", shape, (shape[0], shape[1], shape[2] - 1), dtype, peers)


def losses(host: Host) -> Iterator[Contest]:
    yield from (ctc(host, row, {"eager": native, "cudnn": cudnn}) for row in CTC)
    yield from (rnnt(host, shape, dtype, {"torchaudio": torchaudio}) for shape, dtype in RNNT)


def losses_cpu(host: Host) -> Iterator[Contest]:
    """CTC against PyTorch's, and RNN-T against Paddle's."""
    if host.framework == "torch":
        return (ctc(host, row, {"eager": eager}) for row in CPU_CTC)
    return (rnnt(host, shape, "float32", {"eager": eager}) for shape in CPU_RNNT)
