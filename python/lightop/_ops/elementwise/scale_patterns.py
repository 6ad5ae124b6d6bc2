"""Where `optimize` scales a branch as it adds it to a residual: layer scale, and a diffusion transformer's gate."""

from collections.abc import Mapping
from typing import Any

from lightop._core.patterns import either, fusion, shared, tensor, vector
from lightop._ops.spellings import RESIDUAL, X, are_in_rows, before_casts, by_channel, path_dropped

from .scale_add import gate_add, scale_add

_LAYER_SCALED = X * vector("scale")
LAYER_SCALE_SUM = either(path_dropped(shared("scaled", _LAYER_SCALED)), _LAYER_SCALED) + RESIDUAL
GATE_SUM = X * tensor("gate") + RESIDUAL


def is_layer_scale(found: Mapping[str, Any]) -> bool:
    """A norm's weight is left to that norm. A handwritten one ends in a product."""
    return before_casts(found["x"]).op not in ("layer_norm", "rms_norm", "mul")


def is_gate(found: Mapping[str, Any]) -> bool:
    """Much code adds a product to something. A gate has been given an axis for the tokens, or is one of many chunks."""
    gate = before_casts(found["gate"])
    gate = getattr(gate, "hint", None) or gate
    if gate.op == "piece":
        source = gate.args[0]
        is_by_sample = source.op == "chunk" and source.args[1].value in range(3, 13)
    elif gate.op == "item":
        is_by_sample = gate.args[1].value in ((slice(None), None), (slice(None), None, slice(None)))
    else:
        is_by_sample = gate.op == "unsqueeze" and gate.args[1].value in (1, -2)
    return is_by_sample and found["residual"].op != "mul"  # as in a rotary embedding


def by_sample(parameter: Any, x: Any) -> Any:
    """As [B, C], if it has one value for each sample and channel of x. Else None."""
    shape = list(x.shape)
    if len(shape) < 3 or shape[0] < 0:  # an extent that a graph does not know may turn out to broadcast
        return None
    if list(parameter.shape) != [shape[0], *[1] * (len(shape) - 2), shape[-1]]:
        return None
    for _ in shape[2:]:
        parameter = parameter.squeeze(1)
    return parameter


@fusion("layer scale + residual", LAYER_SCALE_SUM, is_layer_scale, replays=True, only_reads=("residual",))
@fusion("gate + residual", GATE_SUM, is_gate, only_reads=("residual",))
def scaled_sum(
    kit: Any,
    layer: Any,
    dtype: Any,
    x: Any,
    residual: Any,
    scale: Any = None,
    gate: Any = None,
    keep: float = 1.0,
    scale_by_keep: bool = True,
) -> Any:
    if not are_in_rows(kit, x, residual) or not kit.pays("dropout", layer, x):
        return None
    if gate is not None:
        gate = by_sample(gate, x)
        return None if gate is None else kit.cast(gate_add(x, gate, kit.cast(residual, dtype)), dtype)
    if len(x.shape) < 2 or list(scale.shape) != [x.shape[-1]] or not 0 < keep <= 1:
        return None
    return kit.cast(scale_add(x, scale, kit.cast(residual, dtype), p=1 - keep, scale_by_keep=scale_by_keep), dtype)


_CHANNELS_SCALED = X * by_channel(vector("scale"))
_CHANNEL_SCALE_SUM = either(path_dropped(shared("scaled", _CHANNELS_SCALED)), _CHANNELS_SCALED) + RESIDUAL


@fusion("layer scale + residual", _CHANNEL_SCALE_SUM, is_layer_scale, only_reads=("residual",))
def _over_channels(kit: Any, layer: Any, dtype: Any, x: Any, residual: Any, **options: Any) -> Any:
    """Where both are channels-last, as their stock sum then is."""
    if not all([len(each.shape) == 4 and kit.backend.is_channels_last(each) for each in (x, residual)]):
        return None
    y = scaled_sum(kit, layer, dtype, kit.permuted(x, [0, 2, 3, 1]), kit.permuted(residual, [0, 2, 3, 1]), **options)
    return None if y is None else kit.permuted(y, [0, 3, 1, 2])
