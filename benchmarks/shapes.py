"""Tables of shapes for the ops' own examples, forward plus backward."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lightop._ops import FORMULAS
from lightop._tools.bench.contests import op_contest, shape_text
from lightop._tools.bench.host import Host
from lightop._tools.bench.runner import Contest

ROW_NORMS = (
    *("layernorm", "ln_dropout", "ln_add_dropout", "ln_add_dropout_bias", "ln_droppath"),
    *("rmsnorm", "rn_dropout", "rn_add_dropout", "rn_add_dropout_bias"),
)
# Those in the table of the Lightop library for DCU cards, whose shapes are these ops' own.
PUBLISHED = (
    *ROW_NORMS,
    *("droppath", "add_dropout", "bias_dropout_add", "bias_gelu", "bias_swiglu"),
    *("softmax", "scale_mask_softmax_dropout", "groupnorm", "celu_gn", "gn_silu", "bn_relu"),
)

BYTES_MOVED = 256 << 20
MODEL_WIDTHS = (96, 192, 384, 768, 1024, 1280, 2048, 2560, 3072, 4096, 5120, 7168, 8192, 10240, 12288, 16384)
AWKWARD_WIDTHS = (100, 520, 1000, 4097, 9000)
SAMPLES = 16

# With how many tensors of its input's size each one moves.
ELEMENTWISE = dict(droppath=4, add_dropout=5, bias_dropout_add=5, bias_gelu=5, bias_swiglu=4, swiglu=8, geglu=8)
WIDTHS = (768, 4096, 22016, 1002)
KEYS = (128, 197, 512, 1000, 4096, 32000, 50257, 131072)
ATTENTION_SHAPES = (
    *((128, 16, 128, 128), (16, 12, 384, 384), (8, 16, 1024, 1024), (1, 4, 4096, 4096)),
    *((1, 16, 64, 32768), (1, 16, 16, 131072), (64, 12, 197, 197), (8, 12, 577, 577)),
)
IMAGE_SHAPES = {  # a diffusion model's, and a ResNet's
    "gn_silu": ((16, 320, 64, 64), (16, 640, 32, 32), (16, 1280, 16, 16), (4, 256, 256, 256), (1, 128, 1024, 1024)),
    "bn_relu": ((128, 64, 112, 112), (128, 256, 56, 56), (128, 512, 28, 28), (128, 1024, 14, 14), (128, 2048, 7, 7)),
}

OTHER_ELEMENTWISE = ("bias_act", "bias_relu", "glu", "bias_glu", "modulate", "gate_add", "scale_add", "add_droppath")
LONE_ACTIVATIONS = (("gelu", (8192, 3072)), ("mish", (8192, 3072)), ("gelu", (512, 512)))

ODD_ROWS = ((8191, 771), (4099, 5003), (400000, 33), (200, 100003), (1, 1, 4096), (10, 4096, 4096))
ODD_IMAGES = ((16, 96, 57, 57), (32, 34, 35, 35), (1, 320, 64, 64), (160, 320, 64, 64))
UNTUNED = {
    **dict.fromkeys(("layernorm", "rn_add_dropout", "bias_dropout_add", "bias_gelu", "swiglu", "softmax"), ODD_ROWS),
    "bias_swiglu": ((8191, 1542), (4099, 10006), (1, 1, 22016), (10, 2048, 11008)),
    "droppath": ((127, 197, 771), (1, 3136, 96), (1280, 3136, 96)),
    "scale_mask_softmax_dropout": ((512, 6, 49, 49), (16, 8, 4096, 77), (1, 32, 1, 1031), (20, 8, 1024, 1024)),
    **dict.fromkeys(IMAGE_SHAPES, ODD_IMAGES),
    "conv2d_bias_act": ((16, 57, 57, 72), (1, 56, 56, 64), (1, 7, 7, 512), (320, 56, 56, 64)),
    "loss_ctc": ((333, 17, 1001), (500, 1, 29), (120, 600, 240)),
    "loss_rnnt": ((7, 211, 43, 501), (1, 250, 61, 1024), (100, 30, 21, 4000)),
    "gemm_w8a8": ((777, 1000, 3000), (17, 4096, 4096), (20480, 4096, 4096)),
}


def rows(tensors: int, width: int) -> int:
    """So many that a step in bfloat16 moves BYTES_MOVED."""
    return math.ceil(BYTES_MOVED / (2 * tensors * width))


def lightop_table(host: Host) -> Iterator[Contest]:
    return (op_contest(host, op) for op in PUBLISHED)


def row_norm_widths(host: Host) -> Iterator[Contest]:
    """Against the floor alone."""
    for width in MODEL_WIDTHS + AWKWARD_WIDTHS:
        for op in ROW_NORMS:
            yield op_contest(host, op, (SAMPLES, rows(8 if "add" in op else 5, SAMPLES * width), width), "bfloat16", [])


def model_shapes(host: Host) -> Iterator[Contest]:
    """The elementwise ops and softmaxes against the floor, and the channel norms against their peers too."""
    problems: list[tuple[str, tuple[int, ...]]] = [
        *((op, (rows(tensors, width), width)) for op, tensors in ELEMENTWISE.items() for width in WIDTHS),
        *((op, (rows(5, keys), keys)) for op in ("softmax", "log_softmax") for keys in KEYS),
        *(("scale_mask_softmax_dropout", shape) for shape in ATTENTION_SHAPES),
    ]
    yield from (op_contest(host, op, shape, "bfloat16", []) for op, shape in problems)
    for op, shapes in IMAGE_SHAPES.items():
        yield from (op_contest(host, op, shape, "bfloat16", None, last) for shape in shapes for last in (False, True))


def lone_activation(host: Host, act: str, shape: tuple[int, ...]) -> Contest:
    example = replace(
        FORMULAS["bias_act"].timed_example,
        arguments=lambda make, shape: {"x": make.normal(shape), "bias": None, "act": act},
    )
    return op_contest(host, "bias_act", shape, example=example, label=(f"{act} without a bias", shape_text(shape)))


def elementwise(host: Host) -> Iterator[Contest]:
    """Those that the Lightop table lacks, against their peers."""
    yield from (op_contest(host, op) for op in OTHER_ELEMENTWISE)
    yield from (lone_activation(host, *row) for row in LONE_ACTIVATIONS)


def untuned_shapes(host: Host) -> Iterator[Contest]:
    """Every family at odd widths, at batch 1 and at ten times its usual size."""
    for op, shapes in UNTUNED.items():
        dtype, layouts = "float32" if "loss" in op else "bfloat16", (False, True) if op in IMAGE_SHAPES else (False,)
        yield from (op_contest(host, op, shape, dtype, ["eager"], last) for shape in shapes for last in layouts)
