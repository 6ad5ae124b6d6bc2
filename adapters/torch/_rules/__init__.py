"""The rules of `optimize`, a file for each family of models. A file is imported when one of its classes is met."""

import importlib
from typing import Any

from lightop._fuse.rules import Swap, qualified_name

SWAPS: dict[type, Swap] = {}
_DIFFUSERS = "diffusers.models."
# By the stock classes' names, so that no library is imported that the model does not use.
_FAMILIES = {
    _DIFFUSERS + "attention.BasicTransformerBlock": "diffusers_transformer",
    _DIFFUSERS + "attention_processor.Attention": "diffusers_attention",
    _DIFFUSERS + "autoencoders.autoencoder_kl_temporal_decoder.TemporalDecoder": "diffusers_layout",
    _DIFFUSERS + "autoencoders.vae.Decoder": "diffusers_layout",
    _DIFFUSERS + "autoencoders.vae.Encoder": "diffusers_layout",
    _DIFFUSERS + "resnet.AlphaBlender": "diffusers_resnet",
    _DIFFUSERS + "resnet.ResnetBlock2D": "diffusers_resnet",
    _DIFFUSERS + "resnet.SpatioTemporalResBlock": "diffusers_resnet",
    _DIFFUSERS + "resnet.TemporalResnetBlock": "diffusers_resnet",
    _DIFFUSERS + "transformers.transformer_2d.Transformer2DModel": "diffusers_transformer",
    _DIFFUSERS + "transformers.transformer_temporal.TransformerSpatioTemporalModel": "diffusers_transformer",
    _DIFFUSERS + "unets.unet_2d.UNet2DModel": "diffusers_layout",
    _DIFFUSERS + "unets.unet_2d_condition.UNet2DConditionModel": "diffusers_layout",
    _DIFFUSERS + "unets.unet_spatio_temporal_condition.UNetSpatioTemporalConditionModel": "diffusers_layout",
    _DIFFUSERS + "upsampling.Upsample2D": "diffusers_resnet",
    "timm.models.swin_transformer.PatchMerging": "timm_swin",
    "timm.models.swin_transformer.SwinTransformerBlock": "timm_swin",
    "transformers.models.mt5.modeling_mt5.MT5Attention": "t5",
    "transformers.models.mt5.modeling_mt5.MT5Stack": "t5",
    "transformers.models.t5.modeling_t5.T5Attention": "t5",
    "transformers.models.t5.modeling_t5.T5Stack": "t5",
}
_PARTS_OF_BERTS_ATTENTION = {"query", "key", "value", "dropout"}


def find_swap(stock: type, layer: Any) -> Swap | str | None:
    if family := _FAMILIES.get(qualified_name(stock)):
        try:
            importlib.import_module(f".{family}", __name__)
        except (ImportError, AttributeError) as error:
            return f"its rule needs what this release lacks: {error}"
    elif stock not in SWAPS and layer._modules.keys() == _PARTS_OF_BERTS_ATTENTION:
        importlib.import_module(".bert", __name__).add_rule(stock, layer)
    return SWAPS.get(stock)
