"""Attention with packed projections and a position bias that is handed from layer to layer, as in LiBai's T5 and mT5.

Releases of such a layer differ, so the rule tries each form that it knows against the stock code, on a tiny input.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import oneflow as flow
from oneflow import nn

from lightop._fuse.kit import Kit
from lightop._fuse.layers import original_class
from lightop._fuse.rules import Swap, become, quiet_subclass
from lightop.oneflow import functional
from lightop.oneflow._backend.calls import Tensor

_MASKED_BIAS = -1000.0
_SETTINGS = ("num_heads", "head_size", "is_cross_attention", "has_relative_attention_bias")
_PARTS = ("dense", "dropout", "output_dropout")
# The probe varies or stands in for each of these, so the stock code may read no others.
_PROBED = {*_SETTINGS, *_PARTS, "query", "key_value", "query_key_value", "compute_bias", "attention_dropout_prob"}
_PROBE_EXTENT = 3  # of the batch and of both sequences, so that one input suits every layout


@dataclass(frozen=True)
class Form:
    layout: str
    masks_its_bias: bool  # the bias that it makes and hands on is lowered at masked keys
    always_drops: bool  # at the rate `attention_dropout_prob`, in evaluation too

    def rate(self, layer: Any) -> float:
        return float(layer.attention_dropout_prob if self.always_drops else layer.dropout.p * layer.dropout.training)


_FORMS = [Form(*each) for each in itertools.product(("BSHD", "SBHD"), (False, True), (False, True))]
_proven: dict[tuple[Any, ...], Form | str] = {}  # text says why there is none


def rule_for(kit: Kit, layer: Any) -> Swap | None:
    if not all(name in layer._modules for name in _PARTS) or not all(name in vars(layer) for name in _SETTINGS):
        return None

    def objection(layer: Any) -> str | None:
        if not _has_plain_parts(kit, layer):
            return "its dropout or a projection has a hook or another forward"
        return form if isinstance(form := _form_of(layer), str) else None

    def apply(layer: Any) -> None:
        _form_of(layer)
        stock: Any = type(layer)
        become(_fused_class(kit, stock))(layer)

    return Swap(apply, "attention, in calls with a boolean mask and no cache", objection)


@functools.cache
def _fused_class(kit: Kit, stock: Any) -> type:
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        layer = kit.origin(self)
        form = None if layer is None else _proven.get(_key(stock, layer))
        if isinstance(form, Form) and _has_plain_parts(kit, layer):
            states, others, mask, cache, use_cache, bias, _ = _in_order(*arguments, **options)
            if cache is None and not use_cache and _fits(kit, layer, form, states, others, mask, bias):
                return _attend(self, form, lambda: form.rate(layer), states, others, mask, bias)
        return stock.forward(self, *arguments, **options)

    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return quiet_subclass(stock, {"__module__": __name__, "forward": forward})


def _in_order(
    hidden_states: Any,
    encoder_states: Any = None,
    attention_mask: Any = None,
    past_key_value: Any = None,
    use_cache: Any = False,
    position_bias: Any = None,
    query_length: Any = None,
) -> tuple[Any, ...]:
    return hidden_states, encoder_states, attention_mask, past_key_value, use_cache, position_bias, query_length


def _key(stock: Any, layer: Any) -> tuple[Any, ...]:
    """What a proof depends on."""
    return stock.forward, flow.matmul, flow.softmax, *(getattr(layer, name) for name in _SETTINGS)


def _has_plain_parts(kit: Kit, layer: Any) -> bool:
    """The rule does the dropout's work, and a hook on a part that runs earlier could change the dropout."""
    earlier = [part for name, part in layer._modules.items() if part is not None and name not in _PARTS]
    is_unhooked = all(kit.is_plain(part, type(part)) for part in earlier)
    return is_unhooked and kit.is_plain(layer.dropout, nn.Dropout) and kit.is_own(nn.Dropout.forward)


def _extents(layer: Any, form: Form, states: Tensor, others: Tensor | None) -> tuple[int, int, int, int]:
    """Those of the scores."""
    batch, sequence = form.layout.index("B"), form.layout.index("S")
    keys = (states if others is None else others).shape[sequence]
    return states.shape[batch], layer.num_heads, states.shape[sequence], keys


def _fits(kit: Kit, layer: Any, form: Form, states: Any, others: Any, mask: Any, bias: Any) -> bool:
    """A mask of numbers is left, since the stock code multiplies by whatever values it holds."""
    sequences, batch = [states] if others is None else [states, others], form.layout.index("B")
    if (others is not None) != bool(layer.is_cross_attention) or not kit.takes(*sequences):
        return False
    if not all(x.is_global and x.ndim == 3 and x.shape[batch] == states.shape[batch] for x in sequences):
        return False
    if not kit.backend.is_tensor(mask) or mask.dtype != flow.bool or not (bias is None or kit.takes(bias)):
        return False
    scores = _extents(layer, form, states, others)
    return all(
        x.is_global and x.ndim == 4 and all(got in (1, want) for got, want in zip(x.shape, scores, strict=True))
        for x in ([mask] if bias is None else [mask, bias])
    )


