"""How an op's benchmark is described, in terms that every framework can supply."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

Shape = tuple[int, ...]
Tensors = Mapping[str, Any]


class Primitives(Protocol):
    """The pieces that a peer composes an op from."""

    @property
    def functional(self) -> Any: ...  # the framework's nn.functional, for what all three spell alike
    @property
    def library(self) -> Any: ...  # the framework itself, likewise
    def linear(self, x: Any, weight: Any) -> Any: ...
    def layer_norm(self, x: Any, weight: Any, bias: Any) -> Any: ...
    def rms_norm(self, x: Any, weight: Any) -> Any: ...
    def group_norm(self, x: Any, groups: int, weight: Any, bias: Any) -> Any: ...
    def batch_norm(self, x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any: ...
    def conv3x3(self, x: Any, weight: Any, bias: Any) -> Any: ...
    def ctc_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any: ...
    def rnnt_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any: ...
    def dropout(self, x: Any, p: float) -> Any: ...
    def droppath(self, x: Any, p: float) -> Any: ...


@dataclass(frozen=True)
class Workload:
    op: str
    tensor_shapes: Callable[[Shape], dict[str, Shape]]
    formula: Callable[[Primitives, Tensors, float], Any]
    # Tensors of the first one's size that forward and backward must move between them.
    floor_tensors: int
    default_shape: Shape
    # The keyword arguments of lightop's function, apart from tensors and `p`.
    options: Callable[[Shape], dict[str, Any]] = lambda shape: {}
    # Tensors that get no gradient, each with a function from normal values to its own. If all are, only forward runs.
    constants: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    float32_tensors: tuple[str, ...] = ()
    min_rank: int = 1
    max_rank: float = math.inf
    # For an op that does not take the tensors as they are: from the host and them, the call to time.
    bind: Callable[[Any, Tensors], Callable[[], Any]] | None = None
    # From the shape and a float's size, in place of `floor_tensors`.
    floor_bytes: Callable[[Shape, int], float] | None = None
    # Further tensors, as NumPy arrays of integers.
    integers: Callable[[Shape], dict[str, Any]] = lambda shape: {}
    result_dtype: str | None = None  # if not that of the tensors
    # Peers that wait for the GPU can be neither captured nor compiled whole, so only wall time is compared.
    peers_synchronize: bool = False

    @property
    def random(self) -> bool:
        return "drop" in self.op

    def bytes_moved(self, shape: Shape, float_bytes: int) -> float:
        if self.floor_bytes:
            return self.floor_bytes(shape, float_bytes)
        return self.floor_tensors * math.prod(shape) * float_bytes

    def takes(self, shape: Shape) -> bool:
        return self.min_rank <= len(shape) <= self.max_rank
