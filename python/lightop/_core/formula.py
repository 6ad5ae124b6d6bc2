"""An op's formula in the framework's own operators, and the examples that `lightop check` and `bench` run it on."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .backend import Dtype, backend_of
from .stock import Stock

Extents = tuple[int, ...]
Arguments = dict[str, Any]  # a function's, by name

ON_TENSOR_CORES = {"cuda": ("float16", "bfloat16")}


class Maker(Protocol):
    """Makes an example's tensors, on the device and by default in the dtype that is being checked or timed."""

    dtype: Dtype
    stock: Stock

    def normal(self, shape: Extents, dtype: str | None = None, std: float = 1) -> Any:
        """Normal values, which want a gradient."""

    def constant(self, shape: Extents, dtype: str | None = None) -> Any:
        """Normal values, which want none."""

    def integers(self, shape: Extents, low: int, high: int) -> Any:
        """In int32, from `low` to `high - 1`."""


@dataclass(frozen=True)
class Example:
    """A call of a function at any shape. The tools add `p` and `seed` where the function has them."""

    arguments: Callable[[Maker, Extents], Arguments]
    checked: Extents
    timed: Extents | None = None  # `lightop bench` runs the first example that has one
    ranks: tuple[int, float] = (1, math.inf)  # the least and the most axes that the shape may have
    # The fewest bytes that a step must move, from the shape and a float's size. By default forward reads each input
    # and writes each result, and backward reads the inputs and the incoming gradients and writes the gradients.
    floor: Callable[[Extents, int], float] | None = None
    variant: str = ""  # tells an op's examples apart
    tolerance: float | None = None  # in place of the dtype's
    # For a device on which the other dtypes go to the framework's operators, whose accuracy is not lightop's.
    dtypes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    needs_tensor_cores: bool = False
    needs_stock_arithmetic: bool = False  # the function itself does, so it has only the framework's dtypes
    # What the peers get in place of some arguments, so that they do no work that a user of theirs would not.
    for_peers: Callable[[Stock, Arguments], Arguments] = lambda stock, arguments: {}
    # Operators of `stock.FUSED` that models often write out, which the "composed" peer then does too.
    often_composed: tuple[str, ...] = ()
    peers_synchronize: bool = False  # so they can be neither captured in a graph nor compiled whole

    def takes(self, shape: Extents) -> bool:
        return self.ranks[0] <= len(shape) <= self.ranks[1]


def normals(whole: str, along_last_axis: str = "") -> Callable[[Maker, Extents], Arguments]:
    """For an example that has only the named tensors: some of its shape, and some vectors."""

    def arguments(make: Maker, shape: Extents) -> Arguments:
        shapes = dict.fromkeys(whole.split(), shape) | dict.fromkeys(along_last_axis.split(), shape[-1:])
        return {name: make.normal(own) for name, own in shapes.items()}

    return arguments


def moves(tensors: int) -> Callable[[Extents, int], float]:
    """The floor of so many tensors of the example's shape."""
    return lambda shape, float_bytes: tensors * math.prod(shape) * float_bytes


class Formula:
    """Is called as `function` is, and gives its results from the framework's own operators. It checks nothing.

    `body` is what a user would write. It takes a `Stock` and then all the function's arguments by name, defaults
    included, so several functions can share one.

    A body may assume that its floats share a dtype, and never sees `out_dtype`: a mixed call runs in float32, and each
    result is rounded to the dtype of the first of its `results` that is given. `updates` are written to, so they are
    left as they are. With `results=()` the body sees to dtypes itself.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        body: Callable[..., Any],
        *examples: Example,
        results: tuple[str, ...] = ("x",),
        updates: tuple[str, ...] = (),
    ) -> None:
        self.function, self.body, self.examples, self.name = function, body, examples, function.__name__
        self.results, self.updates = [names.split() for names in results], updates
        self.__signature__ = inspect.signature(function)
        parameters = self.__signature__.parameters.values()
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._variadic = [each.name for each in parameters if each.kind is each.VAR_POSITIONAL]
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    @property
    def timed_example(self) -> Example:
        return next(example for example in self.examples if example.timed)

    def takes(self, name: str) -> bool:
        return name in self.__signature__.parameters

    def __call__(self, *positional: Any, **named: Any) -> Any:
        values = [*positional, *named.values()]
        return self.on(backend_of(next(v for v in values if backend_of(v).is_tensor(v))).stock, *positional, **named)

    def on(self, stock: Stock, /, *positional: Any, **named: Any) -> Any:
        """The same in a chosen vocabulary, such as `stock.composed`."""
        rest = dict.fromkeys(self._variadic, positional[len(self._positional) :])
        arguments = {**self._defaults, **dict(zip(self._positional, positional, strict=False)), **rest, **named}
        if not self.results:
            return self.body(stock, **arguments)
        dtypes = [next(arguments[n].dtype for n in names if arguments[n] is not None) for names in self.results]
        out_dtype, first = arguments.pop("out_dtype", None), arguments[self.results[0][-1]]
        backend = backend_of(first)
        if backend.autocast_operand_dtype("matmul", first) is not None:  # the framework's own rules then hold
            dtypes = [None] * len(dtypes)
        else:
            floats = {
                name: value
                for name, value in arguments.items()
                if backend.is_tensor(value) and value.dtype in backend.FLOATS and name not in self.updates
            }
            is_mixed = out_dtype not in (None, first.dtype) or any(t.dtype != first.dtype for t in floats.values())
            if is_mixed or not stock.computes_in(first):
                arguments.update({name: stock.widened(tensor) for name, tensor in floats.items()})
        dtypes[0] = dtypes[0] if out_dtype is None else out_dtype
        result = self.body(stock, **arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        rounded = [y if dtype is None else stock.cast(y, dtype) for y, dtype in zip(outputs, dtypes, strict=False)]
        return tuple(rounded) if isinstance(result, tuple) else rounded[0]

    def of_op(self, stock: Stock, /, **arguments: Any) -> Any:
        """The body on the arguments of a declared op, less those that the function lacks."""
        return self.bound_body(stock, {name: value for name, value in arguments.items() if self.takes(name)})()

    def bound_body(self, stock: Stock, arguments: Arguments) -> Callable[[], Any]:
        """The body alone on an example's arguments, so that a peer is not timed with lightop's handling of dtypes."""
        complete = self._defaults | arguments
        if self.results:
            complete.pop("out_dtype", None)
        return functools.partial(self.body, stock, **complete)
