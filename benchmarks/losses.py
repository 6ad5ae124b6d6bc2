"""loss_ctc and loss_rnnt on a GPU, forward plus backward from raw logits, against the floor and the peers.

Usage: python benchmarks/losses.py [CSV_FILE]
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torchaudio.functional import rnnt_loss

import lightop.torch
from lightop._core.table import aligned
from lightop._tools.bench import report, runner
from lightop._tools.bench.host import Host

Loss = Callable[[Tensor], Tensor]

# Frames, samples, classes and labels.
CTC = ((120, 60, 240, 30), (800, 32, 5000, 150), (1500, 16, 29, 250))
# Samples, frames, positions and classes.
RNNT = (
    ((10, 30, 21, 4000), torch.float32),
    ((16, 250, 61, 1024), torch.float32),
    ((32, 250, 61, 1025), torch.bfloat16),
    ((32, 400, 81, 500), torch.float16),
    ((32, 600, 151, 128), torch.float32),
    ((64, 800, 201, 29), torch.float32),
)


def lengths(samples: int, value: int) -> Tensor:
    return torch.full((samples,), value, dtype=torch.int32, device="cuda")


def compare(host: Host, op: str, logits: Tensor, losses: dict[str, Loss], exact: Tensor) -> list[runner.Row]:
    """Only lightop's can be captured in a graph, so only it has a GPU time. The error is the gradient's."""

    def gradient(loss: Loss) -> Tensor:
        return torch.autograd.grad(loss(logits), logits)[0]

    steps = {name: functools.partial(gradient, loss) for name, loss in losses.items()}
    shape, dtype = "x".join(map(str, logits.shape)), str(logits.dtype).removeprefix("torch.")
    floor = 3 * logits.nbytes / host.bytes_per_second
    rows = []
    for (name, step), wall in zip(steps.items(), host.wall_seconds(list(steps.values())), strict=True):
        error = ((step() - exact).abs().max() / exact.abs().max()).item()
        gpu = host.gpu_seconds(step) if name == "lightop" else None
        rows.append(runner.make_row(host, op, shape, dtype, name, gpu, wall, floor, error))
    return rows


def ctc(host: Host, frames: int, samples: int, classes: int, labels: int) -> list[runner.Row]:
    """Each contender has its targets and lengths where it likes them."""
    logits = torch.randn(frames, samples, classes, device="cuda", requires_grad=True)
    targets = torch.randint(1, classes, (samples, labels), device="cuda")
    on_device, on_host = (lengths(samples, frames), lengths(samples, labels)), ([frames] * samples, [labels] * samples)
    flat = targets.int().cpu().flatten()

    def native(x: Tensor) -> Tensor:
        return functional.ctc_loss(x.log_softmax(-1), targets, *on_host, reduction="sum")  # type: ignore[arg-type]

    losses: dict[str, Loss] = {
        "lightop": lambda x: lightop.torch.loss_ctc(x, targets, *on_device, reduction="sum"),
        "eager": native,
        "cudnn": lambda x: torch._cudnn_ctc_loss(x.log_softmax(-1), flat, *on_host, 0, True, False)[0].sum(),
    }
    return compare(host, "loss_ctc", logits, losses, torch.autograd.grad(native(logits.double()), logits)[0])


def rnnt_in_float64(logits: Tensor, targets: Tensor) -> Tensor:
    """For full-length samples. Along a frame, the recursion is a cumulative log-sum."""
    wide = logits.double()
    norms = wide.logsumexp(-1)
    blanks = wide[..., 0] - norms
    chosen = targets.long()[:, None, :, None].expand(-1, logits.shape[1], -1, 1)
    climbs = functional.pad((wide[:, :, :-1].gather(-1, chosen)[..., 0] - norms[:, :, :-1]).cumsum(-1), (1, 0))
    leaving = None
    for blank, climb in zip(blanks.unbind(1), climbs.unbind(1), strict=True):
        leaving = (climb if leaving is None else climb + (leaving - climb).logcumsumexp(-1)) + blank
    assert leaving is not None
    return -leaving[:, -1].sum()


def rnnt(host: Host, shape: tuple[int, int, int, int], dtype: torch.dtype) -> list[runner.Row]:
    samples, frames, positions, classes = shape
    logits = torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
    targets = torch.randint(1, classes, (samples, positions - 1), device="cuda", dtype=torch.int32)
    rest = targets, lengths(samples, frames), lengths(samples, positions - 1)
    losses: dict[str, Loss] = {"lightop": lambda x: lightop.torch.loss_rnnt(x, *rest, blank=0, reduction="sum")}
    if dtype != torch.bfloat16:
        losses["torchaudio"] = lambda x: rnnt_loss(x, *rest, blank=0, reduction="sum")
    copy = logits.detach().float().requires_grad_()
    return compare(host, "loss_rnnt", logits, losses, torch.autograd.grad(rnnt_in_float64(copy, targets), copy)[0])


def main() -> None:
    host = runner.make_host("torch", "cuda")
    groups = [ctc(host, *problem) for problem in CTC] + [rnnt(host, *problem) for problem in RNNT]
    lines = [["op", "shape", "dtype", "GPU us", "wall us", "/ floor", "error", "wall vs peers (their error)"]]
    for ours, *peers in groups:
        times = f"{ours.time_us:.0f}", f"{ours.wall_us:.0f}", f"{ours.wall_us / ours.floor_us:.2f}"
        gains = (f"{peer.contender} {peer.wall_us / ours.wall_us:.2f} ({peer.max_error:.0e})" for peer in peers)
        lines.append([ours.op, ours.shape, ours.dtype, *times, f"{ours.max_error:.0e}", ", ".join(gains)])
    print(f"On {groups[0][0].device}\n{aligned(lines, text_columns=3)}")
    for path in sys.argv[1:]:
        report.write_csv(groups, Path(path))


if __name__ == "__main__":
    main()
