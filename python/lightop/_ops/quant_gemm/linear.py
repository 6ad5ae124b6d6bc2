"""A linear layer's product with packed weights: of float rows, with a gradient for them, or of quantised ones."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.quantized_rows import QuantizedRows
from lightop._core.stock import Stock
from lightop._ops.common import OUT_DTYPE

from . import routed
from .dense import GEMM_CHECKED, HAS_OUT_DTYPE, ROW_STEP, dequantised, gemm_extents, small_integers, steps
from .expert_weights import ExpertWeights
from .experts import ACTIVATION_BITS, autocast_rows, require_experts
from .form import Form
from .packed_format import FP8, INT8, PACK_VERSION, VERSION, VERSION_CHECKS, PackedArguments, one_of, packed_arguments

__all__ = ["quantized_gemm", "quantized_linear"]

_LEADING = Axes("leading", variadic=True)


def _one_expert(packed: PackedArguments) -> tuple[tuple[Input, ...], Axes, Axes]:
    """Its tensors, and the last axes of the rows and of the result."""
    weights = tuple(replace(tensor, shape=(1, *tensor.shape[1:])) for tensor in packed.inputs)
    depth = Axes("depth", derived=packed.attr("in_channels"))
    return weights, depth, Axes("channels", derived=packed.attr("out_channels"))


def _declaration() -> Op:
    fp8 = Attr("fp8", "bool", False)
    packed = packed_arguments("", fp8)
    weights, depth, channels = _one_expert(packed)
    x = Input("x", (_LEADING, depth), differentiable=True)
    is_narrow = packed.attr("bits").equals(4)
    return Op(
        name="quantized_linear",
        kernel="quantized_linear",
        inputs=(x, *weights, Input("bias", (channels,), optional=True)),
        outputs=(Output("y", (_LEADING, channels), (x,), differentiable=True),),
        attrs=(*packed.attrs, ACTIVATION_BITS, fp8, VERSION),
        checks=(
            *VERSION_CHECKS,
            *packed.checks,
            Check(one_of(ACTIVATION_BITS, 8, 16), "activation_bits", "be 8 or 16", ACTIVATION_BITS),
            Check(is_narrow | ACTIVATION_BITS.equals(8), "activation_bits", "be 8 for 8-bit weights", ACTIVATION_BITS),
        ),
        shardable=(_LEADING,),
        backward=Backward(saves=weights, attrs=(*packed.attrs, fp8, VERSION), restores=lambda saved: {"bias": None}),
    )


def _of_quantized_rows(fp8: bool) -> Op:
    packed = packed_arguments("", fp8)
    weights, depth, channels = _one_expert(packed)
    a = Input("a", (_LEADING, depth), FP8 if fp8 else INT8)
    bits = packed.attr("bits")
    is_wide = Check(bits.equals(8), "bits", "be 8 for FP8 weights", bits)
    return Op(
        name="quantized_gemm_fp8" if fp8 else "quantized_gemm",
        kernel="quantized_linear",
        switches={"fp8": fp8},
        inputs=(a, Input("scale_a", (_LEADING, 1)), *weights, Input("bias", (channels,), optional=True)),
        outputs=(Output("y", (_LEADING, channels), (OUT_DTYPE,)),),
        attrs=(*packed.attrs, VERSION, OUT_DTYPE),
        checks=(*VERSION_CHECKS, *packed.checks, *[is_wide] * fp8, HAS_OUT_DTYPE),
        shardable=(_LEADING,),
    )


OPS = (_declaration(), _of_quantized_rows(False), _of_quantized_rows(True))


def quantized_linear(
    x: Tensor, weight: ExpertWeights, bias: Tensor | None = None, *, activation_bits: int | None = None
) -> Tensor:
    """`x @ weight.T + bias`, for float `x` [..., K] and a packed weight of one expert: 4-bit, int8 or FP8.

    With `activation_bits=8` the rows are quantised per token, which is the default for 8-bit weights. The gradient of
    `x` passes straight through that rounding.
    """
    require_one_expert("quantized_linear", weight)
    form = weight._form
    bits = (16 if form.bits == 4 else 8) if activation_bits is None else activation_bits
    y: Tensor = multiply(autocast_rows(x), weight._tensors, bias, form, bits)
    return y


def multiply(x: Any, packed: tuple[Any, ...], bias: Any, form: Form, activation_bits: int) -> Any:
    backend = backend_of(x.codes if isinstance(x, QuantizedRows) else x)
    if bias is not None and backend.wants_gradient(bias):  # which the op does not give
        if list(bias.shape) != [form.out_features]:
            raise ValueError(
                f"lightop.quantized_linear: bias must have shape [{form.out_features}], got {list(bias.shape)}"
            )
        y = multiply(x, packed, None, form, activation_bits)
        return backend.cast(backend.cast(y, backend.FLOAT32) + backend.cast(bias, backend.FLOAT32), y.dtype)
    if isinstance(x, QuantizedRows):
        return _multiply_quantized(x.codes, x.scale, packed, bias, form, x.dtype)
    options = *form.attributes(), activation_bits, form.fp8 == 1, PACK_VERSION
    return backend.call("quantized_linear", x, *packed, bias, *options)[0]


def quantized_gemm(
    a: Tensor, scale_a: Tensor, weight: ExpertWeights, bias: Tensor | None = None, *, out_dtype: Dtype
) -> Tensor:
    """`quantized_linear` with 8-bit activations, of rows `a` [..., K] that `scale_a` [..., 1] has quantised.

    They are int8, or for FP8 weights float8_e4m3fn without a NaN. It has no gradient.
    """
    require_one_expert("quantized_gemm", weight)
    y: Tensor = _multiply_quantized(a, scale_a, weight._tensors, bias, weight._form, out_dtype)
    return y


def _multiply_quantized(a: Any, scale_a: Any, packed: tuple[Any, ...], bias: Any, form: Form, out_dtype: Dtype) -> Any:
    op = "quantized_gemm_fp8" if form.fp8 else "quantized_gemm"
    return backend_of(a).call(op, a, scale_a, *packed, bias, *form.attributes(), PACK_VERSION, out_dtype)[0]


def require_one_expert(caller: str, weight: ExpertWeights) -> None:
    require_experts(caller, "weight", weight)
    if weight.num_experts != 1:
        raise ValueError(f"lightop.{caller}: weight must pack one expert, got {weight.num_experts}")


def _product(stock: Stock, x: Any, matrix: Any, bias: Any, activation_bits: int, fp8: bool) -> Any:
    rows = x if activation_bits == 16 else routed.rounded_rows(stock, x, fp8) + (x - x.detach())
    y = stock.matmul(rows, stock.cast(matrix, x.dtype), transpose_b=True)
    return y if bias is None else y + stock.cast(bias, y.dtype)


def _formula(stock: Stock, x: Any, weight: Any, bias: Any, activation_bits: int | None) -> Any:
    if not isinstance(weight, ExpertWeights):  # a peer's
        return _product(stock, x, weight, bias, 16, False)
    rows, bits = stock.widened(x), activation_bits or (16 if weight.bits == 4 else 8)
    return stock.cast(
        _product(stock, rows, routed.float_weights(stock, weight, rows.dtype)[0], bias, bits, weight.fp8), x.dtype
    )


def _gemm_formula(stock: Stock, a: Any, scale_a: Any, weight: Any, bias: Any, out_dtype: Dtype) -> Any:
    rows = dequantised(stock, a, scale_a, out_dtype)
    matrix = routed.float_weights(stock, weight, rows.dtype)[0]
    return stock.cast(_product(stock, rows, matrix, bias, 16, False), out_dtype)


def _unpacked(weight: Any, scales: Any, order: Any, fp8: bool, **attrs: Any) -> Any:
    from .checkpoints.unpacking import float_weight

    names = "bits", "out_channels", "in_channels", "group_size", "scale_dtype", "has_zero_points"
    form = Form(PACK_VERSION, 1, *(attrs[name] for name in names))._replace(fp8=fp8)
    return float_weight(form, weight[0], scales[0], None if order is None else order[0])


def _op_formula(stock: Stock, x: Any, bias: Any, activation_bits: int, **packed: Any) -> Any:
    return _product(stock, x, _unpacked(**packed), bias, activation_bits, packed["fp8"])


def _gemm_op_formula(stock: Stock, a: Any, scale_a: Any, bias: Any, out_dtype: Dtype, **packed: Any) -> Any:
    return _product(stock, dequantised(stock, a, scale_a, out_dtype), _unpacked(**packed), bias, 16, False)


def _arguments(make: Maker, shape: Extents) -> Arguments:
    m, k, n = gemm_extents(shape)
    return {"x": make.normal((m, k)), "weight": routed.example_experts(make, 1, n, k, 4), "bias": make.constant((n,))}


def _floor(shape: Extents, float_bytes: int) -> float:
    """Forward and backward each read the weights and move a row of either width."""
    m, k, n = gemm_extents(shape)
    return 2 * (n * k / 2 + m * (k + n) * float_bytes)


def _for_peers(stock: Stock, given: Arguments) -> Arguments:
    return {"weight": routed.float_weights(stock, given["weight"], given["x"].dtype)[0]}


def _gemm_arguments(make: Maker, shape: Extents) -> Arguments:
    m, k, n = gemm_extents(shape)
    rows = {"a": small_integers(make, (m, k), 127), "scale_a": steps(make, ROW_STEP, (m, 1))}
    return rows | {"weight": routed.example_experts(make, 1, n, k, 4), "out_dtype": make.dtype}


def _gemm_floor(shape: Extents, float_bytes: int) -> float:
    m, k, n = gemm_extents(shape)
    return n * k / 2 + m * (k + n * float_bytes)


def _gemm_for_peers(stock: Stock, given: Arguments) -> Arguments:
    dtype = given["out_dtype"]
    a = stock.cast(dequantised(stock, given["a"], given["scale_a"], dtype), dtype)
    return {"a": a, "scale_a": None, "weight": routed.float_weights(stock, given["weight"], dtype)}


_EXAMPLE = Example(_arguments, GEMM_CHECKED, (32, 3072, 3072), (2, 3), _floor, for_peers=_for_peers)
_GEMM_EXAMPLE = replace(_EXAMPLE, arguments=_gemm_arguments, floor=_gemm_floor, for_peers=_gemm_for_peers)
FORMULAS = (
    Formula(quantized_linear, _formula, _EXAMPLE, results=()),
    Formula(quantized_gemm, _gemm_formula, _GEMM_EXAMPLE, results=()),
)
OP_FORMULAS = {
    "quantized_linear": _op_formula,
    "quantized_gemm": functools.partial(_gemm_op_formula, fp8=False),
    "quantized_gemm_fp8": functools.partial(_gemm_op_formula, fp8=True),
}
