"""What is timed for each op, in terms that every framework can supply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

Shape = tuple[int, ...]
Tensors = Mapping[str, Any]

DROP_PROBABILITY = 0.1
EPS = 1e-5


class Primitives(Protocol):
    """The pieces that a peer composes an op from."""

    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any: ...
    def rms_norm(self, x: Any, weight: Any) -> Any: ...
    def dropout(self, x: Any, p: float) -> Any: ...
    def droppath(self, x: Any, p: float) -> Any: ...


@dataclass(frozen=True)
class Workload:
    op: str
    tensor_shapes: Callable[[Shape], dict[str, Shape]]
    formula: Callable[[Primitives, Tensors, float], Any]
    random: bool
    # Activation-sized tensors that forward and backward must move between them.
    floor_tensors: int
    default_shape: Shape


def _row_norm(op: str, shape: Shape = (1, 2048, 3072)) -> Workload:
    centered = op.startswith("l")
    activations = ["x", *(["residual"] if "add" in op else [])]
    parameters = [*(["input_bias"] if op.endswith("bias") else []), "weight", *(["bias"] if centered else [])]

    def tensor_shapes(shape: Shape) -> dict[str, Shape]:
        return dict.fromkeys(activations, shape) | dict.fromkeys(parameters, shape[-1:])

    def formula(use: Primitives, t: Tensors, p: float) -> Any:
        z = t["x"] + t["input_bias"] if "input_bias" in t else t["x"]
        z = use.dropout(z, p) if "dropout" in op and p else z
        z = z + t["residual"] if "residual" in t else z
        y = use.layer_norm(z, t["weight"], t["bias"]) if centered else use.rms_norm(z, t["weight"])
        return use.droppath(y, p) if "droppath" in op and p else y

    return Workload(op, tensor_shapes, formula, "drop" in op, 8 if "add" in op else 5, shape)


WORKLOADS = {
    workload.op: workload
    for workload in (
        *map(_row_norm, ("layernorm", "ln_dropout", "ln_add_dropout", "ln_add_dropout_bias")),
        _row_norm("ln_droppath", (128, 3136, 96)),
        *map(_row_norm, ("rmsnorm", "rn_dropout", "rn_add_dropout", "rn_add_dropout_bias")),
    )
}
