"""Quantised products, for inference. Differentiating through one raises an error."""

from __future__ import annotations

from numbers import Real
from typing import Any

from ..._argument_types import type_error
from ..._ops.quant_gemm import PACK_VERSION
from .. import _tensors as tensors
from .._backend import FLOATS, Dtype, Tensor, autocast_operand_dtype, call, cast, is_tensor
from ._expert_weights import ExpertWeights

_NO_EXPERT = -1


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values of `x`'s shape and a float32 scale [..., 1], which maps each row's largest to 127."""
    quantized, scale = call("quantize_per_token", x)
    return quantized, scale


def gemm_w8a8(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor | float,
    scale_b: Tensor | float,
    *,
    out_dtype: Dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`(a @ b) * scale_a * scale_b + bias`, for int8 `a` [M, K] and `b` [K, N], with exact integer sums.

    The scales are one value, [M, 1] and [1, N]. `b` is fastest as the view `weight.T` of an [N, K] weight.
    """
    rest = _as_scale(scale_a, a), _as_scale(scale_b, a), bias, out_dtype
    if (weight := tensors.transpose_to_spare_a_copy(b)) is not None:
        try:
            return call("linear_w8a8", a, weight, *rest)[0]
        except (TypeError, ValueError):
            pass  # the call below is refused in the caller's terms
    return call("gemm_w8a8", a, b, *rest)[0]


def moe_gemm_w8a8(
    a: Tensor,
    scale_a: Tensor | float,
    experts: ExpertWeights,
    topk_ids: Tensor,
    *,
    out_dtype: Dtype,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """Multiplies int8 rows, [M, K] or [M, top_k, K], by the 8-bit experts that `topk_ids` [M, top_k] names.

    The result is [M, top_k, N], times `topk_weights` if they are given. The id -1 gives zeros.
    """
    return _moe_gemm("moe_gemm_w8a8", (a, _as_scale(scale_a, a)), experts, topk_ids, topk_weights, out_dtype)


def moe_gemm_w4a8(
    a: Tensor,
    scale_a: Tensor | float,
    experts: ExpertWeights,
    topk_ids: Tensor,
    *,
    out_dtype: Dtype,
    topk_weights: Tensor | None = None,
) -> Tensor:
    """`moe_gemm_w8a8` for 4-bit experts."""
    return _moe_gemm("moe_gemm_w4a8", (a, _as_scale(scale_a, a)), experts, topk_ids, topk_weights, out_dtype)


def moe_gemm_w4a16(
    x: Tensor, experts: ExpertWeights, topk_ids: Tensor, *, topk_weights: Tensor | None = None
) -> Tensor:
    """`moe_gemm_w4a8` for float rows, which are not quantised. The result has their dtype."""
    return _moe_gemm("moe_gemm_w4a16", (_autocast(x),), experts, topk_ids, topk_weights)


def fused_experts(
    x: Tensor,
    w1: ExpertWeights,
    w2: ExpertWeights,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation_bits: int | None = None,
) -> Tensor:
    """The SwiGLU expert block: for each row of `x` [M, H], the weighted sum of its experts' `w2(silu(gate) * up)`.

    `w1` packs [E, 2I, H], the gate's half first, and `w2` packs [E, H, I]. With `activation_bits=8` the rows of each
    product are quantised per token. That is the default if either has 8-bit weights, and otherwise 16 is.
    """
    op = "fused_experts"
    require_experts(op, "w1", w1)
    require_experts(op, "w2", w2)
    first, second = w1._form, w2._form
    if activation_bits is None:
        activation_bits = 16 if first.bits == second.bits == 4 else 8
    inputs = _autocast(x), topk_ids, topk_weights, *w1._tensors, *w2._tensors
    y: Tensor = call(op, *inputs, *first.attributes(), *second.attributes(), activation_bits, PACK_VERSION)[0]
    _check_ids(op, topk_ids, first.num_experts)
    return y


def require_experts(caller: str, name: str, experts: object) -> None:
    if not isinstance(experts, ExpertWeights):
        raise type_error(caller, name, "the ExpertWeights that pack_experts returns", experts)


def _moe_gemm(
    op: str, rows: tuple[Any, ...], experts: ExpertWeights, ids: Tensor, weights: Tensor | None, *options: Any
) -> Tensor:
    require_experts(op, "experts", experts)
    form = experts._form
    y: Tensor = call(op, *rows, ids, weights, *experts._tensors, *form.attributes(), PACK_VERSION, *options)[0]
    _check_ids(op, ids, form.num_experts)
    return y


def _check_ids(op: str, topk_ids: Tensor, count: int) -> None:
    """Comes after the op, which checks the tensor's dtype and is safe with any id."""
    ids = tensors.values_at_hand(topk_ids)
    if ids is not None and ids.size:
        for extreme in (ids.min(), ids.max()):
            if not _NO_EXPERT <= extreme < count:
                raise ValueError(f"lightop.{op}: topk_ids must be from 0 to {count - 1}, or -1 for none, got {extreme}")


def _as_scale(scale: Any, rows: Tensor) -> Any:
    return tensors.scalar(float(scale), rows) if isinstance(scale, (float, Real)) and is_tensor(rows) else scale


def _autocast(x: Tensor) -> Tensor:
    narrow = autocast_operand_dtype("matmul", x) if is_tensor(x) else None
    return x if narrow is None or x.dtype not in FLOATS else cast(x, narrow)
