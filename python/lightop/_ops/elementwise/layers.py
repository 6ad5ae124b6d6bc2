"""The elementwise ops as layers. None has parameters: a bias belongs to the layer before, and is passed in.

A keyword-only tensor in `forward` is the original Lightop's name for a positional one.
"""

from __future__ import annotations

from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import Layer
from lightop._ops.dropout import probability

from . import activation, dropout_add
from .activation import uses_tanh

__all__ = [
    "AddDropout",
    "DropPath",
    "FuseBiasDropoutAdd",
    "FuseBiasGelu",
    "FuseBiasSwiGLU",
    "GeGLU",
    "ReluDropout",
    "SwiGLU",
]


class DropPath(Layer):
    """Zeroes whole samples along axis 0."""

    def __init__(self, drop_prob: float = 0.0, scale_by_keep: bool = True) -> None:
        super().__init__()
        self.drop_prob = probability(self, "drop_prob", drop_prob)
        self.scale_by_keep = scale_by_keep

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.drop_prob == 0:
            return x  # as the frameworks' dropout layers do, to spare a copy
        return dropout_add.droppath(x, p=self.drop_prob, scale_by_keep=self.scale_by_keep)

    def extra_repr(self) -> str:
        return f"drop_prob={self.drop_prob}, scale_by_keep={self.scale_by_keep}"


class AddDropout(Layer):
    """`dropout(x) + residual`."""

    def __init__(self, rate: float = 0.5) -> None:
        super().__init__()
        self.rate = probability(self, "rate", rate)

    def forward(self, x: Any = None, residual: Any = None, *, inputA: Any = None, inputB: Any = None) -> Any:
        x, residual = inputA if x is None else x, inputB if residual is None else residual
        return dropout_add.add_dropout(x, residual, p=self.rate, training=self.training)

    def extra_repr(self) -> str:
        return f"rate={self.rate}"


class FuseBiasDropoutAdd(Layer):
    """`dropout(x + bias) + residual`."""

    def __init__(self, droprate: float = 0.5) -> None:
        super().__init__()
        self.droprate = probability(self, "droprate", droprate)

    def forward(self, x: Any = None, bias: Any = None, residual: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        return dropout_add.bias_dropout_add(x, bias, residual, p=self.droprate, training=self.training)

    def extra_repr(self) -> str:
        return f"droprate={self.droprate}"


class ReluDropout(Layer):
    """`dropout(relu(x))`, or without `use_relu` the dropout alone. It runs the framework's own two operators."""

    def __init__(self, use_relu: bool = True, droprate: float = 0.5) -> None:
        super().__init__()
        if use_relu not in (False, True):
            raise TypeError(f"lightop.ReluDropout: use_relu must be a bool, got {use_relu!r}. A rate is droprate=")
        self.use_relu = use_relu
        self.droprate = probability(self, "droprate", droprate)

    def forward(self, x: Any = None, *, input_x: Any = None) -> Any:
        x, stock = input_x if x is None else x, self._backend.layer_bases.functional
        return stock.dropout(stock.relu(x) if self.use_relu else x, p=float(self.droprate), training=self.training)

    def extra_repr(self) -> str:
        return f"use_relu={self.use_relu}, droprate={self.droprate}"


class _Gelu(Layer):
    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        uses_tanh(type(self).__name__, approximate)
        self.approximate = approximate

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class FuseBiasGelu(_Gelu):
    """`gelu(x + bias)`."""

    def forward(self, x: Any = None, bias: Any = None, *, input: Any = None) -> Any:
        return activation.bias_gelu(input if x is None else x, bias, approximate=self.approximate)


class GeGLU(_Gelu):
    """`gelu(gate) * up`."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return activation.geglu(gate, up, approximate=self.approximate)


class FuseBiasSwiGLU(Layer):
    """`silu(first half) * second half`, of `x + bias`."""

    def forward(self, x: Any = None, bias: Any = None, *, input: Any = None) -> Any:
        return activation.bias_swiglu(input if x is None else x, bias)


class SwiGLU(Layer):
    """`silu(gate) * up`."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return activation.swiglu(gate, up)
