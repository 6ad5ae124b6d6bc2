"""What an op's Python needs from a framework. Each adapter's `_backend` package is a `Backend`."""

import importlib
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar, cast

if TYPE_CHECKING:
    from .chunking import Chunking
    from .splitting import Splitting
    from .stock import Stock

# The caller's kind of tensor, whichever framework that is.
Tensor = TypeVar("Tensor", bound=Any)
Dtype: TypeAlias = Any
Array: TypeAlias = Any  # NumPy's
Function = TypeVar("Function")


class Backend(Protocol):
    @property
    def VALUE_TYPES(self) -> tuple[type, ...]:
        """The framework's tensors, and what stands for them while it traces."""

    @property
    def FLOAT32(self) -> Dtype: ...

    @property
    def FLOATS(self) -> tuple[Dtype, ...]: ...

    @property
    def CLASSES(self) -> dict[str, Any]:
        """The framework's own form of each public class, by name."""

    @property
    def stock(self) -> "Stock":
        """The framework's own operators."""

    @property
    def chunking(self) -> "Chunking": ...

    @property
    def splitting(self) -> "Splitting": ...

    def call(self, op: str, *arguments: Any) -> Any:
        """Runs a declared op on its `parameters`, and returns all its outputs."""

    def is_tensor(self, value: object) -> bool: ...

    def cast(self, tensor: Any, dtype: Dtype) -> Any: ...

    def draw_seed(self, x: Any) -> Any:
        """A random op's seed tensor, from the framework's generator for the device of `x`."""

    def is_channels_last(self, x: Any) -> bool: ...

    def wants_gradient(self, tensor: Any) -> bool: ...

    def autocast_dtype(self, operator: str, x: Any, *others: Any) -> Dtype | None:
        """Under autocast, the dtype that the framework's own `operator` would give the sum of the tensors."""

    def autocast_operand_dtype(self, operator: str, x: Any) -> Dtype | None:
        """What autocast would cast the operands of a "conv2d" or a "matmul" to."""

    # The package's modules of these names.
    @property
    def tensors(self) -> Any: ...

    @property
    def tracing(self) -> Any: ...

    @property
    def layer_bases(self) -> Any: ...

    @property
    def einsum_steps(self) -> Any: ...


FRAMEWORKS = ("torch", "paddle", "oneflow")
# Each adapter adds its own on import. PyTorch and Paddle can share a process.
LOADED: list[Backend] = []


def backend_of(value: object) -> Backend:
    """The backend whose tensor `value` is. Any other value gets the first, which refuses it by name."""
    for backend in LOADED:
        if isinstance(value, backend.VALUE_TYPES):
            return backend
    if hasattr(value, "shape"):  # a function that was unpickled may meet a framework whose adapter is not imported
        roots = {base.__module__.partition(".")[0] for base in type(value).__mro__}
        for framework in roots.intersection(FRAMEWORKS):
            return cast(Backend, importlib.import_module(f"lightop.{framework}")._backend)
    if not LOADED:
        raise TypeError(f"lightop: a tensor was expected, got {type(value).__name__}")
    return LOADED[0]


def constant_in_graphs(function: Function) -> Function:
    """What torch.compiler.assume_constant_result does, without importing PyTorch's compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
