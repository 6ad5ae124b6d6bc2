"""What is timed for each op."""

import math
from collections.abc import Callable
from typing import Any

from .losses import LOSSES
from .quantized import QUANTIZED
from .workload import Primitives, Shape, Tensors, Workload

DROP_PROBABILITY = 0.1
EPS = 1e-5
SOFTMAX_SCALE = 0.125
TRANSFORMER_SHAPE = (1, 2048, 3072)
SWIN_SHAPE = (128, 3136, 96)


def groups_for(shape: Shape) -> int:
    return math.gcd(32, shape[1])


def _shapes(activations: str, parameters: str = "", axis: int = -1) -> Callable[[Shape], dict[str, Shape]]:
    return lambda shape: dict.fromkeys(activations.split(), shape) | dict.fromkeys(parameters.split(), (shape[axis],))


def _dropout(use: Primitives, x: Any, p: float) -> Any:
    return use.dropout(x, p) if p else x


def _row_norm(op: str, shape: Shape = TRANSFORMER_SHAPE) -> Workload:
    centered = op.startswith("l")
    parameters = f"{'input_bias' if op.endswith('bias') else ''} weight {'bias' if centered else ''}"

    def formula(use: Primitives, t: Tensors, p: float) -> Any:
        z = t["x"] + t["input_bias"] if "input_bias" in t else t["x"]
        z = _dropout(use, z, p) if "dropout" in op else z
        z = z + t["residual"] if "residual" in t else z
        y = use.layer_norm(z, t["weight"], t["bias"]) if centered else use.rms_norm(z, t["weight"])
        return use.droppath(y, p) if "droppath" in op and p else y

    return Workload(
        op, _shapes("x residual" if "add" in op else "x", parameters), formula, 8 if "add" in op else 5, shape
    )


def _dropout_add(use: Primitives, t: Tensors, p: float) -> Any:
    return _dropout(use, t["x"] + t["bias"] if "bias" in t else t["x"], p) + t["residual"]


def _bias_swiglu(use: Primitives, t: Tensors, p: float) -> Any:
    gate, up = (t["x"] + t["bias"]).chunk(2, -1)
    return use.functional.silu(gate) * up


def _attention_shapes(shape: Shape) -> dict[str, Shape]:
    return {"x": shape, "masked_out": (shape[0], 1, *shape[2:]) if len(shape) > 2 else shape}


def _attention(use: Primitives, t: Tensors, p: float) -> Any:
    return _dropout(use, use.functional.softmax((t["x"] * SOFTMAX_SCALE).masked_fill(t["masked_out"], -1e4), -1), p)


def _group_norm(op: str) -> Workload:
    def formula(use: Primitives, t: Tensors, p: float) -> Any:
        x = use.functional.celu(t["x"]) if op == "celu_gn" else t["x"]
        y = use.group_norm(x, groups_for(x.shape), t["weight"], t["bias"])
        return use.functional.silu(y) if op == "gn_silu" else y

    shapes = _shapes("x", "weight bias", 1)
    return Workload(op, shapes, formula, 5, (2, 640, 8, 8), lambda shape: {"num_groups": groups_for(shape)}, min_rank=2)


def _batch_norm(op: str, act: str) -> Workload:
    vectors = ("running_mean", "running_var", "weight", "bias")

    def formula(use: Primitives, t: Tensors, p: float) -> Any:
        return getattr(use.functional, act)(use.batch_norm(t["x"], *(t[name] for name in vectors)))

    return Workload(
        op,
        _shapes("x", " ".join(vectors), 1),
        formula,
        5,
        (4, 10, 128, 128),
        options=lambda shape: {"training": True} | ({"act": act} if op == "bn_act" else {}),
        constants={"running_mean": lambda normal: normal, "running_var": lambda normal: normal * normal},
        float32_tensors=vectors,
        min_rank=2,
    )


_ROW_NORMS = (
    *map(_row_norm, ("layernorm", "ln_dropout", "ln_add_dropout", "ln_add_dropout_bias")),
    _row_norm("ln_droppath", SWIN_SHAPE),
    *map(_row_norm, ("rmsnorm", "rn_dropout", "rn_add_dropout", "rn_add_dropout_bias")),
)
ELEMENTWISE = (
    Workload("droppath", _shapes("x"), lambda use, t, p: use.droppath(t["x"], p) if p else t["x"] * 1, 4, SWIN_SHAPE),
    Workload("add_dropout", _shapes("x residual"), _dropout_add, 5, TRANSFORMER_SHAPE),
    Workload("bias_dropout_add", _shapes("x residual", "bias"), _dropout_add, 5, TRANSFORMER_SHAPE),
    Workload(
        "bias_gelu",
        _shapes("x", "bias"),
        lambda use, t, p: use.functional.gelu(t["x"] + t["bias"]),
        5,
        TRANSFORMER_SHAPE,
    ),
    Workload("bias_swiglu", _shapes("x", "bias"), _bias_swiglu, 4, (2, 2048, 512)),
    Workload(
        "swiglu", _shapes("gate up"), lambda use, t, p: use.functional.silu(t["gate"]) * t["up"], 8, TRANSFORMER_SHAPE
    ),
    Workload(
        "geglu", _shapes("gate up"), lambda use, t, p: use.functional.gelu(t["gate"]) * t["up"], 8, TRANSFORMER_SHAPE
    ),
)
SOFTMAXES = (
    Workload("softmax", _shapes("x"), lambda use, t, p: use.functional.softmax(t["x"], -1), 5, (512, 4096)),
    Workload("log_softmax", _shapes("x"), lambda use, t, p: use.functional.log_softmax(t["x"], -1), 5, (512, 4096)),
    Workload(
        "scale_mask_softmax_dropout",
        _attention_shapes,
        _attention,
        5,
        (2, 16, 128, 128),
        options=lambda shape: {"scale": SOFTMAX_SCALE},
        constants={"masked_out": lambda normal: normal > 0.84},  # a fifth of the keys
    ),
)
CHANNEL_NORMS = (
    *map(_group_norm, ("groupnorm", "gn_silu", "celu_gn")),
    *(_batch_norm("bn_act", "silu"), _batch_norm("bn_relu", "relu")),
)
_CONVOLUTION = Workload(
    "conv2d_bias_act",
    lambda shape: {"x": shape, "weight": (shape[-1], shape[-1], 3, 3), "bias": shape[-1:]},
    lambda use, t, p: use.functional.silu(use.conv3x3(**t)),
    2,
    (8, 56, 56, 64),
    options=lambda shape: {"padding": 1, "act": "silu", "data_format": "NHWC"},
    constants=dict.fromkeys(("x", "weight", "bias"), lambda normal: normal),
    min_rank=4,
    max_rank=4,
)

ROW_NORMS = tuple(workload.op for workload in _ROW_NORMS)
WORKLOADS = {
    workload.op: workload
    for workload in (*_ROW_NORMS, *ELEMENTWISE, *SOFTMAXES, *CHANNEL_NORMS, *LOSSES, _CONVOLUTION, *QUANTIZED)
}
