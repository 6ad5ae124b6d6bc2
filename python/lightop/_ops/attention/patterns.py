"""Where `optimize` uses attention: for a softmax between two products, and for the framework's own fused call."""

import math
from typing import Any

from lightop._core.backend import backend_of
from lightop._core.patterns import Node, anything, either, fusion, number, op, tensor
from lightop._ops.autocast import as_matmul_operands
from lightop._ops.spellings import are_numbers, dropped, filled, scaled

from .ops import attention, fused_self_attention
from .payoff import Payoff, broadcasts_to, operands_fit

Q, K, V = tensor("q"), tensor("k"), tensor("v")
# A logit that is set to this or less gets no probability in float32, as long as another is of an ordinary size.
_HIDING = -1e4


def _written_out() -> Node:
    logits = scaled(op("matmul", either(Q * number("q_scale"), Q), K, anything("transposes_k")))
    scores = either(op("tanh", either(logits / number("cap_divisor"), logits)) * number("softcap"), logits)
    biased = either(scores + tensor("bias"), scores)
    twice = either(biased + tensor("second_bias"), op("add_if_given", biased, anything("second_bias")), biased)
    return op("matmul", dropped(op("softmax", filled(twice), number("axis"))), V, False)


@fusion("attention", _written_out(), keeps_result=True)
def _softmax_attention(
    kit: Any,
    layer: Any,
    dtype: Any,
    q: Any,
    k: Any,
    v: Any,
    transposes_k: bool,
    axis: int,
    q_scale: float = 1.0,
    scale: Any = 1.0,
    divisor: Any = 1.0,
    cap_divisor: float = 1.0,
    softcap: float | None = None,
    bias: Any = None,
    second_bias: Any = None,
    hidden: Any = None,
    fill: Any = None,
    p: Any = 0.0,
    training: Any = False,
) -> Any:
    stock, rank = kit.backend.stock, len(q.shape)
    if not (rank in (3, 4) and len(k.shape) == len(v.shape) == rank and axis in (-1, rank - 1)):
        return None
    if not are_numbers(scale, divisor, p) or divisor * cap_divisor == 0 or not (softcap is None or softcap > 0):
        return None
    if not stock.can_merge_axes((q, k, v)):
        return None
    if rank == 3:
        q, k, v = [stock.viewable(each).unsqueeze(0) for each in (q, k, v)]
    k = k if transposes_k else kit.permuted(k, [0, 1, 3, 2])
    if not operands_fit(q, k, v, "BHSD", False):
        return None
    scores = (*q.shape[:3], k.shape[2])
    biases = [each for each in (bias, second_bias) if each is not None]
    if not all([kit.takes(each) and len(each.shape) <= rank and broadcasts_to(each, scores) for each in biases]):
        return None
    if hidden is not None and not _hides(kit, hidden, fill, scores[-rank:]):
        return None
    # Filled logits get weight where no other is larger. With a bias, which may mask too, only its values say where.
    weighs_hidden = hidden is not None and (fill > -math.inf or stock.weighs_infinite_rows(q))
    if weighs_hidden and biases:
        return None
    bias_dtype = kit.promoted(q, (), *[each.dtype for each in biases]) if biases else None
    payoff = Payoff(q, q.shape[3], v.shape[3], layer.training, bias_dtype)
    if payoff.dtype != dtype or not payoff.beats_softmax(*scores):
        return None

    scale = q_scale * scale / divisor / cap_divisor * (1.0 if softcap is None else softcap)
    bias = biases[0] + biases[1] if len(biases) == 2 else biases[0] if biases else None
    options = {"scale": scale, "softcap": softcap, "masked_out": hidden, "p": p, "training": training}
    y = attention(q, k, v, layout="BHSD", bias=as_stock_bias(bias), **options)
    if weighs_hidden:  # a query whose keys are all hidden then weighs them equally
        is_blind = stock.cast(hidden.all(-1, keepdim=True), y.dtype)
        y = y + is_blind * stock.cast(v.mean(2, keepdim=True), y.dtype)
        y = stock.cast(y, dtype)
    return y if rank == 4 else stock.with_viewable_gradient(y.squeeze(0))


def as_stock_bias(bias: Any) -> Any:
    """A query whose keys are all at minus infinity gets zeros from `attention`; at the lowest float, equal weights."""
    if bias is None or not (stock := backend_of(bias).stock).weighs_infinite_rows(bias):
        return bias
    return bias.clip(min=stock.library.finfo(bias.dtype).min)


def _hides(kit: Any, hidden: Any, fill: Any, scores: tuple[int, ...]) -> bool:
    return is_mask_of(kit, hidden, scores) and are_numbers(fill) and fill <= _HIDING


def is_mask_of(kit: Any, hidden: Any, scores: tuple[int, ...]) -> bool:
    return bool(kit.backend.is_tensor(hidden) and hidden.dtype == kit.library.bool and broadcasts_to(hidden, scores))


_OPTIONS = ("mask", "p", "training", "causal", "scale", "may_group", "layout")


@fusion(
    "attention, where it beats the framework's", op("attention", Q, K, V, *map(anything, _OPTIONS)), keeps_as_stock=True
)
def _fused_attention(
    kit: Any,
    layer: Any,
    dtype: Any,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    p: Any,
    training: Any,
    causal: Any,
    scale: Any,
    may_group: Any,
    layout: str,
) -> Any:
    """`mask` is added, or if it is boolean keeps the keys where it is True."""
    if len(q.shape) != 4 or len(k.shape) != 4:
        return None
    queries, keys = q.shape[layout.index("S")], k.shape[layout.index("S")]
    payoff = Payoff(q, q.shape[3], v.shape[-1], layer.training)
    if not payoff.beats_fused_kernel(queries, keys, mask is not None, causal) or payoff.dtype != dtype:
        return None
    if not operands_fit(q, k, v, layout, may_group) or not kit.backend.stock.can_merge_axes((q, k, v)):
        return None
    # Frameworks line a causal mask up with the first key.
    if not are_numbers(p, 1 if scale is None else scale) or (causal and (mask is not None or queries != keys)):
        return None
    options = {"scale": scale, "causal": bool(causal), "p": p, "training": training}
    if mask is not None:
        scores = q.shape[0], q.shape[layout.index("H")], queries, keys
        if not kit.backend.is_tensor(mask) or len(mask.shape) not in (2, 4) or not broadcasts_to(mask, scores):
            return None
        options |= mask_options(mask)
    if (qkv := kit.joined_projection(q, k, v)) is not None:
        y = fused_self_attention(qkv, q.shape[1], layout="BSHD", by_head=False, **options)
        return kit.permuted(y.reshape([q.shape[0], queries, q.shape[1], q.shape[3]]), [0, 2, 1, 3])
    if layout == "BSHD" or not kit.is_permuted(q):
        return attention(q, k, v, layout=layout, **options)
    # Like the framework's, the result is laid out as q is.
    swapped = [kit.permuted(each, [0, 2, 1, 3]) for each in (q, k, v)]
    return kit.permuted(attention(*swapped, layout="BSHD", **options), [0, 2, 1, 3])


def mask_options(mask: Any) -> dict[str, Any]:
    """`attention`'s spelling of the mask that a framework's fused attention takes, and that autocast lowers with q."""
    library = backend_of(mask).stock.library
    if mask.dtype == library.bool:
        return {"masked_out": library.logical_not(mask)}
    return {"bias": as_matmul_operands([mask])[0]}
