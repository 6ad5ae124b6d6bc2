"""timm's Swin Transformer."""

from collections.abc import Iterator
from typing import Any

import torch
from timm.layers import DropPath, Mlp
from timm.models import swin_transformer as swin
from torch import Tensor
from torch.nn.functional import embedding, linear, pad

from lightop.torch import functional
from lightop.torch._backend.calls import autocast_operand_dtype

from .common.parts import DROPOUT, LAYER_NORM, LINEAR, add_and_normalise, drop_rate, has_kernels, is_plain
from .common.probes import Case, call, noise
from .common.rule import rule
from .common.support import has_fast_attention
from .common.windows import reorder, window_orders


def _normalise_for_matmul(norm: Any, x: Tensor) -> Tensor:
    """Under autocast the norm's own result is float32, which the matmul would only cast."""
    return functional.layernorm(x, norm.weight, norm.bias, eps=norm.eps, out_dtype=autocast_operand_dtype("matmul", x))


def _pad_to_multiples(x: Tensor, rows: int, columns: int) -> Tensor:
    below, right = -x.shape[1] % rows, -x.shape[2] % columns
    return pad(x, (0, 0, 0, right, 0, below)) if below or right else x


def _by_head(parameter: Tensor, heads: int) -> Tensor:
    """Rows ordered by q, k and v and then by head, the other way round."""
    return functional.permute(parameter.reshape(3, heads, -1), (1, 0, 2)).view(parameter.shape)


def _attend(layer: Any, x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` is [samples, places, windows, C]. Windows count as further heads, so that their masks need no copies."""
    windows = x.shape[2]
    heads, projection = layer.num_heads, layer.qkv
    bias = embedding(layer.relative_position_index, layer.relative_position_bias_table).permute(2, 0, 1)
    if mask is not None:
        bias = (mask.unsqueeze(1) + bias).flatten(0, 1)
    # Reordering the weights costs less than joining the gradients of q, k and v.
    qkv_bias = projection.bias
    qkv = linear(x, _by_head(projection.weight, heads), None if qkv_bias is None else _by_head(qkv_bias, heads))
    y = functional.fused_self_attention(
        qkv.flatten(2),
        windows * heads,
        layout="BSHD",
        # timm gives no scale to PyTorch's attention.
        scale=None if layer.fused_attn else layer.scale,
        bias=bias.to(qkv.dtype),
        p=drop_rate(layer.attn_drop),
    )
    return y.unflatten(2, (windows, -1))


def _blocks() -> Iterator[Case]:
    for shift, is_dynamic, size in ((0, False, (4, 4)), (1, False, (4, 6)), (1, True, (5, 3))):
        block = swin.SwinTransformerBlock(16, size, 2, window_size=2, shift_size=shift, dynamic_mask=is_dynamic)
        block.attn.fused_attn = is_dynamic
        yield call(block, noise(2, *size, 16))


@rule(
    "shifted window attention, residual + norm",
    _blocks,
    parts={
        "norm1": LAYER_NORM,
        "norm2": LAYER_NORM,
        "attn": (swin.WindowAttention,),
        "attn.qkv": LINEAR,
        "attn.proj": LINEAR,
        "attn.softmax": (torch.nn.Softmax,),
        "attn.attn_drop": DROPOUT,
        "attn.proj_drop": DROPOUT,
        "drop_path1": (DropPath, torch.nn.Identity),
    },
)
class SwinTransformerBlock(swin.SwinTransformerBlock):
    def forward(self, x: Tensor) -> Any:
        if not has_fast_attention(x, self.attn.qkv.out_features // 3 // self.attn.num_heads):
            return super().forward(x)
        attended = self.drop_path1(self._attend_in_windows(_normalise_for_matmul(self.norm1, x)))
        mlp = self.mlp
        narrow = autocast_operand_dtype("matmul", x) if isinstance(mlp, Mlp) and is_plain(mlp) else None
        y, total = add_and_normalise(self.norm2, attended, None, x, 0.0, return_sum=True, out_dtype=narrow)
        return total + self.drop_path2(mlp(y.flatten(1, 2))).view(x.shape)

    def _attend_in_windows(self, x: Tensor) -> Tensor:
        layer, window, shift = self.attn, self.window_size, self.shift_size
        padded = _pad_to_multiples(x, *window)
        order, inverse = window_orders(padded, x.shape[1:3], window, shift)
        mask = self.get_attn_mask(padded) if self.dynamic_mask else self.attn_mask
        places = window[0] * window[1]
        windows = order.shape[0] // places if any(shift) else 1
        y = _attend(layer, reorder(padded, order, inverse, (-1, places, windows, x.shape[3])), mask)
        y = reorder(layer.proj_drop(layer.proj(y)), inverse, order, padded.shape)
        return y if padded is x else y[:, : x.shape[1], : x.shape[2]]


@rule(
    "one copy, then the norm",
    lambda: [call(swin.PatchMerging(4), noise(2, 3, 4, 4))],
    parts={"norm": LAYER_NORM, "reduction": LINEAR},
)
class PatchMerging(swin.PatchMerging):
    def forward(self, x: Tensor) -> Any:
        if not has_kernels(x):
            return super().forward(x)
        x = _pad_to_multiples(x, 2, 2)
        samples, height, width, channels = x.shape
        x = functional.permute(x.reshape(samples, height // 2, 2, width // 2, 2, channels), (0, 1, 3, 4, 2, 5))
        return self.reduction(_normalise_for_matmul(self.norm, x.flatten(3)))
