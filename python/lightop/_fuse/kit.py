"""What the recogniser and its steps need from a framework. Each adapter has a subclass, and one instance of it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from lightop import teller
from lightop._core.backend import Backend
from lightop._core.patterns import op
from lightop._core.quantized_rows import QuantizedRows

from .program import StandIn
from .rules import RULE, Swap
from .vocabulary import OPERATORS, Meaning

# Two attributes of a fused class, and one of a layer that `optimize` was told to leave.
STOCK_CLASS, METHODS, EXCLUDED = "_lightop_stock", "_lightop_methods", "_lightop_excluded"
RETURNS_TERMS = "_lightop_returns_terms"  # of a forward whose caller adds its two results
HAS_CUDA_KERNELS = teller.layernorm([None], dtype="float32", device="cuda").supported
# Those of the teller's that steps ask `Kit.pays` about.
BREAK_EVENS = ("dropout", "gelu", "lone_activation", "row_norm", "group_norm", "batch_norm")


def stock_class(cls: type) -> type:
    """The class that a recognised one stands in for. Any other is its own."""
    stock: type = vars(cls).get(STOCK_CLASS, cls)
    return stock


class Watch(NamedTuple):
    """On a tensor that backward would read, were it not given a copy or going to make the tensor again."""

    was_written: Callable[[], bool]
    is_kept: Callable[[], bool] = lambda: False  # whether that backward is known to be still to come


class Kit:
    Layer: type
    LAYER_NAME: str
    UNIQUE_ATTRIBUTES: tuple[str, ...] = ()  # those that differ between layers that are alike
    SEQUENCES: tuple[type, ...]  # the containers whose loops are unrolled
    CHILDREN: str  # the attribute that holds a layer's children
    # Tools look these layers up by their exact class, so only the layers round them are changed.
    KEPT_CLASSES: tuple[type, ...] = ()
    STATELESS: tuple[type, ...] = ()  # layers that code makes afresh on each call, and that hold only their settings
    CONSTANT_FUNCTIONS: tuple[Any, ...] = ()  # those whose results hold for every call
    AUTOCASTS: tuple[Any, ...] = ()  # the context managers that switch autocast off, given False
    MATMULS: tuple[Any, ...] = ()  # functions whose every tensor autocast lowers. With none, no norm rounds for them
    SHOWS_STOCK_SOURCE = False
    FUNCTION_COMPARISON = "is"  # in a guard. A function equals only itself, but a tracer may follow just one spelling
    # Wraps a function of a step and its stock code, for a tracer that could not follow their checks.
    as_one_operator: Any = None
    # Of a layer and a step's tensors. False spares the step's other checks, where no fusion pays at their sizes.
    may_pay: Any = None
    # Whether the code now runs on proxies, which keep the parts and the parameters that they were made of.
    has_proxies: Any = None

    def __init__(self, library: ModuleType, backend: Backend) -> None:
        self.library, self.backend, self.FLOAT32, self.cast = library, backend, backend.FLOAT32, backend.cast
        self._own_modules = f"{library.__name__}.nn.", "lightop."
        # By the function's id. A layer's forward gets the layer first.
        self.meanings: dict[int, Meaning] = {}
        self.expansions: dict[int, FunctionType] = {}
        self.define({getattr(library, name): meaning for name, meaning in OPERATORS.items() if hasattr(library, name)})
        self.define({math.sqrt: lambda number: op("root", number)})  # of an extent, as in attention's scale

    def define(self, meanings: Mapping[Any, Meaning]) -> None:
        self.meanings |= {id(function): meaning for function, meaning in meanings.items() if self.is_own(function)}

    def expand(self, function: Any, equivalent: Any) -> None:
        """Has calls of a function read as calls of another, whose parts patterns can reach."""
        if self.is_own(function):
            self.expansions[id(function)] = equivalent

    def is_own(self, function: Any) -> bool:
        """Whether it is the framework's or lightop's, and no patch that took its place."""
        roots = Path(str(self.library.__file__)).parent, Path(__file__).parents[1]
        code = getattr(function, "__code__", None)
        return code is None or any(Path(code.co_filename).is_relative_to(root) for root in roots)

    def function_behind(self, layer: Any) -> tuple[FunctionType, Callable[[Any, Any], bool]] | None:
        """For a layer that only wraps a function: that, and a guard on the wrapper and the layer that calls it."""
        return None

    def children(self, layer: Any) -> Iterable[Any]:
        return [child for child in getattr(layer, self.CHILDREN).values() if child is not None]

    def keeps_class(self, cls: type) -> bool:
        return cls in self.KEPT_CLASSES

    def announce(self, fused: type, stock: type) -> None:
        """Layers of the stock class are given the fused one from now on."""

    def own_classes(self, stock: type) -> list[type]:
        """Its bases whose methods may compute something, and then itself."""
        return [cls for cls in reversed(stock.__mro__) if cls not in self.Layer.__mro__]

    def named_layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        layers: Iterable[tuple[str, Any]] = model.named_modules()
        return layers

    def parameter_names(self, layer: Any) -> list[str]:
        return [name for name, parameter in layer._parameters.items() if parameter is not None]

    def dtype_and_device(self, layer: Any, model: Any) -> tuple[object, object]:
        raise NotImplementedError

    def find_rule(self, stock: type, layer: Any) -> Swap | str | None:
        """The rule for a layer whose class was `stock`. Text says why it is left."""
        return None

    def member_meaning(self, owner: Any, name: str) -> Meaning | None:
        """For a call of `owner.name`, whose code cannot be read. It gets the callee first, and `**` as `others`."""
        return None

    def stand_in_for(self, layer: Any, function: FunctionType, value: Any) -> StandIn | None:
        """For the value of a global name in a function that the layer's forward is or reaches."""
        return None

    def unwrapped(self, model: Any) -> AbstractContextManager[Any]:
        """While it lasts, the layers are without the classes that the framework has put on top of theirs."""
        return nullcontext()

    def made_by_lookup(self, table: Any, key: Any) -> Any:
        """For a table that makes a new layer each time it is indexed: that layer, if it holds no state. Else None."""
        return None

    def hastened(self, layer: Any, function: FunctionType) -> Callable[..., Any]:
        """A faster equal, where nothing `is_traced`, of code that was written for layers like this one."""
        return function

    def replaying(self, attempt: Any) -> Any:
        """A faster stand-in for the `Attempt` of a step that `replays`."""
        return attempt

    def code_dtypes_in(self, layer: Any) -> frozenset[str]:
        """Of the `QuantizedRows` that its parts take. With none, no step quantises for them."""
        return frozenset()

    def options_read_by(self, wrapper: Any) -> list[str] | None:
        """For a forward's decorator or a `__call__` that passes other calls on, unless the layer `wraps_calls`."""
        return None

    def wraps_calls(self, layer: Any) -> bool:
        """Whether it is now checkpointed, compiled or the like."""
        return False

    def has_hooks(self, layer: Any) -> bool:
        raise NotImplementedError

    # What follows runs on each call of a fused layer.

    def is_plain(self, layer: Any, stock: type) -> bool:
        """Whether calling the layer would run that class's forward and nothing else."""
        cls = type(layer)
        if cls is not stock and (cls.__bases__[-1] is not stock or not hasattr(cls, STOCK_CLASS)):
            return False
        own = layer.__dict__
        return "forward" not in own and EXCLUDED not in own and not self.has_hooks(layer)

    def is_sealed(self, layer: Any) -> bool:
        """Whether calling it would run only the framework's code and lightop's."""
        cls = type(layer)
        is_known = hasattr(cls, RULE) or cls.__module__.startswith(self._own_modules)
        return is_known and self.is_plain(layer, cls) and all([self.is_sealed(each) for each in self.children(layer)])

    def still_holds(self, guard: Callable[..., bool], layer: Any, *held: Any) -> bool:
        """In the middle of the layer's call."""
        return not self.has_global_hooks() and guard(layer, *held)

    def has_global_hooks(self) -> bool:
        return False

    def is_watched(self) -> bool:
        """Whether something must see the stock code, such as a tracer or a hook on every layer."""
        return False

    def is_traced(self) -> bool:
        """Whether a compiler is reading the code, or a graph is being built, instead of tensors being computed."""
        raise NotImplementedError

    def may_have_tangents(self) -> bool:
        """Whether derivatives are being taken in forward mode."""
        return False

    def embedded(self, function: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
        """Calls `rope` or `rmsnorm_rope`."""
        return function(*tensors, **options)

    def lowers_weights(self) -> bool:
        """Whether a layer should now be called by way of `call_with_weights_lowered`."""
        return False

    def call_with_weights_lowered(self, layer: Any, method: Any, arguments: Any, options: Any) -> Any:
        raise NotImplementedError

    def can_read_again(self) -> bool:
        return True

    def outside_graphs(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def origin(self, layer: Any) -> Any:
        """The layer, where a graph has put a proxy in its place. None if only the stock code will do."""
        return layer

    def traceable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def takes(self, *tensors: Any) -> bool:
        """Whether there are kernels for each. A model may have been cast or moved since it was fused."""
        raise NotImplementedError

    def are_plain(self, *tensors: Any) -> bool:
        """Whether a product of them is the framework's own, as that of a quantised or sparse weight is not."""
        return True

    def pays(self, fusion: str, layer: Any, x: Any) -> bool:
        """Whether a step beats the stock code on `x`, by the teller's break-even of that name."""
        raise NotImplementedError

    def promoted(self, x: Any, operators: Sequence[str], first: Any, *dtypes: Any) -> Any:
        """The dtype of arithmetic on floats of these dtypes, with these operators of autocast's on the way."""
        for dtype in dtypes:
            if dtype != first:
                return self.FLOAT32
        for operator in operators:
            if self.backend.autocast_dtype(operator, x) == self.FLOAT32:
                return self.FLOAT32
        return first

    def product_dtype(self, x: Any, dtype: Any) -> Any:
        """That of a linear layer's result, on the device of `x`, for an input of this dtype."""
        return self.backend.autocast_operand_dtype("matmul", x) or dtype

    def apart(self, tensor: Any, callee: Any, *arguments: Any) -> Any:
        """The tensor, or a copy if that call could write to it. With no callee, it writes to its arguments at most."""
        is_safe = callee is None or (isinstance(callee, self.Layer) and self.is_sealed(callee))
        for other in arguments:
            if is_safe and not isinstance(other, QuantizedRows):
                is_safe = self.backend.is_tensor(other) and not self.may_overlap(tensor, other)
        return tensor if is_safe or not self.backend.is_tensor(tensor) else tensor.clone()

    def for_backward(self, tensor: Any, *inputs: Any) -> Any:
        """For one of a step's inputs that later code overwrites."""
        return tensor.clone() if self.may_keep(inputs) else tensor

    def may_keep(self, inputs: Sequence[Any]) -> bool:
        """Whether an op on these is recorded for backward."""
        return any([self.backend.wants_gradient(each) for each in inputs])

    def can_spare_gradients(self, layer: Any, *tensors: Any) -> bool:
        """Whether an op can give them no gradient, instead of zeros, if the result that they affect is unused."""
        return not any([self.backend.wants_gradient(each) for each in tensors])

    def may_be_written(self, value: Any) -> bool:
        """Whether it is a tensor that code may write to between forward and backward, as it may not to a parameter."""
        return bool(self.backend.is_tensor(value) and not (value.is_leaf and self.backend.wants_gradient(value)))

    def watch(self, tensor: Any, kept: Any) -> Watch:
        """`kept` lives as long as backward may be run."""
        raise NotImplementedError

    def has_saving_hooks(self) -> bool:
        """Whether hooks take what is saved for backward, so that the framework does not check it for writes."""
        return False

    def checkpoint(self) -> Any:
        """If those hooks are a checkpoint's, which will run the code again, something that lives as long as it does."""
        return None

    def may_overlap(self, tensor: Any, other: Any) -> bool:
        return True

    def joined_projection(self, q: Any, k: Any, v: Any) -> Any:
        """The tensor [B, S, 3 * H * D] that these [B, H, S, D] are views of, if that is known and wants a gradient."""
        return None

    def padded_linear(self, dtype: Any, x: Any, weight: Any, bias: Any) -> Any:
        """The framework's product with an [out, in] weight, on padded copies. None unless that is faster."""
        return None

    def is_permuted(self, x: Any) -> bool:
        """Whether elementwise code would give a result that is not contiguous, which its readers may count on."""
        return False

    def have_one_shape(self, x: Any, other: Any) -> bool:
        return list(x.shape) == list(other.shape)

    def line_up(self, x: Any, other: Any) -> bool:
        """Whether neither broadcasts, and they do not both have a layout that their sum would keep."""
        return self.have_one_shape(x, other) and not (self.is_permuted(x) and self.is_permuted(other))

    def spans(self, parameter: Any, shape: list[int]) -> bool:
        """Whether it has an element for each that a norm is over."""
        return list(parameter.shape) == shape

    def permuted(self, x: Any, order: list[int]) -> Any:
        return x.permute(order)
