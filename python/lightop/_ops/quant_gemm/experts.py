"""GEMMs over a mixture of quantised experts, for inference. Differentiating through one raises an error."""

from __future__ import annotations

from typing import Any, cast

from lightop._core.arguments import type_error
from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Check, Input, Op, Output
from lightop._core.formula import Formula
from lightop._core.stock import Stock
from lightop._ops.common import OUT_DTYPE
from lightop._ops.mlp import experts as floats

from . import routed
from .dense import DEPTH, HAS_OUT_DTYPE, TOKENS, as_scale
from .expert_weights import ExpertWeights
from .packed_format import INT8, PACK_VERSION, VERSION, VERSION_CHECKS, one_of, packed_arguments

__all__ = ["fused_experts", "moe_gemm_fp8", "moe_gemm_w4a8", "moe_gemm_w4a16", "moe_gemm_w8a8"]


SLOTS = Axes("top_k")
ACTIVATION_BITS = Attr("activation_bits", "int")
TOPK_IDS = Input("topk_ids", (TOKENS, SLOTS), ("int32", "int64"))
_NO_EXPERT = -1


def _moe_gemm_op(weight_bits: int, activation_bits: int, fp8: bool = False) -> Op:
    experts, own_slots = packed_arguments("", fp8), Axes("own_slots", variadic=True)
    bits, ins = experts.attr("bits"), experts.attr("in_channels")
    if is_quantized := activation_bits == 8:
        rows = Input("a", (TOKENS, own_slots, DEPTH), INT8)
        operands: tuple[Input, ...] = (
            rows,
            Input("scale_a", (Axes("scale_axes", True),), broadcasts_to=(TOKENS, own_slots, 1)),
        )
    else:
        rows = Input("x", (TOKENS, own_slots, DEPTH))
        operands = (rows,)
    shape = (TOKENS, SLOTS, Axes("channels", derived=experts.attr("out_channels")))
    return Op(
        name="moe_gemm_fp8" if fp8 else f"moe_gemm_w{weight_bits}a{activation_bits}",
        kernel="moe_gemm",
        switches={"fp8": fp8},
        inputs=(*operands, TOPK_IDS, Input("topk_weights", TOPK_IDS.shape, optional=True), *experts.inputs),
        outputs=(Output("y", shape, (OUT_DTYPE if is_quantized else rows,)),),
        attrs=(*experts.attrs, VERSION, *[OUT_DTYPE] * is_quantized),
        checks=(
            *VERSION_CHECKS,
            *experts.checks,
            *[HAS_OUT_DTYPE] * is_quantized,
            Check(bits.equals(weight_bits), "experts", f"have {weight_bits} bits", bits),
            Check(rows.rank <= 3, rows.name, "have 2 or 3 axes", rows.rank),
            Check(
                rows.rank.equals(2) | rows.extent(1).equals(SLOTS.extent),
                rows.name,
                ("have one row for each token, or the ", SLOTS.extent, " of top_k"),
                rows.extent(1),
            ),
            Check(DEPTH.extent.equals(ins), rows.name, ("have the experts' ", ins, " input channels"), DEPTH.extent),
        ),
        shardable=(TOKENS,),
    )


def _fused_experts() -> Op:
    fp8 = Attr("fp8", "bool", False, since=2)
    x, first, second = Input("x", (TOKENS, DEPTH)), packed_arguments("w1_", fp8), packed_arguments("w2_", fp8)
    hidden, inner, both_halves = first.attr("in_channels"), second.attr("in_channels"), first.attr("out_channels")
    all_narrow = first.attr("bits").equals(4) & second.attr("bits").equals(4)
    return Op(
        name="fused_experts",
        kernel="fused_experts",
        inputs=(x, TOPK_IDS, Input("topk_weights", TOPK_IDS.shape), *first.inputs, *second.inputs),
        outputs=(Output("y", x.shape, (x,)),),
        attrs=(*first.attrs, *second.attrs, ACTIVATION_BITS, VERSION, fp8),
        checks=(
            *VERSION_CHECKS,
            *first.checks,
            *second.checks,
            Check(one_of(ACTIVATION_BITS, 8, 16), "activation_bits", "be 8 or 16", ACTIVATION_BITS),
            Check(all_narrow | ACTIVATION_BITS.equals(8), "activation_bits", "be 8 for 8-bit weights", ACTIVATION_BITS),
            Check(DEPTH.extent.equals(hidden), "x", ("have w1's ", hidden, " input channels"), DEPTH.extent),
            Check(
                both_halves.equals(inner * 2),
                "w1",
                ("have ", inner * 2, " output channels, twice w2's input"),
                both_halves,
            ),
            Check(
                second.attr("out_channels").equals(hidden),
                "w2",
                ("have ", hidden, " output channels, like w1's input"),
                second.attr("out_channels"),
            ),
        ),
        shardable=(TOKENS,),
    )


OPS = (_moe_gemm_op(8, 8), _moe_gemm_op(4, 8), _moe_gemm_op(4, 16), _moe_gemm_op(8, 16, fp8=True), _fused_experts())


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
    return _moe_gemm("moe_gemm_w8a8", (a, as_scale(scale_a, a)), experts, topk_ids, topk_weights, out_dtype)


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
    return _moe_gemm("moe_gemm_w4a8", (a, as_scale(scale_a, a)), experts, topk_ids, topk_weights, out_dtype)


