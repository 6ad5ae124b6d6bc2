"""The steps of a fused block. Each checks its parts on every call, and where it cannot fuse them it calls them."""

import operator
from typing import Any

_AFTER_BATCH_NORM = ("relu", "relu6", "leaky_relu", "silu", "hardswish", "gelu", "gelu_tanh")

# From the kinds of two layers that run one after the other.
PAIRS: dict[tuple[str | None, str | None], str] = {
    **{("batch_norm", activation): "batch norm + activation" for activation in _AFTER_BATCH_NORM},
    ("group_norm", "silu"): "group norm + SiLU",
    ("celu", "group_norm"): "CELU + group norm",
    ("linear", "gelu"): "bias + GELU",
    ("linear", "gelu_tanh"): "bias + GELU",
}
# The break-evens that a kit's `pays` is asked about.
FUSIONS = ("dropout", "gelu", "row_norm", "group_norm", "batch_norm")
ROW_NORMS = ("layer_norm", "rms_norm")


class FusedSteps:
    """Mixed into classes that other people wrote, hence the prefix. In nn.Graph, `self` and the parts are proxies."""

    _lightop_kit: Any

    def _lightop_pair(self, first: Any, second: Any, x: Any) -> Any:
        """`second(first(x))`."""
        kit = self._lightop_kit
        y = _fused_pair(kit, first, second, x, None)
        return kit.run(second, kit.run(first, x)) if y is None else y

    def _lightop_norm_add_act(self, norm: Any, activation: Any, x: Any, residual: Any, in_place: bool = False) -> Any:
        """`activation(norm(x) + residual)`."""
        kit = self._lightop_kit
        fits = kit.kind(norm) == "batch_norm" and _can_add(kit, x, residual)
        y = _fused_pair(kit, norm, activation, x, residual) if fits else None
        if y is not None:
            return y
        return activation((operator.iadd if in_place else operator.add)(norm(x), residual))

    def _lightop_add(self, dropout: Any, x: Any, residual: Any) -> Any:
        """`residual + dropout(x)`."""
        kit = self._lightop_kit
        p = _drop_rate(kit, dropout, x, residual)
        if p and kit.pays("dropout", dropout, x):
            return kit.functional.add_dropout(x, residual, p=p)
        return residual + dropout(x)

    def _lightop_add_norm(self, norm: Any, dropout: Any, x: Any, residual: Any, return_sum: bool = False) -> Any:
        """`norm(residual + dropout(x))`, and with `return_sum` the sum as well."""
        kit = self._lightop_kit
        kind, p = kit.kind(norm), _drop_rate(kit, dropout, x, residual)
        if p is not None and kind in ROW_NORMS and kit.pays("dropout" if p else "row_norm", norm, x):
            shape, eps = kit.row_norm_options(norm)
            if list(shape) == list(x.shape)[-1:]:
                options = {"p": p, "eps": eps, "return_sum": return_sum}
                if kind == "rms_norm":
                    return kit.functional.rn_add_dropout(x, residual, norm.weight, **options)
                return kit.functional.ln_add_dropout(x, residual, norm.weight, norm.bias, **options)
        total = self._lightop_add(dropout, x, residual)
        return (norm(total), total) if return_sum else norm(total)


def run_in_sequence(self: Any, input: Any) -> Any:
    """A Sequential's forward. If its layers have changed since its pairs were found, those just do not fuse."""
    waiting = None
    for position, layer in enumerate(self):
        if waiting is not None:
            input, waiting = self._lightop_pair(waiting, layer, input), None
        elif position in self._lightop_pairs_at and position + 1 < len(self):
            waiting = layer
        else:
            input = self._lightop_kit.run(layer, input)
    return input


def _can_add(kit: Any, x: Any, residual: Any) -> bool:
    """The fused sums do not broadcast, and have the residual's dtype."""
    if not kit.has_kernels(x) or not kit.has_kernels(residual):
        return False
    return list(x.shape) == list(residual.shape) and (residual.dtype == x.dtype or residual.dtype == kit.FLOAT32)


def _drop_rate(kit: Any, dropout: Any, x: Any, residual: Any) -> float | None:
    """None if the dropout and the sum cannot be fused."""
    if kit.kind(dropout) != "dropout" or not _can_add(kit, x, residual):
        return None
    return float(dropout.p) if dropout.training else 0.0


def _fused_pair(kit: Any, first: Any, second: Any, x: Any, residual: Any) -> Any:
    """None if they cannot be fused, or that does not pay."""
    kind, next_kind = kit.kind(first), kit.kind(second)
    if (kind, next_kind) not in PAIRS or not kit.has_kernels(x):
        return None
    if kind == "linear":
        if first.bias is None or not kit.pays("gelu", first, x, [*list(x.shape)[:-1], first.bias.shape[0]]):
            return None
        y = kit.without_bias(first, x)
        approximate = "tanh" if next_kind == "gelu_tanh" else "none"
        return kit.functional.bias_gelu(y, kit.cast(first.bias, y.dtype), approximate=approximate)

    norm = second if kind == "celu" else first
    if not kit.pays("batch_norm" if kind == "batch_norm" else "group_norm", norm, x):
        return None
    affine = {"weight": norm.weight, "bias": norm.bias}
    if kind == "celu":
        return kit.functional.celu_gn(x, alpha=kit.parameter(first), **affine, **kit.group_norm_options(norm))
    if kind == "group_norm":
        return kit.functional.gn_silu(x, **affine, **kit.group_norm_options(norm))
    options = kit.begin_batch_norm(norm, x)
    if next_kind == "relu":
        return kit.functional.bn_relu(x, residual=residual, **affine, **options)
    slope = kit.parameter(second) if next_kind == "leaky_relu" else None
    return kit.functional.bn_act(x, act=next_kind, act_param=slope, residual=residual, **affine, **options)
