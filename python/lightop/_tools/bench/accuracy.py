"""Random operands for a workload, and how far a contender's results on them are from the formula's in float64."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

from .host import Contender, Host
from .workload import Primitives, Shape, Tensors, Workload


class Trial:
    def __init__(self, host: Host, workload: Workload, shape: Shape, dtype: str, channels_last: bool = False) -> None:
        self.host, self.workload, self.dtype, self.channels_last = host, workload, dtype, channels_last
        shapes = workload.tensor_shapes(shape)
        self.dtypes = {name: "float32" if name in workload.float32_tensors else dtype for name in shapes}
        self.values = {name: self._random(own_shape, self.dtypes[name]) for name, own_shape in shapes.items()}
        self.integers = {name: host.integers(array) for name, array in workload.integers(shape).items()}

    def inputs(self, dtype: str | None = None) -> Tensors:
        """Each contender gets its own, since some write to them."""
        host, constants = self.host, self.workload.constants
        return {
            name: constants[name](host.leaf(value.clone(), dtype).detach() if dtype else value.clone())
            if name in constants
            else host.leaf(value.clone(), dtype or self.dtypes[name])
            for name, value in self.values.items()
        } | self.integers

    def leaves(self, tensors: Tensors) -> list[Any]:
        constants = self.workload.constants
        return [tensor for name, tensor in tensors.items() if name not in constants and tensor.is_floating_point()]

    def incoming_gradient(self, contender: Contender) -> Any:
        return self._random(tuple(contender(self.inputs(), 0.0).shape), self.workload.result_dtype or self.dtype)

    def errors(
        self, contenders: Mapping[str, Contender], reference: Primitives, incoming: Any, p: float = 0.0
    ) -> dict[str, list[float]]:
        """Of each contender's result, then of each of its gradients, relative to that tensor's largest value."""

        def results(contender: Contender, tensors: Tensors, incoming: Any) -> list[Any]:
            output, leaves = contender(tensors, p), self.leaves(tensors)
            return [output.detach(), *(self.host.gradients(output, leaves, incoming) if leaves else ())]

        def exact(tensor: Any) -> Any:
            return self.host.leaf(tensor, "float64").detach()

        def error(got: Any, want: Any) -> float:
            difference = (exact(got) - want).abs()
            # Not every framework's max() passes a NaN on.
            if math.isnan(difference.sum().item()):
                return math.nan
            return float(difference.max().item() / (want.abs().max().item() or 1))

        wanted = results(functools.partial(self.workload.formula, reference), self.inputs("float64"), exact(incoming))
        return {
            name: list(map(error, results(contender, self.inputs(), incoming), wanted))
            for name, contender in contenders.items()
        }

    def _random(self, shape: Shape, dtype: str) -> Any:
        tensor = self.host.random(shape, dtype)
        return self.host.channels_last(tensor) if self.channels_last else tensor


def worst(errors: Iterable[float]) -> float:
    # max() would pass over a NaN that is not first.
    return max(errors, key=lambda error: (math.isnan(error), error))
