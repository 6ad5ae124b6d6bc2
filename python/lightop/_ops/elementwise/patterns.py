"""Where `optimize` uses the elementwise ops."""

from typing import Any

from lightop._core.patterns import either, fusion, number, op, shared, tagged, tensor
from lightop._ops.spellings import RESIDUAL, X, biased, dropped, gelu, silu, with_view

from .activation import bias_gelu, geglu, swiglu
from .dropout_add import add_dropout, bias_dropout_add, droppath

GATE, UP, KEEP = tensor("gate"), tensor("up"), number("keep")


# The framework's own GELU, with no bias to take in, is as fast.
@fusion("bias + GELU", gelu(shared("sum", biased(X))), lambda found: "input_bias" in found or found["operators"] > 1)
def _bias_gelu(
    kit: Any, layer: Any, dtype: Any, x: Any, approximate: str, input_bias: Any = None, view: Any = None
) -> Any:
    x = with_view(x, input_bias, view)
    if x is None or kit.is_permuted(x) or not kit.pays("gelu", layer, x):
        return None
    return kit.cast(bias_gelu(x, input_bias, approximate=approximate), dtype)


@fusion("SwiGLU", silu(GATE) * UP)
@fusion("GeGLU", gelu(GATE) * UP)
def _gated(kit: Any, layer: Any, dtype: Any, gate: Any, up: Any, approximate: str | None = None) -> Any:
    if not kit.line_up(gate, up) or not kit.pays("gelu", layer, gate):
        return None
    gate = kit.cast(gate, dtype) if dtype == kit.FLOAT32 else gate  # the result has the gate's dtype
    return kit.cast(geglu(gate, up, approximate=approximate) if approximate else swiglu(gate, up), dtype)


@fusion("dropout + residual", dropped(biased(X)) + RESIDUAL, lambda found: "p" in found)
def _add_dropout(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    residual: Any,
    p: float,
    training: bool,
    input_bias: Any = None,
    view: Any = None,
) -> Any:
    x, p = with_view(x, input_bias, view), p if training else 0.0
    if x is None or not (p or input_bias is not None) or not kit.line_up(x, residual):
        return None
    if not kit.pays("dropout", layer, x):
        return None
    residual = kit.cast(residual, dtype)
    if input_bias is None:
        return kit.cast(add_dropout(x, residual, p=p), dtype)
    return kit.cast(bias_dropout_add(x, input_bias, residual, p=p), dtype)


_ONES = either((1,), op("tuple", 1)) * (op("ndim", X) - 1)
_BY_SAMPLE = op("concatenate", op("tuple", op("item", op("shape", X), 0)), _ONES)
_KEPT = either(op("bernoulli", op("empty", _BY_SAMPLE), KEEP), op("floor", KEEP + op("rand", _BY_SAMPLE)))


@fusion("drop path", either(tagged(X * _KEPT / KEEP, scale_by_keep=True), tagged(X * _KEPT, scale_by_keep=False)))
def _droppath(kit: Any, layer: Any, dtype: Any, x: Any, keep: float, scale_by_keep: bool) -> Any:
    if not 0 < keep <= 1 or kit.is_permuted(x) or not kit.pays("dropout", layer, x):
        return None
    return kit.cast(droppath(x, p=1 - keep, scale_by_keep=scale_by_keep), dtype)
