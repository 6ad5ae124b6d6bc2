"""The row norms as layers. Each is a subclass of the framework's own norm, and takes its options too.

A keyword-only tensor in `forward` is the name that the stock layer or the original Lightop gives `x`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import LayerNormBase, RMSNormBase
from lightop._ops.dropout import probability
from lightop._ops.positions import refuse_device_as_flag

from . import layer_norm, rms_norm

__all__ = [
    "AddLn",
    "LayerNorm",
    "LnAddDropout",
    "LnAddDropoutBias",
    "LnDropPath",
    "LnDropout",
    "RMSNorm",
    "RMSNormAdd",
    "RMSNormAddDropout",
    "RMSNormAddDropoutBias",
    "RMSNormDropout",
    "RMSNormTorch",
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
        self,
        normalized_shape: int | Sequence[int],
        droprate: float = 0.5,
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, device=device, dtype=dtype, **options)  # type: ignore[call-arg]
        self.droprate = probability(self, "droprate", droprate)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, droprate={self.droprate}"  # type: ignore[misc]  # the norm that follows


def _options(layer: Any, x: Tensor) -> dict[str, Any]:
    return {"p": layer.droprate, "training": layer.training, "eps": layer.eps_for(x)}


class LayerNorm(LayerNormBase):
    """The framework's layer norm, on lightop's kernels."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        refuse_device_as_flag(self, arguments, 2, "elementwise_affine")
        super().__init__(*arguments, **options)

    def forward(self, x: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        return _normalise(self, layer_norm.layernorm, (x,), self.weight, self.bias, eps=self.eps_for(x))


class AddLn(LayerNormBase):
    """`layernorm(x + residual)`, and with `return_sum` the sum as well."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, device=device, dtype=dtype, **options)

    def forward(self, x: Any = None, residual: Any = None, *, return_sum: bool = False, X: Any = None) -> Any:
        x = X if x is None else x
        options = {"p": 0.0, "eps": self.eps_for(x), "return_sum": return_sum}
        return _normalise(self, layer_norm.ln_add_dropout, (x, residual), self.weight, self.bias, **options)


class LnDropout(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x))`."""

    def forward(self, x: Any = None, *, X: Any = None) -> Any:
        x = X if x is None else x
        return _normalise(self, layer_norm.ln_dropout, (x,), self.weight, self.bias, **_options(self, x))


class LnAddDropout(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Any = None, residual: Any = None, *, return_sum: bool = False, X: Any = None) -> Any:
        x = X if x is None else x
        op, parameters = layer_norm.ln_add_dropout, (self.weight, self.bias)
        return _normalise(self, op, (x, residual), *parameters, return_sum=return_sum, **_options(self, x))


class LnAddDropoutBias(_WithDropout, LayerNormBase):
    """`layernorm(dropout(x + bias) + residual)`, and with `return_sum` the sum as well."""

    def forward(
        self, x: Any = None, residual: Any = None, bias: Any = None, *, return_sum: bool = False, X: Any = None
    ) -> Any:
        x = X if x is None else x
        op, parameters = layer_norm.ln_add_dropout_bias, (bias, self.weight, self.bias)
        return _normalise(self, op, (x, residual), *parameters, return_sum=return_sum, **_options(self, x))


class LnDropPath(LayerNormBase):
    """`droppath(layernorm(x))`, which zeroes whole samples along axis 0."""

    def __init__(
        self,
        cols: int,
        drop_prob: float = 0.0,
        eps: float = 1e-5,
        scale_by_keep: bool = True,
        device: Any = None,
        dtype: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(cols, eps, device=device, dtype=dtype, **options)
        self.drop_prob = probability(self, "drop_prob", drop_prob)
        self.scale_by_keep = scale_by_keep

    def forward(self, x: Tensor) -> Tensor:
        options = {"p": self.drop_prob, "training": self.training, "scale_by_keep": self.scale_by_keep}
        return _normalise(self, layer_norm.ln_droppath, (x,), self.weight, self.bias, eps=self.eps_for(x), **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, drop_prob={self.drop_prob}"


class RMSNorm(RMSNormBase):
    """The framework's RMS norm, on lightop's kernels."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        refuse_device_as_flag(self, arguments, 2, "elementwise_affine")
        super().__init__(*arguments, **options)

    def forward(self, x: Tensor) -> Tensor:
        return _normalise(self, rms_norm.rmsnorm, (x,), self.weight, eps=self.eps_for(x))


class RMSNormTorch(RMSNormBase):
    """Normalises the last axis alone, whatever the weight's shape, and gives the weight's dtype."""

    def __init__(self, dim: Any = None, eps: float = 1e-5, elementwise_affine: bool = True, **options: Any) -> None:
        refuse_device_as_flag(self, (dim, eps, elementwise_affine), 2, "elementwise_affine")
        shape = options.pop("normalized_shape", dim)
        super().__init__(shape, eps, elementwise_affine=elementwise_affine, **options)

    def forward(self, x: Any = None, *, hidden_states: Any = None) -> Any:
        x = hidden_states if x is None else x
        backend, weight = self._backend, self.weight
        _check_trailing_shape(self, "x", x)
        if weight is None or len(self.normalized_shape) == 1:
            return rms_norm.rmsnorm(x, weight, eps=self.eps_for(x), out_dtype=(x if weight is None else weight).dtype)
        y = rms_norm.rmsnorm(x, eps=self.eps_for(x), out_dtype=backend.FLOAT32)
        return backend.cast(y * backend.cast(weight, y.dtype).reshape(list(self.normalized_shape)), weight.dtype)


class RMSNormAdd(RMSNormBase):
    """`rmsnorm(x + residual)`, and with `return_sum` the sum as well. With `inplace`, evaluation overwrites `x`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        device: Any = None,
        dtype: Any = None,
        inplace: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, device=device, dtype=dtype, **options)
        self.inplace = inplace

    def forward(self, x: Any = None, residual: Any = None, *, return_sum: bool = False, X: Any = None) -> Any:
        x = X if x is None else x
        options = {"p": 0.0, "eps": self.eps_for(x), "return_sum": return_sum}
        result = _normalise(self, rms_norm.rn_add_dropout, (x, residual), self.weight, **options)
        if self.training or not self.inplace:
            return result
        x[...] = self._backend.cast(result[0] if return_sum else result, x.dtype)
        return (x, result[1]) if return_sum else x

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, inplace={self.inplace}"


class RMSNormDropout(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x))`."""

    def forward(self, x: Any = None, *, inputA: Any = None) -> Any:
        x = inputA if x is None else x
        return _normalise(self, rms_norm.rn_dropout, (x,), self.weight, **_options(self, x))


class RMSNormAddDropout(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x) + residual)`, and with `return_sum` the sum as well."""

    def forward(self, x: Any = None, residual: Any = None, *, return_sum: bool = False, X: Any = None) -> Any:
        x = X if x is None else x
        op = rms_norm.rn_add_dropout
        return _normalise(self, op, (x, residual), self.weight, return_sum=return_sum, **_options(self, x))


class RMSNormAddDropoutBias(_WithDropout, RMSNormBase):
    """`rmsnorm(dropout(x + bias) + residual)`, and with `return_sum` the sum as well."""

    def forward(
        self, x: Any = None, residual: Any = None, bias: Any = None, *, return_sum: bool = False, X: Any = None
    ) -> Any:
        x = X if x is None else x
        op = rms_norm.rn_add_dropout_bias
        return _normalise(self, op, (x, residual), bias, self.weight, return_sum=return_sum, **_options(self, x))
