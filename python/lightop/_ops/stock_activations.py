"""Each activation in a framework's own operators, for the calls that no kernel takes."""

from collections.abc import Callable
from typing import Any


def stock_activations(functional: Any) -> dict[str, Callable[[Any, float], Any]]:
    """In PyTorch's spelling, given a framework's `nn.functional`. An adapter replaces those that differ."""
    return {
        "identity": lambda x, _: x,
        "relu": lambda x, _: functional.relu(x),
        "relu6": lambda x, _: functional.relu6(x),
        "clipped_relu": lambda x, ceiling: functional.hardtanh(x, 0.0, ceiling),
        "leaky_relu": lambda x, slope: functional.leaky_relu(x, slope),
        "softrelu": lambda x, _: functional.softplus(x),
        "abs": lambda x, _: x.abs(),
        "power": lambda x, exponent: x.pow(exponent),
        "sigmoid": lambda x, _: x.sigmoid(),
        "tanh": lambda x, _: x.tanh(),
        "silu": lambda x, _: functional.silu(x),
        "gelu": lambda x, _: functional.gelu(x),
        "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
        "hardswish": lambda x, _: functional.hardswish(x),
        "hardsigmoid": lambda x, slope: functional.hardtanh(x.float() * slope + 0.5, 0.0, 1.0),
    }
