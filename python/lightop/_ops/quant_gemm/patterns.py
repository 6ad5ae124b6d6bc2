"""Where `optimize` quantises the result of a norm or a gated activation at once, for all the layers that read it.

Each step declines to the one that would leave floats. So it does wherever a gradient is wanted, which the layers pass
to float rows.
"""

from collections.abc import Mapping
from typing import Any

from lightop._core.patterns import fusion, output
from lightop._ops.elementwise.patterns import GATED, OF_HALVES, has_last_halves
from lightop._ops.row_norm.patterns import fits, norm
from lightop._ops.spellings import RESIDUAL, X, dropped, with_view

from .fused_quantize import bias_glu_quantize, glu_quantize, layernorm_quantize, rmsnorm_quantize

_TRAITS: dict[str, Any] = {"quantises": True, "replays": True, "keeps_as_stock": True}


def _suit(kit: Any, *tensors: Any) -> bool:
    given = [each for each in tensors if each is not None]
    return bool(kit.are_plain(*given)) and not kit.may_keep(given) and not any([kit.is_permuted(x) for x in given])


@fusion("norm + quantise", norm(X), **_TRAITS)
@fusion("residual + norm + quantise", norm(output("total", dropped(X) + RESIDUAL)), **_TRAITS)
def _norm(
    kit: Any,
    layer: Any,
    dtype: Any,
    code_dtype: Any,
    x: Any,
    centered: bool,
    eps: float,
    shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    weight_offset: float = 0.0,
    residual: Any = None,
    total_dtype: Any = None,
    wants_total: bool = False,
    p: float = 0.0,
    training: bool = False,
) -> Any:
    if (p and training) or not fits(x, shape, weight, bias) or not _suit(kit, x, residual, weight, bias):
        return None
    if residual is not None:
        if not kit.have_one_shape(x, residual):
            return None
        if residual.dtype != total_dtype:
            x, residual = residual, kit.cast(x, total_dtype)  # the sum has the residual's dtype
    options = {"residual": residual, "eps": eps, "dtype": code_dtype, "float_dtype": dtype}
    if centered:
        return layernorm_quantize(x, weight, bias, **options)[: 2 + wants_total]
    return rmsnorm_quantize(x, weight, weight_offset=weight_offset, **options)[: 2 + wants_total]


def _is_other_gate(found: Mapping[str, Any]) -> bool:
    return found.get("act", "silu") != "silu"


@fusion("SwiGLU + quantise", GATED, lambda found: found.get("act") == "silu", **_TRAITS)
@fusion("GeGLU + quantise", GATED, lambda found: "approximate" in found, **_TRAITS)
@fusion("gated activation + quantise", GATED, _is_other_gate, **_TRAITS)
def _gated(
    kit: Any,
    layer: Any,
    dtype: Any,
    code_dtype: Any,
    gate: Any,
    up: Any,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
) -> Any:
    if len(gate.shape) == 0 or not kit.have_one_shape(gate, up) or not _suit(kit, gate, up):
        return None
    act = "gelu_tanh" if approximate == "tanh" else act
    return glu_quantize(gate, up, act=act, act_param=act_param, dtype=code_dtype, float_dtype=dtype)


@fusion("gated halves + quantise", OF_HALVES, **_TRAITS)
def _gated_halves(
    kit: Any,
    layer: Any,
    dtype: Any,
    code_dtype: Any,
    x: Any,
    axis: int,
    gate_last: bool,
    act: str = "gelu",
    approximate: str = "none",
    act_param: float | None = None,
    input_bias: Any = None,
    view: Any = None,
) -> Any:
    x = with_view(x, input_bias, view)
    if x is None or not has_last_halves(x, axis) or not _suit(kit, x, input_bias):
        return None
    act = "gelu_tanh" if approximate == "tanh" else act
    return bias_glu_quantize(
        x, input_bias, act=act, act_param=act_param, gate_last=gate_last, dtype=code_dtype, float_dtype=dtype
    )
