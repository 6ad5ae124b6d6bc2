"""PyTorch calls whose batch repeats a few samples, so that a reference on those checks a result of any size throughout.

No period divides a power of two, so an offset that wraps round lands on other values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.oracle import philox

PERIOD = 3
DROPOUT = {"p": 0.25, "seed": 5}
# A few roundings to float16, as a share of a tensor's largest value. A wrong address costs about all of it.
TOLERANCE = 2**-8


def dropped(x, repeat):
    """Dropout of the batch's `repeat`th period."""
    kept = philox.kept(x.shape, **DROPOUT, first=repeat * x.numel())
    return x * torch.from_numpy(kept) / (1 - DROPOUT["p"])


@dataclass
class Periodic:
    function: Callable  # (*batched, *shared) -> one tensor
    reference: Callable  # the same in float64. With dropout, it first takes the function that drops.
    batched: list  # one period of each
    shared: list = field(default_factory=list)
    axes: tuple = ()  # of the batch in the first few tensors, if it is not their first
    trains: bool = True
    has_dropout: bool = False
    incoming_scale: float = 1.0  # less keeps a float16 gradient finite when the whole batch is summed into it

    def __post_init__(self):
        self.axes = (*self.axes, *[0] * (len(self.batched) - len(self.axes)))
        self.incoming = self.first_period = None

    def repeats_past(self, elements):
        """Enough to put a whole period of the largest tensor beyond that index."""
        return math.ceil(elements / max(tensor.numel() for tensor in self.batched)) + 1

    def wanted(self, repeat=0):
        """The result and the gradients for one period."""
        tensors = self._leaves(t.double() if is_float(t) else t for t in self.batched + self.shared)
        y = self.reference(*[lambda x: dropped(x, repeat)] * self.has_dropout, *tensors)
        if self.incoming is None:
            self.incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
            self.incoming = (self.incoming * self.incoming_scale).half()
        return self._with_gradients(y, tensors, self.incoming)

    def arguments(self, device, repeats):
        """The inputs, and then the incoming gradient."""

        def tiled(tensor, axis=0):
            return tensor.to(device).repeat([repeats if each == axis else 1 for each in range(tensor.ndim)])

        self.first_period = self.wanted()
        inputs = [*map(tiled, self.batched, self.axes), *(tensor.to(device) for tensor in self.shared)]
        return self._leaves(inputs), tiled(self.incoming) if self.trains else None

    def step(self, inputs, incoming):
        return self._with_gradients(self.function(*inputs), inputs, incoming)

    def check(self, results, repeats):
        """A mask differs from period to period, so with dropout only the two ends are known."""
        last_period = self.wanted(repeats - 1) if self.has_dropout else None
        axes = [0, *self.axes, *[None] * len(self.shared)]
        for index, (got, want, axis) in enumerate(zip(results, self.first_period, axes, strict=True)):
            name = f"the gradient of input {index - 1}" if index else "the result"
            if want is None or (axis is None and self.has_dropout):
                continue
            if axis is None:
                assert_near(got, want * repeats, name)
                continue
            periods = got.unflatten(axis, (repeats, PERIOD))
            if self.has_dropout:
                assert_near(periods.select(axis, 0), want, f"the start of {name}")
                assert_near(periods.select(axis, -1), last_period[index], f"the end of {name}")
            else:
                assert_near(periods.amin(axis), want, f"the least of {name}")
                assert_near(periods.amax(axis), want, f"the greatest of {name}")

    def _leaves(self, tensors):
        return [t.detach().requires_grad_() if self.trains and is_float(t) else t for t in tensors]

    def _with_gradients(self, y, inputs, incoming):
        if not self.trains:
            return [y, *[None] * len(inputs)]
        grads = iter(torch.autograd.grad(y, list(filter(is_float, inputs)), incoming.to(y.dtype)))
        return [y.detach(), *(next(grads) if is_float(tensor) else None for tensor in inputs)]


def is_float(argument):
    return torch.is_tensor(argument) and argument.is_floating_point()


def assert_near(got, want, name):
    tolerance = TOLERANCE * want.abs().max().item()
    assert 0 < tolerance < math.inf, name
    torch.testing.assert_close(got.cpu().double(), want, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}")
