"""What is checked: the benchmark's workloads at small shapes, and the ops that it has no workload for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightop._tools.bench.losses import LOSSES
from lightop._tools.bench.quantized import QUANTIZED
from lightop._tools.bench.workload import Primitives, Shape, Tensors, Workload
from lightop._tools.bench.workloads import CHANNEL_NORMS, DROP_PROBABILITY, ELEMENTWISE, ROW_NORMS, SOFTMAXES, WORKLOADS

SEED = 1
# Four roundings of a 16-bit result, since some ops round what backward reads. Sums are kept in float32.
LIMITS = {"float32": 1e-5, "float16": 4 * 2.0**-11, "bfloat16": 4 * 2.0**-8}
_ONE_INT8_STEP = 1.5 / 127  # a quotient near a tie may round either way
_TENSOR_CORES = {"cuda": ("float16", "bfloat16")}
_EQUATION = "bikc,bjkc->bijc"


@dataclass(frozen=True)
class Case:
    family: str
    workload: Workload
    shape: Shape
    variant: str = ""
    # For a device on which the other dtypes go to the framework's operators, whose accuracy is not ours.
    dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.workload.op} {self.variant}".strip()

    @property
    def needs_tensor_cores(self) -> bool:
        return "gemm" in self.name or self.name in ("fused_experts", "conv2d_bias_act dense")

    def limit(self, dtype: str) -> float:
        return _ONE_INT8_STEP if self.workload.op == "quantize_per_token" else LIMITS[dtype]


def _with_options(workload: Workload, **options: Any) -> Workload:
    return replace(workload, options=lambda shape: workload.options(shape) | options)


def _family(name: str, workloads: Sequence[Workload], shape: Shape) -> list[Case]:
    return [Case(name, _with_options(each, seed=SEED) if each.random else each, shape) for each in workloads]


def _convolutions(shape: Shape) -> list[Case]:
    dense, channels = WORKLOADS["conv2d_bias_act"], shape[-1]
    depthwise = replace(
        _with_options(dense, groups=channels),
        tensor_shapes=lambda shape: dense.tensor_shapes(shape) | {"weight": (channels, 1, 3, 3)},
    )
    on_cpu = {"cpu": ("float32",)}
    return [
        Case("conv", dense, shape, "dense", {**on_cpu, **_TENSOR_CORES}),
        Case("conv", depthwise, shape, "depthwise", on_cpu),
    ]


def _attention(use: Primitives, t: Tensors, p: float) -> Any:
    scores = use.library.einsum("bhqd,bhkd->bhqk", t["q"], t["k"]) * t["q"].shape[-1] ** -0.5 + t["bias"]
    weights = use.dropout(use.functional.softmax(scores, -1), DROP_PROBABILITY)
    return use.library.einsum("bhqk,bhkd->bhqd", weights, t["v"])


def _untimed(op: str, tensor_shapes: dict[str, Shape], formula: Any, **fields: Any) -> tuple[Workload, Shape]:
    shape = next(iter(tensor_shapes.values()))
    return Workload(op, lambda _: tensor_shapes, formula, 0, shape, **fields), shape


_ATTENTION = _untimed(
    "attention",
    {"q": (2, 3, 72, 64), "k": (2, 3, 136, 64), "v": (2, 3, 136, 64), "bias": (1, 3, 72, 136)},
    _attention,
    options=lambda _: {"layout": "BHSD", "p": DROP_PROBABILITY, "seed": SEED},
)
_PERMUTE = _untimed(
    "permute",
    {"x": (5, 37, 72)},
    lambda use, t, p: use.library.einsum("abc->cab", t["x"]),
    options=lambda _: {"dims": (2, 0, 1)},
)
_EINSUM = _untimed(
    "einsum",
    {"a": (2, 24, 16, 8), "b": (2, 20, 16, 8)},
    lambda use, t, p: use.library.einsum(_EQUATION, t["a"], t["b"]),
    bind=lambda host, t: lambda: host.api.einsum(_EQUATION, t["a"], t["b"]),
)
_CTC, _RNNT = LOSSES

CASES = (
    *_family("row norm", [WORKLOADS[op] for op in ROW_NORMS], (24, 3, 776)),
    *_family("elementwise", ELEMENTWISE, (24, 3, 272)),
    *_family("softmax", SOFTMAXES, (2, 3, 17, 136)),
    *_family("channel norm", CHANNEL_NORMS, (3, 64, 9, 8)),
    Case("loss", _CTC, (24, 3, 29)),
    Case("loss", _RNNT, (3, 9, 5, 29)),
    Case("attention", *_ATTENTION, dtypes=_TENSOR_CORES),
    Case("permute", *_PERMUTE),
    Case("permute", *_EINSUM, dtypes=_TENSOR_CORES),
    *_convolutions((2, 13, 11, 64)),
    *_family("quantised", QUANTIZED, (40, 256, 128)),
)
