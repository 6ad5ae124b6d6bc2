"""diffusers' attention layer with its default processor. Any other processor is called as it is."""

from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from diffusers.models import attention_processor
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor

from .common.images import has_rows, normalise_rows
from .common.parts import ABSENT, GROUP_NORM, has_kernels
from .common.probes import Case, call, image, noise
from .common.rule import rule


def _probe() -> Iterator[Case]:
    stock = attention_processor.Attention
    yield call(stock(8, 6, heads=2, dim_head=4), noise(2, 5, 8), noise(2, 3, 6), noise(2, 1, 3))
    options = {"norm_num_groups": 2, "residual_connection": True, "rescale_output_factor": 2.0, "bias": True}
    yield call(stock(8, heads=2, dim_head=4, **options), image(2, 8, 3, 2))


@rule(
    "no layout copy, no division by 1",
    _probe,
    parts={"group_norm": GROUP_NORM + ABSENT},
    reads=[(AttnProcessor2_0, "__call__")],
)
class Attention(attention_processor.Attention):
    def objection(self) -> str | None:
        if type(self.processor) is not AttnProcessor2_0:
            return f"its processor is a {type(self.processor).__name__}"
        for name in ("spatial_norm", "norm_cross", "norm_q", "norm_k"):
            if getattr(self, name) is not None:
                return f"it has a {name}"
        return None

    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **cross_attention_kwargs: Any,
    ) -> Tensor:
        x, is_image = hidden_states, hidden_states.dim() == 4
        # Only a spatial norm reads `temb`.
        has_options = any(name != "temb" for name in cross_attention_kwargs)
        if has_options or (is_image and not has_rows(x)) or not has_kernels(x):
            return super().forward(x, encoder_hidden_states, attention_mask, **cross_attention_kwargs)
        if not is_image:
            return self.attend(x, encoder_hidden_states, attention_mask)
        rows = x.movedim(1, -1)
        return self.attend(rows.flatten(1, 2), encoder_hidden_states, attention_mask).view(rows.shape).movedim(-1, 1)

    def attend(self, rows: Tensor, context: Tensor | None = None, mask: Any = None) -> Tensor:
        """Attends along axis 1 of [batch, length, ..., channels]. Any axes between count as more heads."""
        x = rows if self.group_norm is None else normalise_rows(self.group_norm, rows)
        batch, keys = (x if context is None else context).shape[:2]
        if mask is not None:
            mask = self.prepare_attention_mask(mask, keys, batch)
            mask = mask.view(batch, self.heads, -1, mask.shape[-1])
        # A projection's hook may add a norm that the layer did not have when it was called.
        query = self.to_q(x)
        if context is None or self.norm_cross:
            context = x if context is None else self.norm_encoder_hidden_states(context)
        key, value = self.to_k(context), self.to_v(context)
        shape, size = query.shape, key.shape[-1] // self.heads
        query = query.view(batch, shape[1], -1, size).transpose(1, 2)
        key, value = (tensor.view(batch, keys, -1, size).transpose(1, 2) for tensor in (key, value))
        query = query if self.norm_q is None else self.norm_q(query)
        key = key if self.norm_k is None else self.norm_k(key)
        y = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).reshape(shape)
        y = self.to_out[0](y)
        y = self.to_out[1](y)
        if self.residual_connection:
            y = y + rows
        return y if self.rescale_output_factor == 1 else y / self.rescale_output_factor