def moe_gemm_w4a16(
    x: Tensor, experts: ExpertWeights, topk_ids: Tensor, *, topk_weights: Tensor | None = None
) -> Tensor:
    """`moe_gemm_w4a8` for float rows, which are not quantised. The result has their dtype."""
    return _moe_gemm("moe_gemm_w4a16", (autocast_rows(x),), experts, topk_ids, topk_weights)


def moe_gemm_fp8(x: Tensor, experts: ExpertWeights, topk_ids: Tensor, *, topk_weights: Tensor | None = None) -> Tensor:
    """`moe_gemm_w4a16` for FP8 experts. It quantises the rows to FP8, per token."""
    return _moe_gemm("moe_gemm_fp8", (autocast_rows(x),), experts, topk_ids, topk_weights)


def fused_experts(
    x: Tensor,
    w1: ExpertWeights | Tensor,
    w2: ExpertWeights | Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation_bits: int | None = None,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    act: str = "silu",
    act_param: float | None = None,
    limit: float | None = None,
    up_offset: float = 0.0,
    interleaved: bool = False,
    weight_layout: str = "out_in",
) -> Tensor:
    """The gated expert block: for each row of `x` [M, H], the weighted sum of its experts' `w2(act(gate) * up)`.

    `w1` is [E, 2I, H], the gate's half first, and `w2` is [E, H, I]. Both are floats, or both are packed.

    Float experts have every gradient, and take the options from `b1` on. `b1` is [E, 2I] and `b2` [E, H], and `act` is
    as for `bias_act`. `limit` clamps the gate from above and `up` on both sides, and `up_offset` is then added to `up`.
    With `interleaved` the gates are w1's even channels. With `weight_layout="in_out"` each expert's are transposed.

    Packed experts are SwiGLU, for inference. With `activation_bits=8` the rows of each product are quantised per token.
    That is the default if either has 8-bit weights, and otherwise 16 is.
    """
    op, options = "fused_experts", floats.Options(b1, b2, act, act_param, limit, up_offset, interleaved, weight_layout)
    if backend_of(x).is_tensor(w1):
        if activation_bits is not None:
            raise ValueError(f"lightop.{op}: activation_bits must be None for float weights, got {activation_bits}")
        result: Tensor = floats.float_experts(autocast_rows(x), w1, w2, topk_weights, topk_ids, options)
        _check_ids(op, topk_ids, cast("Tensor", w1).shape[0])
        return result
    if not isinstance(w1, ExpertWeights):
        raise type_error(op, "w1", "a tensor, or the ExpertWeights that pack_experts returns", w1)
    require_experts(op, "w2", w2)
    options.require_defaults()
    first, second = w1._form, w2._form
    if first.fp8 != second.fp8:
        raise ValueError(f"lightop.{op}: w1 and w2 must both be FP8, or neither, got {w1} and {w2}")
    if activation_bits is None:
        activation_bits = 16 if first.bits == second.bits == 4 else 8
    inputs = autocast_rows(x), topk_ids, topk_weights, *w1._tensors, *w2._tensors
    y: Tensor = backend_of(x).call(
        op, *inputs, *first.attributes(), *second.attributes(), activation_bits, PACK_VERSION, first.fp8 == 1
    )[0]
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
    if form.fp8 != int(op == "moe_gemm_fp8"):
        raise ValueError(f"lightop.{op}: experts must {'not ' * form.fp8}be FP8, got {experts}")
    y: Tensor = backend_of(ids).call(
        op, *rows, ids, weights, *experts._tensors, *form.attributes(), PACK_VERSION, *options
    )[0]
    _check_ids(op, ids, form.num_experts)
    return y


def _check_ids(op: str, topk_ids: Tensor, count: int) -> None:
    """Comes after the op, which checks the tensor's dtype and is safe with any id."""
    ids = backend_of(topk_ids).tensors.values_at_hand(topk_ids)
    if ids is not None and ids.size:
        for extreme in (ids.min(), ids.max()):
            if not _NO_EXPERT <= extreme < count:
                raise ValueError(f"lightop.{op}: topk_ids must be from 0 to {count - 1}, or -1 for none, got {extreme}")


def autocast_rows(x: Tensor) -> Tensor:
    backend = backend_of(x)
    narrow = backend.autocast_operand_dtype("matmul", x) if backend.is_tensor(x) else None
    return x if narrow is None or x.dtype not in backend.FLOATS else backend.cast(x, narrow)


def _block_formula(
    stock: Stock,
    x: Any,
    w1: Any,
    w2: Any,
    topk_weights: Any,
    topk_ids: Any,
    activation_bits: int | None,
    **options: Any,
) -> Any:
    if isinstance(w1, ExpertWeights) or activation_bits is not None:
        return routed.expert_block(stock, x, w1, w2, topk_weights, topk_ids, activation_bits)
    return floats.formula(stock, x, w1, w2, topk_weights, topk_ids, floats.Options(**options))


FORMULAS = (
    Formula(moe_gemm_w8a8, routed.int8_product, routed.product_example(8, 8), results=()),
    Formula(moe_gemm_w4a8, routed.int8_product, routed.product_example(4, 8), results=()),
    Formula(moe_gemm_w4a16, routed.float_product, routed.product_example(4, 16), results=()),
    Formula(moe_gemm_fp8, routed.float_product, routed.product_example(8, 16, fp8=True), results=()),
    Formula(fused_experts, _block_formula, routed.block_example(), floats.EXAMPLE, results=()),
)
# Those formulas read the weights and the routing on the host, so none can stand in for an op in a graph.
OP_FORMULAS = dict.fromkeys(op.name for op in OPS)