def _attend(
    layer: Any,
    form: Form,
    rate: Callable[[], float],
    states: Tensor,
    others: Tensor | None,
    mask: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    placement, heads, depth = states.placement, layer.num_heads, layer.head_size
    mask = mask.to_global(placement=placement)
    if bias is None:
        bias = _first_bias(layer, form, mask, *_extents(layer, form, states, others)[2:])
    bias = bias.to_global(placement=placement)

    # The stock code gives all masked keys one score, so a query that sees none attends to all alike. Zeroing that query
    # and its bias does the same.
    sees_a_key = mask.any(dim=3, keepdim=True)
    masked_bias = flow.where(mask, bias, flow.logical_not(sees_a_key).to(bias.dtype).log())  # -inf, or zero
    options = {"layout": form.layout, "scale": 1.0, "bias": masked_bias}
    kept = sees_a_key.permute(["BHSD".index(axis) for axis in form.layout])
    outer, inner, _ = states.shape
    if others is None:
        packed = layer.query_key_value(states).reshape(outer, inner, heads, 3, depth)
        kept = kept.to(packed.dtype).unsqueeze(4)
        packed = packed * flow.cat([kept, flow.ones_like(kept), flow.ones_like(kept)], dim=3)
        context = functional.fused_self_attention(packed.flatten(2), heads, p=rate(), **options)
    else:
        q = layer.query(states).reshape(outer, inner, heads, depth)
        packed = layer.key_value(others.to_global(placement=placement))
        k, v = packed.reshape(*others.shape[:2], heads, 2 * depth).chunk(2, 3)
        context = functional.attention(q * kept.to(q.dtype), k, v, p=rate(), **options).flatten(2)
    return layer.output_dropout(layer.dense(context)), bias


def _first_bias(layer: Any, form: Form, mask: Tensor, queries: int, keys: int) -> Tensor:
    if layer.has_relative_attention_bias:
        bias = layer.compute_bias(queries, keys, placement=mask.placement)
    else:
        bias = flow.zeros((1, layer.num_heads, queries, keys), **_replicated(mask.placement))
    return bias + flow.logical_not(mask).to(bias.dtype) * _MASKED_BIAS if form.masks_its_bias else bias


def _replicated(placement: Any) -> dict[str, Any]:
    return {"placement": placement, "sbp": [flow.sbp.broadcast] * placement.ranks.ndim}


def _form_of(layer: Any) -> Form | str:
    stock = original_class(layer)
    if (key := _key(stock, layer)) not in _proven:
        _proven[key] = _objection_to_code(stock, layer) or _probe(stock, layer)
    return _proven[key]


def _objection_to_code(stock: Any, layer: Any) -> str | None:
    own, wanted = ([*inspect.signature(each).parameters.values()] for each in (stock.forward, _in_order))
    if [(each.name, each.default) for each in own[1:]] != [(each.name, each.default) for each in wanted]:
        return "its forward has other arguments than its rule"
    if hasattr(stock.forward, "__wrapped__"):
        return "its forward has a decorator"
    read = {name for name in stock.forward.__code__.co_names if hasattr(layer, name) and not hasattr(nn.Module, name)}
    return f"its forward reads {min(unknown)}, which its rule does not" if (unknown := read - _PROBED) else None


def _probe(stock: Any, layer: Any) -> Form | str:
    """The form that gives the stock results and gradients. No part of the layer runs."""
    weight = next(layer.dense.parameters(), None)
    if weight is None or not weight.is_global:
        return "its parameters are not global tensors"
    rng, extent, width = np.random.default_rng(0), _PROBE_EXTENT, layer.num_heads * layer.head_size

    def tensor(values: Any) -> Tensor:
        return flow.tensor(values, **_replicated(weight.placement))

    def leaf(*shape: int) -> Tensor:
        return tensor(rng.standard_normal(shape, np.float32) * layer.head_size**-0.25).requires_grad_()

    states = leaf(extent, extent, width if layer.is_cross_attention else 3 * width)
    others = leaf(extent, extent, 2 * width) if layer.is_cross_attention else None
    table, given = (leaf(1, layer.num_heads, extent, extent) for _ in range(2))
    visible = rng.random((extent, 1, extent, extent)) < 0.6
    visible[0, 0, 0], visible[0, 0, 1] = False, True
    mask, leaves = tensor(visible), [x for x in (states, others, table, given) if x is not None]

    double = object.__new__(stock)
    vars(double).update(vars(layer), **dict.fromkeys(("query", "key_value", "query_key_value"), lambda x: x * 1.5))
    vars(double).update(dense=lambda x: x * 2, output_dropout=lambda x: x + 1, dropout=nn.Dropout(0.0))
    vars(double).update(compute_bias=lambda *lengths, placement: table * 2, attention_dropout_prob=0.0)

    def outcome(forward: Any) -> list[Any]:
        results = [result for bias in (None, given) for result in forward(bias)]
        loss = sum(x.sum() for x in leaves) + sum(result.sin().sum() for result in results[::2])
        return [x.numpy() for x in (*results, *flow.autograd.grad(loss, leaves))]

    def by_stock(bias: Tensor | None) -> Any:
        return stock.forward(double, states, others, mask, position_bias=bias)

    def agrees(form: Form, wanted: list[Any]) -> bool:
        got = outcome(functools.partial(_attend, double, form, lambda: 0.0, states, others, mask))
        return [x.shape for x in got] == [x.shape for x in wanted] and all(
            np.allclose(*pair, rtol=1e-2, atol=1e-2) for pair in zip(got, wanted, strict=True)
        )

    with flow.enable_grad():
        try:
            wanted, forms = outcome(by_stock), _FORMS
            # At a rate of 1 the result is certain: that of `output_dropout` on zeros.
            for training, (layers_rate, own_rate) in itertools.product((False, True), ((0.0, 1.0), (1.0, 0.0))):
                double.dropout.train(training).p = layers_rate
                vars(double)["attention_dropout_prob"] = own_rate
                result = by_stock(given)[0].numpy()
                forms = [form for form in forms if np.allclose(result, 1 if form.rate(double) else wanted[2])]
        except Exception as error:  # such as an operator with no kernel on this device
            return f"its forward fails on a probe: {str(error).strip().splitlines()[:1]}"
        return next((form for form in forms if agrees(form, wanted)), "it computes something else than its rule")
