"""An example's arguments on a device, and how far a contender's results on them are from the formula's in float64."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lightop._core.formula import Arguments, Example, Extents, Formula
from lightop._core.stock import Stock

from .host import Host, Step

DROP_PROBABILITY = 0.1


class Trial:
    """It is also the example's `Maker`."""

    def __init__(
        self, host: Host, formula: Formula, example: Example, shape: Extents, dtype: str, channels_last: bool = False
    ) -> None:
        self.host, self.formula, self.example, self.shape = host, formula, example, shape
        self.stock: Stock = host.stock
        self.dtype = getattr(host.library, dtype)
        self._channels_last, self._generator = channels_last, np.random.default_rng(0)
        self._incoming: list[Any] = []
        self._arguments = example.arguments(self, shape)

    def normal(self, shape: Extents, dtype: str | None = None, std: float = 1) -> Any:
        values = self.constant(shape, dtype)
        return self.host.leaf(values if std == 1 else self.stock.cast(self.stock.widened(values) * std, values.dtype))

    def constant(self, shape: Extents, dtype: str | None = None) -> Any:
        return self._random(shape, getattr(self.host.library, dtype) if dtype else self.dtype)

    def integers(self, shape: Extents, low: int, high: int) -> Any:
        return self.host.from_numpy(self._generator.integers(low, high, shape, np.int32))

    def arguments(self, exact: bool = False, **options: Any) -> Arguments:
        """Each contender gets floats of its own, since some write to them. Options that the op lacks are left out."""
        given = self._arguments | {name: value for name, value in options.items() if self.formula.takes(name)}
        float64 = self.host.library.float64

        def copied(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(copied, value))
            if not self._is_tensor(value) or not value.is_floating_point():
                return value
            copy = self.stock.cast(value.detach().clone(), float64 if exact else value.dtype)
            return self.host.leaf(copy) if value.requires_grad else copy

        arguments = {name: copied(value) for name, value in given.items()}
        return arguments | ({"out_dtype": float64} if exact and "out_dtype" in arguments else {})

    def bound(self, function: Callable[..., Any], arguments: Arguments) -> Step:
        """A call of something that has the function's signature."""
        call = inspect.BoundArguments(inspect.signature(self.formula.function), arguments)  # type: ignore[arg-type]
        return functools.partial(function, *call.args, **call.kwargs)

    def with_backward(self, forward: Step, arguments: Arguments) -> Step:
        """The step to time. One of `results` must have run, to make the incoming gradients."""
        leaves, incoming, gradients = self._leaves(arguments), self._incoming, self.stock.gradients

        def step() -> Any:
            outputs = forward()
            return gradients(outputs[: len(incoming)] if isinstance(outputs, tuple) else (outputs,), leaves, incoming)

        return step if leaves else forward

    def results(self, forward: Step, arguments: Arguments) -> tuple[list[Any], list[Any]]:
        """The outputs and what was updated in place, and then the gradients."""
        result, leaves, gradients = forward(), self._leaves(arguments), []
        outputs = result if isinstance(result, tuple) else (result,)
        self._output_bytes = sum(map(_bytes, outputs))
        if leaves:
            floats = [y for y in outputs if y.is_floating_point()]  # integers come last
            self._incoming = self._incoming or [self._random(tuple(y.shape), y.dtype) for y in floats]
            incoming = [self.stock.cast(g, y.dtype) for g, y in zip(self._incoming, floats, strict=True)]
            gradients = list(self.stock.gradients(floats, leaves, incoming))
        updated = [arguments[name] for name in self.formula.updates if arguments[name] is not None]
        return [tensor.detach() for tensor in (*outputs, *updated)], gradients

    def exact_results(self, **options: Any) -> tuple[list[Any], list[Any]]:
        """Comes after lightop's, so that the incoming gradients have the dtypes of its outputs."""
        arguments = self.arguments(exact=True, **options)
        return self.results(self.formula.bound_body(self.stock.composed, arguments), arguments)

    def floor_bytes(self) -> float:
        """One of lightop's `results` must have been the last."""
        if self.example.floor:
            return self.example.floor(self.shape, _element_bytes(self.dtype))
        if leaves := self._leaves(self._arguments):
            return 3 * sum(map(_bytes, leaves)) + 2 * self._output_bytes
        return sum(map(_bytes, self._tensors(self._arguments.values()))) + self._output_bytes

    def _random(self, shape: Extents, dtype: Any) -> Any:
        tensor = self.host.random(shape, dtype)
        return self.host.channels_last(tensor) if self._channels_last else tensor

    def _is_tensor(self, value: object) -> bool:
        return isinstance(value, self.host.library.Tensor)

    def _tensors(self, values: Iterable[Any]) -> Iterator[Any]:
        for value in values:
            yield from self._tensors(value) if isinstance(value, tuple) else [value] * self._is_tensor(value)

    def _leaves(self, arguments: Arguments) -> list[Any]:
        return [tensor for tensor in self._tensors(arguments.values()) if tensor.requires_grad]


def _bytes(tensor: Any) -> int:
    return int(math.prod(tensor.shape) * _element_bytes(tensor.dtype))


def _element_bytes(dtype: Any) -> int:
    """By its name, since OneFlow's `element_size` fails on bfloat16."""
    return int("".join(filter(str.isdigit, str(dtype))) or 8) // 8


def largest_error(host: Host, got: Iterable[Any], wanted: Iterable[Any]) -> float:
    """In any of the tensors, relative to that tensor's largest value. NaN if any has one."""

    def error(own: Any, want: Any) -> float:
        own, want = (host.stock.cast(tensor.detach(), host.library.float64) for tensor in (own, want))
        difference = (own - want).abs()
        # Not every framework's max() passes a NaN on.
        if tuple(own.shape) != tuple(want.shape) or math.isnan(difference.sum().item()):
            return math.nan
        return float(difference.max().item() / (want.abs().max().item() or 1))

    errors = [error(*pair) for pair in zip(got, wanted, strict=True)]
    return max(errors, key=lambda each: (math.isnan(each), each), default=0.0)
