"""Where `optimize` uses group norm and batch norm."""

import math
from collections.abc import Mapping
from typing import Any

from lightop._core.patterns import Node, anything, either, fusion, number, op, optional, shared, tagged
from lightop._ops.spellings import RESIDUAL, X, silu

from .batch_norm import bn_act
from .group_norm import celu_gn, gn_silu, groupnorm

WEIGHT, BIAS, EPS, FORMAT = optional("weight"), optional("bias"), anything("eps"), anything("data_format")


def _group_norm(x: Node) -> Node:
    return op("group_norm", x, anything("groups"), WEIGHT, BIAS, EPS, FORMAT)


@fusion("group norm", _group_norm(X))
@fusion("group norm + SiLU", tagged(silu(shared("normalised", _group_norm(X))), then_silu=True))
@fusion("CELU + group norm", _group_norm(op("celu", X, number("alpha"))))
def _groups(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    groups: int,
    then_silu: bool = False,
    alpha: float | None = None,
    **options: Any,
) -> Any:
    if len(x.shape) < 2 or not kit.pays("group_norm", layer, x):
        return None
    if alpha is not None:
        return celu_gn(x, groups, alpha=alpha, out_dtype=dtype, **options)
    return (gn_silu if then_silu else groupnorm)(x, groups, out_dtype=dtype, **options)


_STATISTICS = optional("running_mean"), optional("running_var")
_BATCH_NORM = either(
    op("batch_norm", X, *_STATISTICS, WEIGHT, BIAS, anything("training"), anything("momentum"), EPS),
    op("batch_norm_layer", X, anything("norm")),
)
_SUM = shared("sum", either(_BATCH_NORM + RESIDUAL, _BATCH_NORM))
_ACTIVATED = either(
    *(tagged(op(act, _SUM), act=act) for act in ("relu", "relu6", "gelu", "gelu_tanh", "hardswish", "sigmoid", "tanh")),
    *(tagged(op(act, _SUM, anything("act_param")), act=act) for act in ("leaky_relu", "hardsigmoid")),
    tagged(silu(_SUM), act="silu"),
)


def _keeps_no_more(found: Mapping[str, Any]) -> bool:
    """Backward keeps the residual. So something else must keep it too, or else nothing may be able to change it."""
    if "residual" not in found or found["residual"] in found["kept_anyway"]:
        return True
    return not found["is_stateful"] and len(found["residual"].users()) == 1


@fusion("batch norm + activation", _ACTIVATED, _keeps_no_more)
@fusion("batch norm", tagged(_BATCH_NORM, act="identity"), lambda found: found["is_stateful"])
def _batch(
    kit: Any, layer: Any, dtype: Any, x: Any, act: str, residual: Any = None, norm: Any = None, **options: Any
) -> Any:
    if len(x.shape) < 2 or (not kit.backend.is_channels_last(x) and kit.is_permuted(x)):
        return None
    if residual is not None and not kit.have_one_shape(x, residual):
        return None
    if not kit.pays("lone_batch_norm" if act == "identity" else "batch_norm", layer if norm is None else norm, x):
        return None
    if norm is not None:
        options |= {
            "weight": norm.weight,
            "bias": norm.bias,
            **kit.backend.layer_bases.BatchNorm2dBase.begin_step(norm, x),
        }
    elif options["training"] and math.prod(x.shape) == x.shape[1]:
        return None  # the stock layer refuses one value for each channel
    return bn_act(x, act=act, residual=residual, out_dtype=dtype, **options)
