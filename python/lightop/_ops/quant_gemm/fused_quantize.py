"""Row norms and gated activations that quantise their results per token. They have no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightop._core.backend import Dtype, Tensor, backend_of
from lightop._core.declaration import Attr, Check, Input, Op, Output
from lightop._core.formula import Arguments, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.activation import activation_arguments
from lightop._ops.common import EPS, EPS_IS_USABLE, ROWS, WIDTH
from lightop._ops.elementwise import activation
from lightop._ops.elementwise.activation import ACT, ACT_CHECKS, ACT_PARAM, GATE_LAST, MLP_ACT_CODES
from lightop._ops.elementwise.common import promoted
from lightop._ops.row_norm.layer_norm import layer_norm_formula
from lightop._ops.row_norm.rms_norm import rms_norm_formula

from .dense import CODE_DTYPE, quantised, quantized_outputs, rows_example

__all__ = ["bias_glu_quantize", "glu_quantize", "layernorm_quantize", "rmsnorm_quantize"]


FLOAT_DTYPE = Attr("float_dtype", "dtype")
_X, _BIAS = Input("x", (ROWS, WIDTH)), Input("bias", (WIDTH,), optional=True)


def _norm(name: str, centered: bool) -> Op:
    weight, residual = Input("weight", (WIDTH,), optional=True), Input("residual", _X.shape, optional=True)
    offset = () if centered else (Attr("weight_offset", "float", 0.0),)
    return Op(
        name=name,
        kernel="norm_quantize",
        inputs=(_X, weight, *[_BIAS] * centered, residual),
        outputs=(*quantized_outputs(_X.shape), Output("sum", _X.shape, (residual,), residual.is_present)),
        attrs=(EPS, *offset, CODE_DTYPE, FLOAT_DTYPE),
        checks=(EPS_IS_USABLE, *(Check(each.is_finite(), each.name, "be finite", each) for each in offset)),
        switches={"centered": centered},
        shardable=(ROWS,),
    )


def _glu(name: str, packed: bool) -> Op:
    return Op(
        name=name,
        kernel="glu_quantize",
        inputs=(_X, _BIAS) if packed else (Input("gate", _X.shape), Input("up", _X.shape)),
        outputs=quantized_outputs((ROWS, activation.HALF) if packed else _X.shape),
        attrs=(ACT, ACT_PARAM, *[GATE_LAST] * packed, CODE_DTYPE, FLOAT_DTYPE),
        checks=(*[activation.HAS_HALVES] * packed, *ACT_CHECKS),
        switches={"packed": packed},
        shardable=(ROWS,),
    )


OPS = (
    _norm("rmsnorm_quantize", centered=False),
    _norm("layernorm_quantize", centered=True),
    _glu("glu_quantize", packed=False),
    _glu("bias_glu_quantize", packed=True),
)


def rmsnorm_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    dtype: Dtype | None = None,
    float_dtype: Dtype | None = None,
) -> tuple[Tensor, ...]:
    """`quantize_per_token(rmsnorm(x, weight, out_dtype=float_dtype), dtype=dtype)`, in one pass.

    With a `residual` it normalises `x + residual`, and returns that sum third, in the residual's dtype.
    """
    return _normalise("rmsnorm_quantize", "rms_norm", (x, weight), residual, (eps, weight_offset, dtype), float_dtype)


def layernorm_quantize(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    dtype: Dtype | None = None,
    float_dtype: Dtype | None = None,
) -> tuple[Tensor, ...]:
    """`quantize_per_token` of `layernorm`. See `rmsnorm_quantize`."""
    return _normalise("layernorm_quantize", "layer_norm", (x, weight, bias), residual, (eps, dtype), float_dtype)


def _normalise(
    op: str, norm: str, tensors: tuple[Any, ...], residual: Any, options: tuple[Any, ...], float_dtype: Dtype | None
) -> tuple[Any, ...]:
    x, backend = tensors[0], backend_of(tensors[0])
    residual = None if residual is None else promoted(residual, x)
    if float_dtype is None:
        float_dtype = backend.autocast_dtype(norm, x if residual is None else residual)
    results = backend.call(op, *tensors, residual, *options, float_dtype)
    return (results[0], results[1]) if residual is None else tuple(results)


def glu_quantize(
    gate: Tensor,
    up: Tensor,
    *,
    act: str,
    act_param: float | None = None,
    dtype: Dtype | None = None,
    float_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_per_token(glu(gate, up, act=act, out_dtype=float_dtype), dtype=dtype)`, in one pass.

    With `act="silu"` that is SwiGLU.
    """
    chosen = activation_arguments("glu_quantize", act, act_param, MLP_ACT_CODES)
    float_dtype = activation.result_dtype(float_dtype, act, gate, up)
    quantized, scale = backend_of(gate).call("glu_quantize", gate, up, *chosen, dtype, float_dtype)
    return quantized, scale


def bias_glu_quantize(
    x: Tensor,
    bias: Tensor | None = None,
    *,
    act: str,
    act_param: float | None = None,
    gate_last: bool = False,
    dtype: Dtype | None = None,
    float_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`quantize_per_token` of `bias_glu`, which takes the halves of `x + bias`. See `glu_quantize`."""
    chosen = activation_arguments("bias_glu_quantize", act, act_param, MLP_ACT_CODES)
    float_dtype = activation.result_dtype(float_dtype, act, x, bias)
    quantized, scale = backend_of(x).call("bias_glu_quantize", x, bias, *chosen, gate_last, dtype, float_dtype)
    return quantized, scale


def _then_quantised(formula: Callable[..., Any], first: str) -> Callable[..., Any]:
    def body(stock: Stock, dtype: Dtype | None, float_dtype: Dtype | None, residual: Any = None, **given: Any) -> Any:
        float_dtype, backend = given[first].dtype if float_dtype is None else float_dtype, backend_of(given[first])
        if residual is not None:
            given[first] = stock.cast(stock.widened(given[first]) + stock.widened(residual), residual.dtype)
        y = formula(stock, **{name: stock.widened(v) if backend.is_tensor(v) else v for name, v in given.items()})
        results = quantised(stock, stock.cast(y, float_dtype), dtype)
        return results if residual is None else (*results, given[first].detach())

    return body


def _constants(whole: str, along_last_axis: str = "", **options: Any) -> Callable[[Maker, Extents], Arguments]:
    def arguments(make: Maker, shape: Extents) -> Arguments:
        shapes = dict.fromkeys(whole.split(), shape) | dict.fromkeys(along_last_axis.split(), shape[-1:])
        return {name: make.constant(own) for name, own in shapes.items()} | options

    return arguments


FORMULAS = tuple(
    Formula(function, _then_quantised(formula, first), rows_example(arguments), results=())
    for function, formula, first, arguments in (
        (rmsnorm_quantize, rms_norm_formula, "x", _constants("x residual", "weight")),
        (layernorm_quantize, layer_norm_formula, "x", _constants("x", "weight bias")),
        (glu_quantize, activation.glu_formula, "gate", _constants("gate up", act="silu")),
        (bias_glu_quantize, activation.bias_glu_formula, "x", _constants("x", "bias", act="gelu", gate_last=True)),
    )
)
