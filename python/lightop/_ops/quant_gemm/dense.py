"""Per-token quantisation and the dense int8 GEMM, for inference. Differentiating through one raises an error."""

from __future__ import annotations

from numbers import Real
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Axes, Check, Input, Op, Output
from lightop._ops.common import OUT_DTYPE, ROWS, WIDTH

from .packed_format import INT8

__all__ = ["gemm_w8a8", "quantize_per_token"]


TOKENS, DEPTH = Axes("tokens"), Axes("depth")
HAS_OUT_DTYPE = Check(OUT_DTYPE.differs_from(0), "out_dtype", "be float32, float16 or bfloat16", OUT_DTYPE)


def _quantize() -> Op:
    x = Input("x", (ROWS, WIDTH))
    outputs = Output("quantized", x.shape, INT8), Output("scale", (ROWS, 1), ("float32",))
    return Op(name="quantize_per_token", kernel="quantize", inputs=(x,), outputs=outputs, shardable=(ROWS,))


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


def quantize_per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int8 values of `x`'s shape and a float32 scale [..., 1], which maps each row's largest to 127."""
    quantized, scale = backend_of(x).call("quantize_per_token", x)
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
