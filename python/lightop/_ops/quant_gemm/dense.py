"""Per-token quantisation and the dense int8 GEMM, for inference. Differentiating through one raises an error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Axes, Check, Input, Op, Output, Shape
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.common import OUT_DTYPE, ROWS, WIDTH

from .packed_format import FP8, INT8, LARGEST_FP8

__all__ = ["gemm_w8a8", "quantize_per_token"]


TOKENS, DEPTH = Axes("tokens"), Axes("depth")
HAS_OUT_DTYPE = Check(OUT_DTYPE.differs_from(0), "out_dtype", "be float32, float16 or bfloat16", OUT_DTYPE)
CODE_DTYPE = Attr("dtype", "dtype", dtypes=(*INT8, *FP8))


def quantized_outputs(shape: Shape, dtype: Attr = CODE_DTYPE) -> tuple[Output, Output]:
    return Output("quantized", shape, (dtype, *INT8)), Output("scale", (ROWS, 1), ("float32",))


def _quantize() -> Op:
    x, dtype = Input("x", (ROWS, WIDTH)), replace(CODE_DTYPE, since=2)
    outputs = quantized_outputs(x.shape, dtype)
    return Op(
        name="quantize_per_token", kernel="quantize", inputs=(x,), outputs=outputs, attrs=(dtype,), shardable=(ROWS,)
    )


def _dense(transposed: bool) -> Op:
    """linear_w8a8 takes `b` as layers store it, because Paddle and OneFlow would copy the view `weight.T`."""
    channels = Axes("channels")
    return Op(
        name="linear_w8a8" if transposed else "gemm_w8a8",
        kernel="dense_gemm",
        inputs=(
            Input("a", (TOKENS, DEPTH), INT8),
            Input("b", (channels, DEPTH) if transposed else (DEPTH, channels), INT8, transposed=transposed),
            Input("scale_a", (Axes("scale_a_axes", True),), broadcasts_to=(TOKENS, 1)),
            Input("scale_b", (Axes("scale_b_axes", True),), broadcasts_to=(1, channels)),
            Input("bias", (channels,), optional=True),
        ),
        outputs=(Output("y", (TOKENS, channels), (OUT_DTYPE,)),),
        attrs=(OUT_DTYPE,),
        checks=(HAS_OUT_DTYPE,),
        shardable=(TOKENS, channels),
    )


OPS = (_quantize(), _dense(False), _dense(True))


def quantize_per_token(x: Tensor, *, dtype: Dtype | None = None) -> tuple[Tensor, Tensor]:
    """Returns int8 values of `x`'s shape and a float32 scale [..., 1], which maps each row's largest to 127.

    With the `dtype` float8_e4m3fn, which OneFlow lacks, the values are FP8 and the largest is 448.
    """
    quantized, scale = backend_of(x).call("quantize_per_token", x, dtype)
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
    backend = backend_of(a)
    rest = as_scale(scale_a, a), as_scale(scale_b, a), bias, out_dtype
    if (weight := backend.tensors.transpose_to_spare_a_copy(b)) is not None:
        try:
            return backend.call("linear_w8a8", a, weight, *rest)[0]
        except (TypeError, ValueError):
            pass  # the call below is refused in the caller's terms
    return backend.call("gemm_w8a8", a, b, *rest)[0]


def as_scale(scale: Any, rows: Tensor) -> Any:
    backend = backend_of(rows)
    return (
        backend.tensors.scalar(float(scale), rows)
        if isinstance(scale, (float, Real)) and backend.is_tensor(rows)
        else scale
    )


def quantised(stock: Stock, x: Any, dtype: Dtype | None = None) -> tuple[Any, Any]:
    x, is_fp8 = stock.widened(x.detach()), dtype is not None and dtype != stock.library.int8
    scale = stock.library.amax(x.abs(), [-1], True) / (LARGEST_FP8 if is_fp8 else 127)
    quotients = x / (scale + stock.cast(scale == 0, x.dtype))
    if is_fp8:
        return stock.cast(quotients.clip(-LARGEST_FP8, LARGEST_FP8), dtype), scale
    return stock.cast(quotients.round(), stock.library.int8), scale


def dequantised(stock: Stock, values: Any, scale: Any, out_dtype: Dtype) -> Any:
    """In float32, or float64 for a result in that. Values without a scale are floats already."""
    if scale is None:
        return values
    dtype = out_dtype if out_dtype == stock.library.float64 else stock.library.float32
    return stock.cast(values, dtype) * (scale if isinstance(scale, (float, Real)) else stock.cast(scale, dtype))


def _gemm_formula(stock: Stock, a: Any, b: Any, scale_a: Any, scale_b: Any, out_dtype: Dtype, bias: Any) -> Any:
    weight = stock.permuted(dequantised(stock, b, scale_b, out_dtype), [1, 0])
    y = stock.matmul(dequantised(stock, a, scale_a, out_dtype), weight, transpose_b=True)
    return stock.cast(y if bias is None else y + stock.cast(bias, y.dtype), out_dtype)


# The examples' values are small integers times a power of two, so their peers multiply the very same ones as floats.
ROW_STEP, WEIGHT_STEP = 1 / 32, 1 / 128
GEMM_CHECKED = (40, 256, 128)


def gemm_extents(shape: Extents) -> tuple[int, int, int]:
    """M, K and N, from MxKxN or MxK."""
    return shape[0], shape[1], shape[-1]


def small_integers(make: Maker, shape: Extents, largest: int) -> Any:
    values = (make.constant(shape, "float32") * ((largest + 1) / 4)).round().clip(-largest, largest)
    return make.stock.cast(values, make.stock.library.int8)


def steps(make: Maker, step: float, shape: Extents) -> Any:
    return make.constant(shape, "float32") * 0 + step


def _gemm_arguments(make: Maker, shape: Extents) -> Arguments:
    m, k, n = gemm_extents(shape)
    a, b = small_integers(make, (m, k), 127), make.stock.permuted(small_integers(make, (n, k), 7), [1, 0])
    scales = {"scale_a": steps(make, ROW_STEP, (m, 1)), "scale_b": steps(make, WEIGHT_STEP, (1, n))}
    return {"a": a, "b": b, **scales, "out_dtype": make.dtype}


def _as_floats(stock: Stock, given: Arguments) -> Arguments:
    dtype = given["out_dtype"]
    a, b = (stock.cast(dequantised(stock, given[name], given[f"scale_{name}"], dtype), dtype) for name in "ab")
    b = stock.permuted(stock.permuted(b, [1, 0]).contiguous(), [1, 0])
    return {"a": a, "b": b, "scale_a": None, "scale_b": None}


def rows_example(arguments: Callable[[Maker, Extents], Arguments]) -> Example:
    """Of an op that quantises. A quotient near a tie may round either way."""
    return Example(
        lambda make, shape: arguments(make, shape[:2]), GEMM_CHECKED, (2048, 3072), (2, 3), tolerance=1.5 / 127
    )


_ROWS = rows_example(lambda make, shape: {"x": make.constant(shape)})
_GEMM = Example(_gemm_arguments, GEMM_CHECKED, (32, 3072, 3072), (2, 3), for_peers=_as_floats)
FORMULAS = (
    Formula(quantize_per_token, quantised, _ROWS, results=()),
    Formula(gemm_w8a8, _gemm_formula, _GEMM, results=()),
)
OP_FORMULAS = {"linear_w8a8": lambda stock, b, **others: FORMULAS[1].of_op(stock, b=b.T, **others)}
