"""The rules of `optimize`, a file for each family of models. A file is imported when one of its classes is met."""

import importlib
from types import FunctionType
from typing import Any

from lightop._fuse.program import StandIn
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
    "peft.tuners.lora.layer.Linear": "peft_lora",
    "timm.models.swin_transformer.PatchMerging": "timm_swin",
    "timm.models.swin_transformer.SwinTransformerBlock": "timm_swin",
    "transformers.models.mt5.modeling_mt5.MT5Attention": "t5",
    "transformers.models.mt5.modeling_mt5.MT5Stack": "t5",
    "transformers.models.t5.modeling_t5.T5Attention": "t5",
    "transformers.models.t5.modeling_t5.T5Stack": "t5",
}
_PARTS_OF_BERTS_ATTENTION = {"query", "key", "value", "dropout"}
_SETTINGS_OF_EXPERTS = {"config", "has_bias", "is_transposed"}


def find_swap(stock: type, layer: Any) -> Swap | str | None:
    if family := _FAMILIES.get(qualified_name(stock)):
        try:
            importlib.import_module(f".{family}", __name__)
        except (ImportError, AttributeError) as error:
            return f"its rule needs what this release lacks: {error}"
    elif stock not in SWAPS and layer._modules.keys() == _PARTS_OF_BERTS_ATTENTION:
        importlib.import_module(".bert", __name__).add_rule(stock, layer)
    elif stock not in SWAPS and hasattr(stock, "_apply_gate") and vars(layer).keys() >= _SETTINGS_OF_EXPERTS:
        importlib.import_module(".transformers_experts", __name__).add_rule(stock, layer)
    return SWAPS.get(stock)


def find_stand_in(layer: Any, function: Any, value: Any) -> StandIn | None:
    """For transformers' table of attention functions, and for its functions that make masks."""
    is_table = qualified_name(type(value)) == "transformers.modeling_utils.AttentionInterface"
    if not is_table and not (isinstance(value, FunctionType) and value.__module__ == "transformers.masking_utils"):
        return None
    try:
        attention, masks = (importlib.import_module(f".transformers_{n}", __name__) for n in ("attention", "masks"))
    except (ImportError, AttributeError):  # an earlier release
        return None
    if value is attention.ALL_ATTENTION_FUNCTIONS:
        interfaces = attention.interfaces_for(function.__globals__.get("eager_attention_forward"))
        return StandIn("attention, where it beats the framework's", interfaces)
    maker = None if is_table or value.__name__ not in masks.MAKERS else masks.maker_for(value, layer)
    return maker and StandIn("masks without a dense tensor, for lightop's attention", maker)
