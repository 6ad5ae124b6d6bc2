"""The softmaxes as layers. `input` in `forward` is the name that Megatron and the original Lightop give `x`."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any

from lightop._core.backend import Tensor
from lightop._core.layers import Layer
from lightop._ops.dropout import probability
from lightop._ops.positions import ambiguous

from . import ops

__all__ = ["AttnMaskType", "FuseLogSoftmax", "FuseSoftmax", "FusedScaleMaskSoftmax", "FusedScaleMaskSoftmaxDropout"]


# The members of Megatron's AttnMaskType, and whether each is causal.
_IS_CAUSAL = {
    **dict.fromkeys(("padding", "no_mask", "arbitrary"), False),
    **dict.fromkeys(("causal", "padding_causal", "causal_bottom_right"), True),
}


class AttnMaskType(Enum):
    """For `attn_mask_type`. Megatron's own enum serves too."""

    __module__ = "lightop"  # for pickles

    padding = 1
    causal = 2


class _AlongAxis(Layer):
    def __init__(self, half_to_float: bool = False, dim: int | None = None) -> None:
        super().__init__()
        # The original Lightop has had these two in either order.
        if not isinstance(half_to_float, bool):
            raise ambiguous(self, 0, half_to_float, "half_to_float", "dim")
        self.half_to_float = half_to_float
        self.dim = dim

    def _apply_op(self, op: Callable[..., Tensor], x: Tensor) -> Tensor:
        return op(
            x, -1 if self.dim is None else self.dim, out_dtype=self._backend.FLOAT32 if self.half_to_float else None
        )

    def extra_repr(self) -> str:
        return f"half_to_float={self.half_to_float}, dim={self.dim}"


class FuseSoftmax(_AlongAxis):
    """Softmax along `dim`, by default the last. With `half_to_float` the result is float32."""

    def forward(self, x: Any = None, *, input: Any = None) -> Any:
        return self._apply_op(ops.softmax, input if x is None else x)


class FuseLogSoftmax(_AlongAxis):
    """The logarithm of `FuseSoftmax`."""

    def forward(self, x: Any = None, *, input: Any = None) -> Any:
        return self._apply_op(ops.log_softmax, input if x is None else x)


class FusedScaleMaskSoftmax(Layer):
    """Megatron's layer of this name. `attn_mask_type` is a member of its enum, or that member's name.

    The kernel takes every shape and computes in float32, so the fusion switch, `mask_func` and
    `softmax_in_fp32` have nothing to choose. With either `input_in_` flag the result keeps x's dtype under autocast.
    """

    p = 0.0

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: Enum | str,
        scaled_masked_softmax_fusion: bool,
        mask_func: Any,
        softmax_in_fp32: bool,
        scale: float | None,
    ) -> None:
        super().__init__()
        name, mask_type = type(self).__name__, str(getattr(attn_mask_type, "name", attn_mask_type))
        if input_in_fp16 and input_in_bf16:
            raise ValueError(f"lightop.{name}: at most one of input_in_fp16 and input_in_bf16 may be set, got both")
        if mask_type not in _IS_CAUSAL:
            raise ValueError(
                f"lightop.{name}: attn_mask_type must be one of {', '.join(_IS_CAUSAL)}, got {attn_mask_type!r}"
            )
        self.keeps_dtype = input_in_fp16 or input_in_bf16
        self.causal = _IS_CAUSAL[mask_type]
        self.scale = 1.0 if scale is None else scale

    def forward(self, x: Any = None, mask: Any = None, *, input: Any = None) -> Any:
        x = input if x is None else x
        out_dtype = x.dtype if self.keeps_dtype and self._backend.is_tensor(x) else None
        return ops.scale_mask_softmax_dropout(
            x, mask, scale=self.scale, causal=self.causal, p=self.p, training=self.training, out_dtype=out_dtype
        )

    def extra_repr(self) -> str:
        return f"scale={self.scale}, causal={self.causal}"


class FusedScaleMaskSoftmaxDropout(FusedScaleMaskSoftmax):
    """`FusedScaleMaskSoftmax`, then dropout."""

    def __init__(
        self,
        input_in_fp16: bool,
        input_in_bf16: bool,
        attn_mask_type: Enum | str,
        scaled_masked_softmax_fusion: bool,
        mask_func: Any,
        softmax_in_fp32: bool,
        scale: float | None,
        p: float = 0.5,
    ) -> None:
        super().__init__(
            input_in_fp16,
            input_in_bf16,
            attn_mask_type,
            scaled_masked_softmax_fusion,
            mask_func,
            softmax_in_fp32,
            scale,
        )
        self.p = probability(self, "p", p)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, p={self.p}"
