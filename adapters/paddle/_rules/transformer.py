"""Paddle's multi-head attention."""

from typing import Any

import numpy as np
import paddle
from paddle.nn.layer.transformer import _convert_attention_mask

from lightop._fuse.proof import DIFFERS, Proof
from lightop._fuse.rules import Swap, become
from lightop.paddle._backend.calls import Tensor

from .attention import (
    Attend,
    attention_weights,
    faster_attention,
    fused,
    may_broadcast,
    rearranged,
    weighted,
    with_one_batch,
)


@paddle.jit.marker.unified
class MultiHeadAttention(paddle.nn.MultiHeadAttention):
    def forward(
        self, query: Tensor, key: Tensor = None, value: Tensor = None, attn_mask: Tensor = None, cache: Any = None
    ) -> Any:
        keys = query if key is None else key
        values = query if value is None else value
        # A cache is stored by head, and decoding has too few queries to fill the kernel's tiles.
        if cache is None and not self.need_weights and _PROOF.stands() and not _PROOF.replaced_method(self):
            attend = faster_attention(self, query, keys, values, attn_mask)
            if attend is not None:
                return _forward(self, attend, query, keys, values, attn_mask)
        return paddle.nn.MultiHeadAttention.forward(self, query, key, value, attn_mask, cache)


def _forward(layer: Any, attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Any:
    if may_broadcast(query, key, value, mask):
        query, key, value = with_one_batch(query, key, value, mask)
    by_head = [0, 0, layer.num_heads, layer.head_dim]
    q = layer.q_proj(query).reshape(by_head)
    k = layer.k_proj(key).reshape(by_head)
    v = layer.v_proj(value).reshape(by_head)
    options = _convert_attention_mask(mask, q.dtype), layer.dropout or 0.0, layer.training
    if layer.need_weights:  # a projection's hook has asked for them
        weights = attention_weights(q, k, *options)
        return layer.out_proj(weighted(weights, v).flatten(2)), weights
    y = attend(q, k, v, *options)
    return layer.out_proj(y.reshape([0, 0, layer.num_heads * layer.head_dim]))


def _probe() -> str | None:
    """It takes no numbers from Paddle's generator, and no names from the counters that name a model's parameters."""
    generator = np.random.default_rng(0)

    def noise(*shape: int) -> Tensor:
        return paddle.to_tensor(generator.standard_normal(shape, np.float32) / 2)

    with paddle.base.dygraph.guard(paddle.CPUPlace()), paddle.utils.unique_name.guard(), paddle.amp.auto_cast(False):
        zeros = paddle.nn.initializer.Constant()
        layer = paddle.nn.MultiHeadAttention(16, 2, weight_attr=zeros, bias_attr=zeros).to(dtype="float32")
        for parameter in layer.parameters():
            parameter.set_value(noise(*parameter.shape))
        for mask in (None, noise(2, 1, 3, 5), noise(3, 5) > -0.5):
            inputs = noise(2, 3, 16), noise(2, 5, 16), noise(2, 5, 16), mask
            want = layer(*inputs).numpy()
            for attend in (fused, rearranged):
                if not np.allclose(_forward(layer, attend, *inputs).numpy(), want, rtol=1e-4, atol=1e-4):
                    return DIFFERS
    return None


_PROOF = Proof("paddle", [(paddle.nn.MultiHeadAttention, "forward")], _probe)
SWAPS = {
    paddle.nn.MultiHeadAttention: Swap(
        become(MultiHeadAttention), "attention", _PROOF.replaced_method, _PROOF.objection
    )
}
