"""The transformers inside diffusers' UNets, for images and for video."""

from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models import attention
from diffusers.models.transformers import transformer_2d, transformer_temporal
from torch import Tensor

from .common.images import CONVOLUTIONS, has_rows, project_rows
from .common.parts import ABSENT, LAYER_NORM, add_and_normalise, has_kernels, is_plain, is_still, objection_to_part
from .common.probes import Case, call, image, noise
from .common.rule import rule, runs_fused
from .diffusers_attention import Attention

# CUDA's attention kernels give the heads an axis of the grid.
_MOST_HEADS = 65535


def _add_and_normalise(norm: Any, x: Tensor, residual: Tensor, *conditions: Any) -> tuple[Tensor, Tensor]:
    if conditions or not is_still(norm, LAYER_NORM):
        total = x + residual
        return norm(total, *conditions), total
    normalised, total = add_and_normalise(norm, x, None, residual, 0.0, return_sum=True)
    return normalised, total


def _blocks() -> Iterator[Case]:
    stock, x, context = attention.BasicTransformerBlock, noise(2, 5, 8), noise(2, 3, 6)
    yield call(stock(8, 2, 4), x, noise(2, 1, 5))
    for only_cross in (False, True):
        block = stock(8, 2, 4, cross_attention_dim=6, only_cross_attention=only_cross)
        yield call(block, x, None, context, noise(2, 1, 3))
    block = stock(8, 2, 4, cross_attention_dim=6, positional_embeddings="sinusoidal", num_positional_embeddings=5)
    block.set_chunk_feed_forward(1)
    yield call(block, x, None, context)


def _image_models() -> Iterator[Case]:
    for is_linear in (False, True):
        model = transformer_2d.Transformer2DModel(2, 4, 8, norm_num_groups=2, use_linear_projection=is_linear)
        yield call(model, image(2, 8, 3, 2))


def _video_models() -> Iterator[Case]:
    model = transformer_temporal.TransformerSpatioTemporalModel(2, 16, 32, cross_attention_dim=6)
    yield call(model, image(6, 32, 2, 2), noise(6, 2, 6), torch.tensor([[0, 1, 0], [0, 0, 0]]))


@rule("residual + layer norm", _blocks, parts={"norm2": LAYER_NORM + ABSENT, "norm3": LAYER_NORM})
class BasicTransformerBlock(attention.BasicTransformerBlock):
    def objection(self) -> str | None:
        return None if self.norm_type == "layer_norm" else f"its norm_type is {self.norm_type}"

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
        if "gligen" in options or "scale" in options or total.dim() != 3 or not has_kernels(total):
            conditions = timestep, cross_attention_kwargs, class_labels, added_cond_kwargs
            return super().forward(total, attention_mask, context, encoder_attention_mask, *conditions)
        x = self._positioned(self.norm1(total))
        first_context = context if self.only_cross_attention else None
        x = self.attn1(x, encoder_hidden_states=first_context, attention_mask=attention_mask, **options)
        if self.attn2 is not None:
            given = (timestep,) if self.norm_type == "ada_norm" else self._pooled_text(added_cond_kwargs)
            x, total = _add_and_normalise(self.norm2, x, total, *given)
            x = self._positioned(x)
            x = self.attn2(x, encoder_hidden_states=context, attention_mask=encoder_attention_mask, **options)
        x, total = _add_and_normalise(self.norm3, x, total, *self._pooled_text(added_cond_kwargs))
        size = self._chunk_size
        x = self.ff(x) if size is None else attention._chunked_feed_forward(self.ff, x, self._chunk_dim, size)
        return x + total

    def _pooled_text(self, conditions: Any) -> tuple[Tensor, ...]:
        """For norms that a hook has made adaptive during the call."""
        return (conditions["pooled_text_emb"],) if self.norm_type == "ada_norm_continuous" else ()

    def _positioned(self, x: Tensor) -> Any:
        return x if self.pos_embed is None else self.pos_embed(x)


@rule("no layout copy, pointwise convolution + bias", _image_models, reads=CONVOLUTIONS)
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


def _takes_frame_order(block: Any, pixels: int) -> bool:
    """A temporal block's own forward copies the video into a sequence for each pixel, and back."""
    if objection_to_part("block", block, (attention.TemporalBasicTransformerBlock,)):
        return False
    # A hook or another forward in it would see the tokens in another order.
    if not block.is_res or block._chunk_size is not None or not all([is_plain(layer) for layer in block.modules()]):
        return False
    layers = (block.attn1,) if block.attn2 is None else (block.attn1, block.attn2)
    return (
        all([runs_fused(layer, Attention) and layer.group_norm is None for layer in layers])
        and not any([objection_to_part("norm", norm, LAYER_NORM) for norm in _summed_norms(block)])
        and pixels * block.attn1.heads <= _MOST_HEADS
    )


def _summed_norms(block: Any) -> tuple[Any, ...]:
    return (block.norm1, block.norm3) if block.attn2 is None else (block.norm1, block.norm2, block.norm3)


def _in_frame_order(block: Any, video: Tensor, context: Tensor) -> Tensor:
    """Takes [batch, frames, pixels, channels], and one context for all the pixels of a video."""
    x, total = _add_and_normalise(block.norm1, block.ff_in(block.norm_in(video)), video)
    x = block.attn1.attend(x)
    if block.attn2 is not None:
        x, total = _add_and_normalise(block.norm2, x, total)
        x = block.attn2.attend(x.flatten(1, 2), context).view(total.shape)
    x, total = _add_and_normalise(block.norm3, x, total)
    y: Tensor = block.ff(x) + total
    return y


@rule(
    "no layout copy, residual + layer norm",
    _video_models,
    reads=[(attention.TemporalBasicTransformerBlock, "forward"), (torch.nn.LayerNorm, "forward")],
    needs=[Attention],
)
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
    if _takes_frame_order(block, pixels):
        return _in_frame_order(block, x.unflatten(0, (-1, frames)), context).flatten(0, 1)
    return block(x, num_frames=frames, encoder_hidden_states=context.repeat_interleave(pixels, dim=0))
