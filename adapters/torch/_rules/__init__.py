"""The rules of `optimize`, a file for each family of models. A file is imported when one of its classes is met."""

import importlib
import sys

from lightop._fuse.rules import Swap

from .common.rule import SWAPS

# By the module that defines the stock classes.
_FAMILIES = {
    "diffusers.models.attention": "diffusers_transformer",
    "diffusers.models.attention_processor": "diffusers_attention",
    "diffusers.models.autoencoders.autoencoder_kl_temporal_decoder": "diffusers_layout",
    "diffusers.models.autoencoders.vae": "diffusers_layout",
    "diffusers.models.resnet": "diffusers_resnet",
    "diffusers.models.transformers.transformer_2d": "diffusers_transformer",
    "diffusers.models.transformers.transformer_temporal": "diffusers_transformer",
    "diffusers.models.unets.unet_2d": "diffusers_layout",
    "diffusers.models.unets.unet_2d_condition": "diffusers_layout",
    "diffusers.models.unets.unet_spatio_temporal_condition": "diffusers_layout",
    "diffusers.models.upsampling": "diffusers_resnet",
    "timm.models.swin_transformer": "timm_swin",
    "transformers.models.bert.modeling_bert": "bert",
    "transformers.models.mt5.modeling_mt5": "t5",
    "transformers.models.t5.modeling_t5": "t5",
}
# Within a major version, each rule checks the stock code that it stands in for.
_MAJOR_VERSIONS = {"transformers": "5", "timm": "1", "diffusers": "0"}


def find_swap(stock_class: str) -> Swap | str | None:
    module = stock_class.rpartition(".")[0]
    if module not in _FAMILIES:
        return None
    library = module.partition(".")[0]
    version = str(sys.modules[library].__version__)
    if version.partition(".")[0] == _MAJOR_VERSIONS[library]:
        try:
            importlib.import_module(f".{_FAMILIES[module]}", __name__)
            return SWAPS.get(stock_class)
        except (ImportError, AttributeError):
            pass  # this release lacks a class that the rules extend
    return f"its rules do not know {library} {version}"
