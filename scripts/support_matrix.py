"""Writes docs/support.md from the ops' declarations and the teller's verdicts.

Only a build with CUDA kernels can give the verdicts for CUDA, though it needs no GPU. Any other keeps that section as
it is. To ask the library that `make cuda` built, pass its path: build/sm_90/liblightop.so.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from lightop import teller
from lightop._core import abi
from lightop._core.declaration import ANY_DTYPE, FLOATS, Op
from lightop._ops import FORWARD_OPS, OP_FORMULAS, OPS

PAGE = Path(__file__).parents[1] / "docs" / "support.md"

HEAD = """\
# Support matrix

<!-- Written by scripts/support_matrix.py. Edit that and run it again. -->

Every op is in PyTorch, Paddle, OneFlow and the C ABI, with a CPU, a CUDA and a [HIP](hip.md) kernel. The README's
[limits](../README.md#limits) say which of those have been run.

## Dtypes and gradients

These are the [native ops](c.md#the-ops) that the [functions](reference.md) call. "Floats" are float32, float16 and
bfloat16. Double backward is [PyTorch's alone](torch.md#transforms). To see what an op keeps for backward, look up the
inputs of `<op>_backward` in `lightop ops`.
"""
VERDICTS = """\
## What the teller says

The teller says whether lightop has a kernel for a call, and whether it should beat the framework's own operators.
If not, the inference passes leave the call alone, and attention, convolution, LoRA and the feed-forward blocks use
those operators instead. To ask it yourself, call `lightop.teller.layernorm(x_shape, dtype=..., device=...)`,
`.rmsnorm` or `.conv2d`. The answer is a `Verdict(supported, profitable, reason)`.

The CUDA table is for any card. On Hopper, attention is also fast with 16-bit heads of 256.
"""
CUDA_HEADING = "### On CUDA\n"

Probe = Callable[..., teller.Verdict]  # takes a dtype and a device


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def names(items: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in items)


def declared(op: Op) -> tuple[str, str]:
    dtypes = op.inputs[0].dtypes
    first = {FLOATS: "Floats", ANY_DTYPE: "[Any](operators.md#permute)"}.get(dtypes, ", ".join(dtypes))
    if op.backward is None:
        return first, "None"
    return first, "Backward and double backward" if op.name in OP_FORMULAS and op.is_restorable else "Backward"


def declarations() -> str:
    alike: dict[tuple[str, str], list[str]] = {}
    for op in FORWARD_OPS:
        alike.setdefault(declared(op), []).append(op.name)
    return table(("First input", "Gradients", "Ops"), [(*cells, names(ops)) for cells, ops in alike.items()])


def attention(head_size: int, *, dtype: str, device: str) -> teller.Verdict:
    operand = abi.TensorType((8, 512, 12, head_size), dtype)
    verdict = abi.tell(OPS["attention_bshd"], [operand] * 3, {"p": 0.0}, device)
    return teller.Verdict(bool(verdict.supported), bool(verdict.profitable), verdict.reason.decode())


def convolution(ins: int, outs: int, taps: int, groups: int = 1, size: int = 56) -> Probe:
    shapes = (1, size, size, ins), (outs, ins // groups, taps, taps)
    return functools.partial(teller.conv2d, *shapes, padding="same", groups=groups, data_format="NHWC")


PROBES: dict[str, Probe] = {
    "Layer norm, rows of 768": functools.partial(teller.layernorm, (4096, 768)),
    "Layer norm without gradients, 4,096 rows of 32": functools.partial(teller.layernorm, (4096, 32)),
    "Attention, heads of 128": functools.partial(attention, 128),
    "Attention, heads of 256": functools.partial(attention, 256),
    "Convolution, 3x3, 64 to 64 channels": convolution(64, 64, 3),
    "The same on 49 pixels": convolution(64, 64, 3, size=7),
    "Convolution, 3x3, 3 to 64 channels": convolution(3, 64, 3),
    "Convolution in 4 groups": convolution(64, 64, 3, groups=4),
    "Depthwise, 5x5": convolution(64, 64, 5, groups=64),
    "Depthwise, 7x7": convolution(64, 64, 7, groups=64),
    "Depthwise, 31x31": convolution(64, 64, 31, groups=64),
    "Any convolution with channels outermost": functools.partial(teller.conv2d, (1, 64, 56, 56), (64, 64, 3, 3)),
}


def verdicts(device: str) -> str:
    rows = []
    for call, probe in PROBES.items():
        fast = tuple(dtype for dtype in FLOATS if probe(dtype=dtype, device=device).profitable)
        rows.append((call, "Floats" if fast == FLOATS else ", ".join(fast) or "None"))
    return table(("Call", "Fast in"), rows)


def contents() -> str:
    has_cuda = teller.layernorm([None], dtype="float32", device="cuda").supported
    cuda = verdicts("cuda") if has_cuda else PAGE.read_text().partition(CUDA_HEADING)[2].lstrip()
    return "\n".join([HEAD, declarations(), VERDICTS, "### On the CPU\n", verdicts("cpu"), CUDA_HEADING, cuda])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        abi.LIBRARY_PATH = Path(sys.argv[1]).absolute()
    PAGE.write_text(contents())
