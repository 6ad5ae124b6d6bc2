"""The row norms as layers. Each is a subclass of the framework's own norm, and takes its options too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import LayerNormBase, RMSNormBase
from lightop._ops.dropout import probability

from . import ops

__all__ = [
    "LayerNorm",
    "LnAddDropout",
    "LnAddDropoutBias",
    "LnDropPath",
    "LnDropout",
    "RMSNorm",
    "RMSNormAddDropout",
    "RMSNormAddDropoutBias",
    "RMSNormDropout",
]


def _normalise(
    layer: Any, op: Callable[..., Any], activations: tuple[Tensor, ...], *parameters: Tensor | None, **options: Any
) -> Any:
    """Runs `op` over the layer's `normalized_shape`, whose axes the kernels see as one."""
    shape = layer.normalized_shape
    if len(shape) > 1 or layer.weight is None:  # else the op checks the width against the weight
        for name, tensor in zip(("x", "residual"), activations, strict=False):
            _check_trailing_shape(layer, name, tensor)
    if len(shape) == 1:
        return op(*activations, *parameters, **options)

    def merged(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else layer._backend.layer_bases.merge_last_axes(tensor, len(shape))

    result = op(*map(merged, activations), *map(merged, parameters), **options)
    if isinstance(result, tuple):
        return tuple(layer._backend.layer_bases.split_last_axis(part, shape) for part in result)
    return layer._backend.layer_bases.split_last_axis(result, shape)


def _check_trailing_shape(layer: Any, name: str, tensor: Tensor) -> None:
    if not layer._backend.is_tensor(tensor):
        raise TypeError(f"lightop.{type(layer).__name__}: {name} must be a tensor, got {type(tensor).__name__}")
    wanted = list(layer.normalized_shape)
    given = list(tensor.shape)[-len(wanted) :]
    # A static graph writes an unknown extent as -1.
    if len(given) != len(wanted) or any(g != w and g != -1 for g, w in zip(given, wanted, strict=True)):
        raise ValueError(
            f"lightop.{type(layer).__name__}: the shape of {name} must end in {wanted}, got {list(tensor.shape)}"
        )


class _WithDropout:
    training: bool

    def __init__(
        self, normalized_shape: int | Sequence[int], droprate: float = 0.5, eps: float = 1e-5, **options: Any
    ) -> None:
        super().__init__(normalized_shape, eps, **options)  # type: ignore[call-arg]  # the norm that follows
        self.droprate = probability(self, "droprate", droprate)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, droprate={self.droprate}"  # type: ignore[misc]  # as above


def _options(layer: Any, x: Tensor) -> dict[str, Any]:
    return {"p": layer.droprate, "training": layer.training, "eps": layer.eps_for(x)}


class LayerNorm(LayerNormBase):
    """The framework's layer norm, on lightop's kernels."""

    _runs_stock_if: Any = None  # see `stand_in` in _fuse/swap.py

    def forward(self, x: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x  # the stock layer's name for it
        if self._runs_stock_if is not None and self._runs_stock_if(self, x):
            return super().forward(x)
        return _normalise(self, ops.layernorm, (x,), self.weight, self.bias, eps=self.eps_for(x))


class LnDropout(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(self, ops.ln_dropout, (x,), self.weight, self.bias, **_options(self, x))


class LnAddDropout(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Tensor, residual: Tensor, *, return_sum: bool = False) -> Any:
        op, parameters = ops.ln_add_dropout, (self.weight, self.bias)
        return _normalise(self, op, (x, residual), *parameters, return_sum=return_sum, **_options(self, x))


class LnAddDropoutBias(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x + bias) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Tensor, residual: Tensor, bias: Tensor, *, return_sum: bool = False) -> Any:
        op, parameters = ops.ln_add_dropout_bias, (bias, self.weight, self.bias)
        return _normalise(self, op, (x, residual), *parameters, return_sum=return_sum, **_options(self, x))


class LnDropPath(LayerNormBase):
    """`droppath(layernorm(x))`, which zeroes whole samples along axis 0."""

    def __init__(
        self, cols: int, drop_prob: float = 0.0, eps: float = 1e-5, scale_by_keep: bool = True, **options: Any
    ) -> None:
        super().__init__(cols, eps, **options)
        self.drop_prob = probability(self, "drop_prob", drop_prob)
        self.scale_by_keep = scale_by_keep

    def forward(self, x: Tensor) -> Tensor:
        options = {"p": self.drop_prob, "training": self.training, "scale_by_keep": self.scale_by_keep}
        return _normalise(self, ops.ln_droppath, (x,), self.weight, self.bias, eps=self.eps_for(x), **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, drop_prob={self.drop_prob}"


class RMSNorm(RMSNormBase):
    """The framework's RMS norm, on lightop's kernels."""

    _runs_stock_if: Any = None

    def forward(self, x: Tensor) -> Tensor:
        if self._runs_stock_if is not None and self._runs_stock_if(self, x):
            return super().forward(x)
        return _normalise(self, ops.rmsnorm, (x,), self.weight, eps=self.eps_for(x))


class RMSNormDropout(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(self, ops.rn_dropout, (x,), self.weight, **_options(self, x))


class RMSNormAddDropout(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Tensor, residual: Tensor, *, return_sum: bool = False) -> Any:
        op = ops.rn_add_dropout
        return _normalise(self, op, (x, residual), self.weight, return_sum=return_sum, **_options(self, x))


class RMSNormAddDropoutBias(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x + bias) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Tensor, residual: Tensor, bias: Tensor, *, return_sum: bool = False) -> Any:
        op = ops.rn_add_dropout_bias
        return _normalise(self, op, (x, residual), bias, self.weight, return_sum=return_sum, **_options(self, x))
