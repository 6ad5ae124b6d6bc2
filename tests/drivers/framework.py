"""What the three frameworks' drivers share."""

import numpy as np

from lightop import teller
from tests.drivers import Driver
from tests.ops.quant_gemm.weights import Weights
from tests.oracle.arrays import Array
from tests.oracle.comparison import Result


class FrameworkDriver(Driver):
    """A subclass gives `api` (the adapter), `library` (the framework) and the methods marked below."""

    @classmethod
    def modes(cls, device):
        return ("eager", "graph")

    @classmethod
    def devices(cls):
        built = teller.layernorm([1], dtype="float32", device="cuda").supported
        return ["cpu", "cuda"] if built and cls.has_gpu() else ["cpu"]

    def run(self, case):
        return self.prepare_case(case)()

    def prepare_case(self, case):
        function = case.spec.function(self.api)
        options = {
            name: getattr(self.library, value) if name.endswith("dtype") and isinstance(value, str) else value
            for name, value in case.options.items()
        }
        options |= {name: value.packed_by(self) for name, value in options.items() if isinstance(value, Weights)}
        options |= case.absent

        def call(**tensors):
            return function(**tensors, **options)

        return self.prepare(call, case.tensors, case.grads, case.wanted, updated=case.updated)

    def prepare(self, function, arrays, grads=(), wanted=(), layer=None, updated=()):
        """Returns a step that runs function([layer,] **tensors) and its backward. A traced one traces only once."""
        tensors = {name: self.tensor(array, name in wanted) for name, array in arrays.items()}
        incoming = [grad and self.tensor(grad) for grad in grads]

        def as_tuple(layer, *values):
            result = function(*([] if layer is None else [layer]), **dict(zip(arrays, values, strict=True)))
            return tuple([y for y in result if y is not None]) if isinstance(result, tuple) else (result,)

        differentiate = self.differentiator(as_tuple, tensors, incoming, wanted, layer, updated)

        def step():
            outputs, gradients = differentiate()
            inputs = [(array, tensors[name]) for name, array in arrays.items() if name not in updated]
            for array, tensor in [*inputs, *zip(grads, incoming, strict=True)]:
                if array is not None:
                    np.testing.assert_array_equal(self.array(tensor).values, array.values, "an input was written to")
            named = {
                name: Array(np.zeros(arrays[name].shape), arrays[name].dtype) if grad is None else self.array(grad)
                for name, grad in zip(wanted, gradients, strict=True)
            }
            return Result(
                [self.array(output) for output in outputs], named, {n: self.array(tensors[n]) for n in updated}
            )

        return step

    def tensor(self, array, requires_grad=False):
        stored, steps = array.storage()
        tensor = self.from_numpy(np.array(stored, np.float32, order="C"), array.dtype)
        for step, argument in steps:
            tensor = self.view(tensor, step, argument)
        return self.leaf(tensor, requires_grad)

    def view(self, tensor, step, argument):
        return tensor[argument] if step == "index" else getattr(tensor, step)(list(argument))

    def array(self, tensor):
        return Array(self.to_numpy(tensor).astype(np.float64), str(tensor.dtype).rpartition(".")[2])

    @classmethod
    def has_gpu(cls):
        raise NotImplementedError

    def from_numpy(self, values, dtype):
        raise NotImplementedError

    def to_numpy(self, tensor):
        """As float32."""
        raise NotImplementedError

    def leaf(self, tensor, requires_grad):
        raise NotImplementedError

    def seed(self, value):
        raise NotImplementedError

    def assign(self, parameter, array):
        raise NotImplementedError

    def place(self, layer):
        return layer.to(self.device)

    def grad(self, outputs, inputs, incoming, **options):
        return self.library.autograd.grad(outputs, inputs, incoming, **options)

    def trace(self, function):
        """Turns function(*tensors) into a graph."""
        raise NotImplementedError

    def differentiator(self, function, tensors, incoming, wanted, layer, updated):
        """Returns () -> (outputs, gradients of `wanted`) for function(layer, *tensors)."""

        def forward(*values):
            return function(layer, *values)

        forward = self.trace(forward) if self.traced else forward

        def differentiate():
            outputs = forward(*tensors.values())
            if not wanted:
                return outputs, []
            used, grads = zip(*((o, g) for o, g in zip(outputs, incoming, strict=True) if g is not None), strict=True)
            return outputs, self.grad(list(used), [tensors[name] for name in wanted], list(grads))

        return differentiate
