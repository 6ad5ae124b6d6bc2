"""Where `optimize` uses group norm, batch norm, and what follows a convolution."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lightop._core.patterns import Node, anything, either, fusion, number, op, optional, shared, tagged, vector
from lightop._ops.spellings import RESIDUAL, X, by_channel, reciprocal_root, silu

from .batch_norm import bn_act, bn_add_relu
from .channel_affine import channel_affine_relu, channel_bias_act
from .group_norm import celu_gn, gn_act, gn_silu, groupnorm

WEIGHT, BIAS, EPS, FORMAT = optional("weight"), optional("bias"), anything("eps"), anything("data_format")


def _activated(x: Node) -> Node:
    plain = ("relu", "relu6", "gelu", "gelu_tanh", "hardswish", "sigmoid", "tanh", "softrelu")
    return either(
        *(tagged(op(act, x), act=act) for act in plain),
        *(tagged(op(act, x, anything("act_param")), act=act) for act in ("leaky_relu", "hardsigmoid")),
        tagged(silu(x), act="silu"),
    )


def _group_norm(x: Node) -> Node:
    return op("group_norm", x, anything("groups"), WEIGHT, BIAS, EPS, FORMAT)


_ACTIVATED_GROUPS = _activated(shared("normalised", _group_norm(X)))


@fusion("group norm", _group_norm(X), replays=True)
@fusion("group norm + SiLU", _ACTIVATED_GROUPS, lambda found: found["act"] == "silu", replays=True)
@fusion("group norm + activation", _ACTIVATED_GROUPS, lambda found: found["act"] != "silu", replays=True)
@fusion("CELU + group norm", _group_norm(op("celu", X, number("alpha"))), replays=True)
def _groups(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    groups: int,
    act: str = "identity",
    alpha: float | None = None,
    **options: Any,
) -> Any:
    if len(x.shape) < 2 or not kit.pays("group_norm", layer, x):
        return None
    if alpha is not None:
        return celu_gn(x, groups, alpha=alpha, out_dtype=dtype, **options)
    if act in ("identity", "silu"):
        return (gn_silu if act == "silu" else groupnorm)(x, groups, out_dtype=dtype, **options)
    return gn_act(x, groups, act=act, out_dtype=dtype, **options)


_STATISTICS = optional("running_mean"), optional("running_var")
_BATCH_NORM = either(
    op("batch_norm", X, *_STATISTICS, WEIGHT, BIAS, anything("training"), anything("momentum"), EPS),
    op("batch_norm_layer", X, anything("norm")),
)
_SUM = shared("sum", either(_BATCH_NORM + RESIDUAL, _BATCH_NORM))


def _keeps_no_more(found: Mapping[str, Any]) -> bool:
    """But for a ReLU, backward keeps the residual. So something else must too, or nothing may be able to change it."""
    if "residual" not in found or found["act"] == "relu" or found["residual"] in found["kept_anyway"]:
        return True
    return not found["is_stateful"] and len(found["residual"].users()) == 1


def _suits(kit: Any, x: Any, residual: Any) -> bool:
    if len(x.shape) < 2 or (not kit.backend.is_channels_last(x) and kit.is_permuted(x)):
        return False
    return residual is None or bool(kit.have_one_shape(x, residual))


@fusion("batch norm + activation", _activated(_SUM), _keeps_no_more, replays=True)
@fusion("batch norm", tagged(_BATCH_NORM, act="identity"), lambda found: found["is_stateful"], replays=True)
def _batch(
    kit: Any, layer: Any, dtype: Any, x: Any, act: str, residual: Any = None, norm: Any = None, **options: Any
) -> Any:
    if not _suits(kit, x, residual):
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
    if act == "relu" and residual is not None:
        return bn_add_relu(x, residual=residual, out_dtype=dtype, **options)
    return bn_act(x, act=act, residual=residual, out_dtype=dtype, **options)


def _written_out(each: Callable[[Node], Node], whole: Callable[[Node], Node]) -> Node:
    """A batch norm with fixed statistics. It shapes for the image either `each` vector, or the `whole` of two terms."""
    weight, bias, mean, variance = (each(vector(name)) for name in ("weight", "bias", "running_mean", "running_var"))
    scale = shared("scale", weight * reciprocal_root(variance + number("eps")))
    return X * whole(scale) + whole(bias - mean * scale)


_FROZEN = either(_written_out(by_channel, lambda term: term), _written_out(lambda term: term, by_channel))


@fusion("frozen batch norm", tagged(_FROZEN, act="identity"), replays=True)
@fusion(
    "frozen batch norm + activation",
    _activated(shared("sum", either(_FROZEN + RESIDUAL, _FROZEN))),
    lambda found: "residual" not in found or found["act"] == "relu",
    replays=True,
)
def _frozen(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    act: str,
    eps: float,
    act_param: float | None = None,
    residual: Any = None,
    **vectors: Any,
) -> Any:
    wants_gradient = kit.backend.wants_gradient
    if len(x.shape) != 4 or not _suits(kit, x, residual) or not kit.pays("batch_norm", layer, x) or eps < 0:
        return None
    if any([list(each.shape) != [x.shape[1]] or wants_gradient(each) for each in vectors.values()]):
        return None
    if act == "relu":
        return channel_affine_relu(x, residual=residual, eps=eps, out_dtype=dtype, **vectors)
    if act == "identity" and wants_gradient(x):
        return None  # the kernel would keep x, and the stock code keeps nothing
    return bn_act(x, act=act, act_param=act_param, training=False, eps=eps, out_dtype=dtype, **vectors)


_CONVOLVED = op("add_channel_bias", X, optional("bias"))
# The framework's sigmoid and tanh keep only their result, so keeping x must cost little.
_MOST_KEPT = 1 << 20


@fusion("convolution's bias + activation", _activated(shared("sum", _CONVOLVED)), replays=True)
@fusion("convolution's bias + residual + ReLU", tagged(op("relu", _CONVOLVED + RESIDUAL), act="relu"), replays=True)
def _after_convolution(
    kit: Any, layer: Any, dtype: Any, x: Any, bias: Any, act: str, act_param: float | None = None, residual: Any = None
) -> Any:
    if bias is None or not _suits(kit, x, residual):
        return None
    if act == "relu":
        return channel_affine_relu(x, bias, residual=residual, out_dtype=dtype)
    if act in ("sigmoid", "tanh") and math.prod(x.shape) > _MOST_KEPT and kit.backend.wants_gradient(x):
        return None
    return channel_bias_act(x, bias, act=act, act_param=act_param, out_dtype=dtype)
