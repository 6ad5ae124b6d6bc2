"""Dropout with a bias and a residual, and activations with a bias or a gate."""

from __future__ import annotations

from ..._named_options import uses_tanh
from .._backend import Tensor, autocast_dtype, call, cast
from ._dropout import mask_arguments


def droppath(
    x: Tensor, *, p: float, training: bool = True, scale_by_keep: bool = True, seed: int | None = None
) -> Tensor:
    """Zeroes whole samples along axis 0 with probability `p`.

    An integer `seed` gives one mask on every framework and device; without it the mask follows the
    framework's generator.
    """
    return call("droppath", x, *mask_arguments("droppath", x, p, training, seed), scale_by_keep)[0]


def add_dropout(x: Tensor, residual: Tensor, *, p: float, training: bool = True, seed: int | None = None) -> Tensor:
    """`dropout(x) + residual`, in the residual's dtype. `seed` is as for `droppath`."""
    mask = mask_arguments("add_dropout", x, p, training, seed)
    return call("add_dropout", x, _promoted(residual, x), *mask)[0]


def bias_dropout_add(
    x: Tensor, bias: Tensor, residual: Tensor, *, p: float, training: bool = True, seed: int | None = None
) -> Tensor:
    """`dropout(x + bias) + residual`, with a 1-D bias along the last axis. See `add_dropout`."""
    mask = mask_arguments("bias_dropout_add", x, p, training, seed)
    return call("bias_dropout_add", x, bias, _promoted(residual, x, bias), *mask)[0]


def bias_gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`gelu(x + bias)`, by erf or, with `approximate="tanh"`, by tanh."""
    return call("bias_gelu", x, bias, uses_tanh("bias_gelu", approximate), autocast_dtype("gelu", x, bias))[0]


def bias_swiglu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """`silu(first half) * second half`, where the halves are those of the last axis of `x + bias`."""
    return call("bias_swiglu", x, bias, autocast_dtype("silu", x, bias))[0]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, in the gate's dtype."""
    return call("swiglu", gate, up, autocast_dtype("silu", gate, up))[0]


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate) * up`, in the gate's dtype. `approximate` is as for `bias_gelu`."""
    return call("geglu", gate, up, uses_tanh("geglu", approximate), autocast_dtype("gelu", gate, up))[0]


def _promoted(residual: Tensor, *addends: Tensor) -> Tensor:
    dtype = autocast_dtype("add", residual, *addends)
    return residual if dtype is None else cast(residual, dtype)
