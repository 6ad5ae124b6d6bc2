"""The transformers inside diffusers' UNets, for images and for video."""

from typing import Any

import torch
from diffusers.models import attention
from diffusers.models.transformers import transformer_2d, transformer_temporal
from torch import Tensor

from .common.images import has_rows, project_rows
from .common.parts import LAYER_NORM, add_and_normalise, has_kernels, is_plain, objection_to
from .common.rule import rule
from .diffusers_attention import Attention

# CUDA's attention kernels give the heads an axis of the grid.
_MOST_HEADS = 65535


def _add_and_normalise(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    normalised, total = add_and_normalise(norm, x, None, residual, 0.0, return_sum=True)
    return normalised, total


def _objection_to_norms(block: Any) -> str | None:
    return objection_to(block, norm3=LAYER_NORM) or (
        None if block.attn2 is None else objection_to(block, norm2=LAYER_NORM)
    )


@rule("residual + layer norm", digests="64378aa9")
class BasicTransformerBlock(attention.BasicTransformerBlock):
    def objection(self) -> str | None:
        if self.norm_type != "layer_norm":
            return f"its norm_type is {self.norm_type}"
        if self.pos_embed is not None:
            return "it has positional embeddings"
        return "its feed-forward is chunked" if self._chunk_size is not None else _objection_to_norms(self)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        encoder_hidden_states: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        timestep: Any = None,
        cross_attention_kwargs: Any = None,
        class_labels: Any = None,
        added_cond_kwargs: Any = None,
    ) -> Tensor:
        total, context, options = hidden_states, encoder_hidden_states, cross_attention_kwargs or {}
        if "gligen" in options or "scale" in options or total.dim() != 3 or not has_kernels(total) or self.objection():
            conditions = timestep, cross_attention_kwargs, class_labels, added_cond_kwargs
            return super().forward(total, attention_mask, context, encoder_attention_mask, *conditions)
        first_context = context if self.only_cross_attention else None
        x = self.attn1(self.norm1(total), encoder_hidden_states=first_context, attention_mask=attention_mask, **options)
        if self.attn2 is not None:
            x, total = _add_and_normalise(self.norm2, x, total)
            x = self.attn2(x, encoder_hidden_states=context, attention_mask=encoder_attention_mask, **options)
        x, total = _add_and_normalise(self.norm3, x, total)
        y: Tensor = self.ff(x) + total
        return y


@rule(
    "no layout copy, pointwise convolution + bias",
    digests="6de13f1e",
    methods="forward _operate_on_continuous_inputs _get_output_for_continuous_inputs",
)
class Transformer2DModel(transformer_2d.Transformer2DModel):
    def objection(self) -> str | None:
        return None if self.is_input_continuous else ""

    def _operate_on_continuous_inputs(self, hidden_states: Tensor) -> Any:
        if self.use_linear_projection or not has_rows(hidden_states):
            return super()._operate_on_continuous_inputs(hidden_states)
        rows = project_rows(self.proj_in, self.norm(hidden_states).movedim(1, -1))
        return rows.flatten(1, 2), rows.shape[-1]

    def _get_output_for_continuous_inputs(
        self, hidden_states: Tensor, residual: Tensor, batch_size: int, height: int, width: int, inner_dim: int
    ) -> Any:
        shape = batch_size, height, width, inner_dim
        if not has_rows(residual):
            return super()._get_output_for_continuous_inputs(hidden_states, residual, *shape)
        if self.use_linear_projection:
            rows = self.proj_out(hidden_states).reshape(shape)
        else:
            rows = project_rows(self.proj_out, hidden_states.reshape(shape))
        return rows.movedim(-1, 1) + residual


@rule("no layout copy, residual + layer norm", digests="9b316d94")
class TemporalBasicTransformerBlock(attention.TemporalBasicTransformerBlock):
    """Its stock forward copies the video into a sequence for each pixel, and back. Its model calls `in_frame_order`."""

    def objection(self) -> str | None:
        if not self.is_res:
            return "it changes the width"
        if self._chunk_size is not None:
            return "its feed-forward is chunked"
        if not all(is_plain(layer) for layer in self.modules()):
            return "a hook or another forward in it would see the tokens in another order"
        return objection_to(self, norm1=LAYER_NORM) or _objection_to_norms(self)

    def takes_frame_order(self, pixels: int) -> bool:
        layers = (self.attn1,) if self.attn2 is None else (self.attn1, self.attn2)
        known = all(type(layer) is Attention and layer.group_norm is None and not layer.objection() for layer in layers)
        return known and pixels * self.attn1.heads <= _MOST_HEADS and not self.objection()

    def in_frame_order(self, video: Tensor, context: Tensor) -> Tensor:
        """Takes [batch, frames, pixels, channels], and one context for all the pixels of a video."""
        x, total = _add_and_normalise(self.norm1, self.ff_in(self.norm_in(video)), video)
        x = self.attn1.attend(x)
        if self.attn2 is not None:
            x, total = _add_and_normalise(self.norm2, x, total)
            x = self.attn2.attend(x.flatten(1, 2), context).view(total.shape)
        x, total = _add_and_normalise(self.norm3, x, total)
        y: Tensor = self.ff(x) + total
        return y


@rule("no layout copy", digests="cc699ab7")
class TransformerSpatioTemporalModel(transformer_temporal.TransformerSpatioTemporalModel):
    def forward(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Any = None,
        image_only_indicator: Any = None,
        return_dict: bool = True,
    ) -> Any:
        image, context = hidden_states, encoder_hidden_states
        if not has_rows(image) or not has_kernels(image):
            return super().forward(image, context, image_only_indicator, return_dict)
        frames = image_only_indicator.shape[-1]
        x = self.proj_in(self.norm(image).movedim(1, -1).flatten(1, 2))
        positions = torch.arange(frames, device=x.device).repeat(x.shape[0] // frames)
        embedding = self.time_pos_embed(self.time_proj(positions).to(x.dtype))[:, None]
        for spatial, temporal in zip(self.transformer_blocks, self.temporal_transformer_blocks, strict=True):
            if torch.is_grad_enabled() and self.gradient_checkpointing:
                x = self._gradient_checkpointing_func(spatial, x, None, context, None)
            else:
                x = spatial(x, encoder_hidden_states=context)
            mixed = _mix_frames(temporal, x + embedding, frames, context[::frames])
            x = self.time_mixer(x_spatial=x, x_temporal=mixed, image_only_indicator=image_only_indicator)
        y = self.proj_out(x).unflatten(1, image.shape[2:]).movedim(-1, 1) + image
        return transformer_temporal.TransformerTemporalModelOutput(sample=y) if return_dict else (y,)


def _mix_frames(block: Any, x: Tensor, frames: int, context: Tensor) -> Any:
    pixels = x.shape[1]
    if type(block) is TemporalBasicTransformerBlock and block.takes_frame_order(pixels):
        return block.in_frame_order(x.unflatten(0, (-1, frames)), context).flatten(0, 1)
    return block(x, num_frames=frames, encoder_hidden_states=context.repeat_interleave(pixels, dim=0))
